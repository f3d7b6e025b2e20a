"""No tensor is made on a fixed device. Mixing one with the `meta` device's raises, as it would on a GPU."""

import pytest
import torch

import dingen
from tests.support.toy import build_policy, marked_store

META = torch.device("meta")


@pytest.mark.parametrize(
    "settings",
    [
        {
            "head": "mixture",
            "lookahead": 2,
            "return_noise": 0.1,
            "windows_per_prompt": 2,
            "model": {"dropout": 0.1},
        },
        {"use_prompt": False},
    ],
)
def test_prompt_dt_samples_learns_and_acts_on_its_own_device(settings):
    policy = build_policy("prompt_dt", target_return=0, **settings).to(META)
    batch = policy.sampler(dingen.TrainingData.of(marked_store(), (0, 1)))(4)
    policy.loss(batch).total.backward()
    actor = policy.eval().actor(dingen.Briefing([0, 1], [0, 1], marked_store([0, 1])))
    actions = actor.act(torch.zeros(2, 2, device=META), torch.zeros(2, device=META))
    tensors = [actions, *batch.values(), *(parameter.grad for parameter in policy.parameters())]
    assert {tensor.device for tensor in tensors} == {META}


@pytest.mark.parametrize("model", ["residual_mlp", "temporal_unet", "denoising_transformer"])
@pytest.mark.parametrize("process", ["gaussian", "flow"])
def test_metadiffuser_samples_learns_and_acts_on_its_own_device(model, process):
    diffusion = {
        "process": {"type": process},
        "sampling_steps": 2,
        "condition_dropout": 0.1,
        "guidance_weight": 2,
    }
    policy = build_policy(
        "metadiffuser",
        model={"type": model, "width": 8},
        diffusion=diffusion,
        guide={"reward_weight": 1},
        candidates=2,
        context_model={"type": "task_context" if model == "temporal_unet" else "task_encoder"},
    )
    assert_works_on_its_own_device(policy)


@pytest.mark.parametrize("sparse", [False, True])
def test_belief_samples_learns_and_acts_on_its_own_device(sparse):
    assert_works_on_its_own_device(build_policy("belief", search_spread=0.2, sparse_rewards=sparse))


@pytest.mark.parametrize("name", ["csro", "unicorn", "meta_dt", "ad"])
def test_a_baseline_samples_learns_and_acts_on_its_own_device(name):
    assert_works_on_its_own_device(build_policy(name))


def assert_works_on_its_own_device(policy):
    data = dingen.TrainingData.of(marked_store(), (0, 1))
    policy.prepare(data)
    batch = policy.to(META).sampler(data)(4)
    sum(update.loss(batch).total for stage in policy.stages() for update in stage.updates).backward()
    actor = policy.actor(dingen.Briefing([0, 1], [0, 1], marked_store([0, 1])))
    actions = [actor.act(torch.zeros(2, 2, device=META), torch.zeros(2, device=META)) for _ in range(2)]
    gradients = [own.grad for own in policy.parameters() if own.requires_grad]
    assert {tensor.device for tensor in [*actions, *gradients]} == {META}
