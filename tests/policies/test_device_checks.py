"""Checks of every registered policy that stand in for a GPU."""

from pathlib import Path

import pytest
import torch

import dingen
from dingen.pipelines.execution import Execution
from dingen.pipelines.gradients import Gradients
from dingen.pipelines.learner import Learner
from dingen.sources.replay import ReplayCollector
from tests.support.images import image_feed, tiny_rae
from tests.support.language import group_collector, write_tiny_model
from tests.support.online import collector_for
from tests.support.team import relay_family
from tests.support.toy import build_policy, marked_store, toy_family

# Settings that switch on code which the defaults leave out.
FURTHER = [
    (
        "prompt_dt",
        {
            "head": "mixture",
            "lookahead": 2,
            "return_noise": 0.1,
            "windows_per_prompt": 2,
            "model": {"dropout": 0.1},
        },
    ),
    ("diffuser", {"model": {"type": "temporal_unet", "width": 8, "multipliers": [1, 2]}}),
    ("diffuser", {"model": {"type": "denoising_transformer"}, "diffusion": {"process": {"type": "flow"}}}),
    ("sable", {"memory": True, "use_step_count": True, "chunk_size": 6, "env": {}}),
    ("sable", {"chunk_size": 2, "env": {"continuous": True}}),
    ("ppo", {"env": {}}),
    ("image_generator", {"model": {"type": "mmdit"}}),
    ("image_generator", {"model": {"type": "ddt"}, "decoder": {"squared_weight": 1.0}}),
    ("dppo", {"loss_form": "pairs", "value_clip": 0.2, "diffusion": {"sampler": {"type": "ddim"}}}),
]
every_policy = pytest.mark.parametrize(
    ("name", "settings"), [*((name, {}) for name in dingen.POLICY_REGISTRY.names()), *FURTHER]
)


def prepared(name, settings, check):
    if reason := dingen.POLICY_REGISTRY.get(name).exemptions.get(check):
        pytest.skip(reason)
    if name == "grpo":
        collector = group_collector(write_tiny_model(Path("tiny")))
        return collector.policy, next(collector.batches(0))
    if dingen.POLICY_REGISTRY.get(name).medium == "images":
        policy, source = image_feed(
            type=name, **settings | ({"autoencoder": tiny_rae()} if "decoder" in settings else {})
        )
        return policy, next(iter(source.batches(0)))
    settings = settings | {"learn": {"batch_size": 6, "max_grad_norm": 1.0, "ema_decay": 0.9}}
    family = relay_family(**settings.pop("env")) if "env" in settings else toy_family()
    policy = build_policy(name, family.spec, **settings)
    if isinstance(policy, dingen.OnPolicy):
        return policy, next(iter(collector_for(policy, family, env_num=2, rollout_length=3).batches(0)))
    if policy.online:
        collector = ReplayCollector(ReplayCollector.Config(random_steps=16), toy_family(), [0, 1], policy, 0)
        return policy, collector.next_batch(0)
    policy.fit_statistics(data := dingen.TrainingData.of(marked_store(), (0, 1)))
    return policy, policy.sampler(data)(6)


def updates_of(policy):
    return [update for stage in policy.stages() for update in stage.updates]


def learn_on_meta(policy, batch):
    policy.to("meta")
    for stage in policy.stages():
        learner = Learner(policy, stage, 2)
        for done in range(2):
            metrics = learner.step({key: rows.to("meta") for key, rows in batch.items()}, done)
    return metrics


@every_policy
def test_a_whole_step_runs_on_the_meta_device(name, settings):
    policy, batch = prepared(name, settings, "meta")
    assert learn_on_meta(policy, batch)["loss"].is_meta
    assert all(p.grad.is_meta for update in updates_of(policy) for p in update.parameters)


@pytest.mark.parametrize(
    "slip", [lambda terms: terms * torch.ones(6, 1), lambda terms: terms * terms.max().item()]
)
def test_the_meta_device_catches_a_stray_tensor_and_a_read_on_the_host(slip):
    policy, batch = prepared("bc", {}, "meta")
    policy.loss = lambda batch: dingen.Loss.mean(slip(policy.network(batch["observations"])))
    with pytest.raises(RuntimeError, match="meta"):
        learn_on_meta(policy, batch)


@every_policy
def test_each_loss_and_its_gradient_trace_as_one_graph(name, settings):
    policy, batch = prepared(name, settings, "fullgraph")
    torch.compiler.reset()
    for update in updates_of(policy):
        found = []
        for compute in (update.loss, torch.compile(update.loss, fullgraph=True, backend="aot_eager")):
            torch.manual_seed(0)
            total = compute(batch).total
            found.append((total, torch.autograd.grad(total, list(update.parameters))))
        if "dropout" not in str(settings):
            torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
        assert found[1][0].isfinite()


@every_policy
def test_each_loss_and_its_gradient_stay_finite_and_near_under_bf16(name, settings):
    policy, batch = prepared(name, settings, "bf16")
    for update in updates_of(policy):
        losses = []
        for execution in (Execution(), Execution(bf16=True)):
            torch.manual_seed(0)
            losses.append(Gradients(policy, update, execution)(batch)["loss"])
        assert all(parameter.grad.isfinite().all() for parameter in update.parameters)
        assert losses[1].dtype == torch.float32
        assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.3, abs=0.05)
