"""Diffusion policies, and their fine-tuning."""

import math

import numpy as np
import pytest
import torch

import dingen
from dingen.diffusion.diffusion import Transition
from dingen.policies.online.dppo import clip_ranges
from dingen.train.learner import Learner
from dingen.utils.seeds import derive_seed
from tests.support.online import SMALL_DIFFUSION, collector_for
from tests.support.single import reach_config
from tests.support.toy import build_policy, marked_store

STEEP = {"denoising_discount": 0.5, "first_clip": 0.1, "clip": 0.3}
SAMPLERS = {
    "ddpm": {"process": {"steps": 5}},
    "ddpm, noise": {"process": {"steps": 5, "prediction": "noise"}},
    "ddim": {"process": {"steps": 100}, "sampler": {"type": "ddim"}, "sampling_steps": 5},
    "flow": {"process": {"type": "flow"}, "sampling_steps": 5},
}


def dppo(**settings):
    return build_policy("dppo", **SMALL_DIFFUSION | settings)


def decisions(policy, count=3):
    """Return a flat rollout, with advantages that differ."""
    observations, noise = torch.randn(count, 2), torch.randn(count, *policy.noise_shape)
    with torch.no_grad():
        choice = policy.explore(observations, torch.zeros(count, 0), noise)
    rows = {"observations": observations, "advantages": torch.linspace(-2, 3, count), "values": choice.values}
    return rows | choice.kept | {"returns": torch.randn(count)}


def whole(policy, rollout):
    return policy.minibatch(rollout, torch.arange(len(rollout["values"]) * policy.samples_per_decision))


def perturbed(policy):
    for parameter in policy.tuned_denoiser.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return policy


def mean_and_gradient(policy, loss):
    mean = loss if torch.is_tensor(loss) else loss.total / loss.count
    return mean, torch.autograd.grad(mean, list(policy.tuned_denoiser.parameters()))


def double_loop(policy, rollout):
    """The loss of `STEEP` with 4 of 5 steps tuned, from the paper's formulas for DDPM."""
    kept = [math.cos((k / 5 + 0.008) / 1.008 * math.pi / 2) ** 2 for k in range(5)]
    kept, total = [value / kept[0] for value in kept], 0.0
    for b, observation in enumerate(rollout["observations"]):
        for j in range(4):
            now, then, x, following = kept[4 - j], kept[3 - j], *rollout["latents"][b, j : j + 2]
            inputs = x[None], torch.tensor([(4 - j) / 5]), observation[None], torch.tensor([True])
            clean, beta = policy.tuned_denoiser(*inputs)[0].clamp(-1, 1), 1 - now / then
            mean = (beta * then**0.5 * clean + (1 - then) * (1 - beta) ** 0.5 * x) / (1 - now)
            std = max((beta * (1 - then) / (1 - now)) ** 0.5, 0.1)
            log_prob = torch.distributions.Normal(mean, std).log_prob(following).clamp(-5, 2).mean()
            ratio, advantage = (log_prob - rollout["log_probs"][b, j]).exp(), rollout["advantages"][b]
            clip = 0.1 + 0.2 * math.expm1(3 * j / 3) / math.expm1(3)
            total -= 0.5 ** (3 - j) * torch.minimum(
                ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage
            )
    return total / len(rollout["observations"])


def test_the_batched_chain_sum_and_its_gradient_equal_a_double_loop():
    policy = dppo(tuned_steps=4, **STEEP)
    rollout = decisions(policy)
    batch = whole(perturbed(policy), rollout)
    loss, expected = policy.actor_loss(batch), mean_and_gradient(policy, double_loop(policy, rollout))
    assert 0 < loss.metrics["clip_fraction"] < 1
    torch.testing.assert_close(mean_and_gradient(policy, loss), expected, rtol=1e-3, atol=1e-4)
    repeated = batch | {"steps": torch.arange(4).repeat_interleave(3).view(3, 4)}
    assert abs(policy.actor_loss(repeated).total / 3 - expected[0]) > 0.01


@pytest.mark.parametrize(("form", "expected"), [("chain_sum", -4.28649), ("pairs", -1.42883)])
def test_discounts_and_clip_ranges_line_up_as_worked_by_hand(form, expected):
    policy = dppo(tuned_steps=3, loss_form=form, **STEEP)
    rollout = decisions(policy, 2)
    rollout |= {"advantages": torch.tensor([1.0, 3.0]), "log_probs": rollout["log_probs"] - math.log(1.5)}
    loss = policy.actor_loss(whole(policy, rollout))
    assert (loss.total / loss.count).item() == pytest.approx(expected, abs=1e-4)


def test_on_a_whole_rollout_chain_sum_is_pairs_times_the_tuned_steps():
    summed, paired = dppo(tuned_steps=4, **STEEP), dppo(tuned_steps=4, loss_form="pairs", **STEEP)
    rollout = decisions(summed)
    paired.load_state_dict(perturbed(summed).state_dict())
    first, second = (policy.actor_loss(whole(policy, rollout)) for policy in (summed, paired))
    torch.testing.assert_close(first.metrics, second.metrics)
    torch.testing.assert_close(
        mean_and_gradient(summed, first), mean_and_gradient(paired, 4 * second.total / second.count)
    )
    first, second = (policy.critic_loss(whole(policy, rollout)) for policy in (summed, paired))
    torch.testing.assert_close(first.total / first.count, second.total / second.count)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("tuned_steps", [1, 3, 5])
@pytest.mark.parametrize("form", ["chain_sum", "pairs"])
def test_the_ratio_is_one_before_the_first_update(sampler, tuned_steps, form):
    settings = {"diffusion": SAMPLERS[sampler], "sampling_std_floor": 0.2, "log_prob_std_floor": 0.15}
    policy = perturbed(dppo(tuned_steps=tuned_steps, loss_form=form, clip=1e-4, **settings)).train()
    loss = policy.actor_loss(next(collector_for(policy, env_num=2, rollout_length=4).batches(0)))
    assert (loss.metrics["clip_fraction"], loss.total.isfinite()) == (0, True)


def test_the_ratio_is_one_where_relative_actions_widen_the_clip():
    policy = perturbed(dppo(relative_to=0, clip=1e-4, tuned_steps=3)).train()
    policy.relative.gain.fill_(5)
    with torch.no_grad():
        policy.tuned_denoiser.output.bias += 3
    loss = policy.actor_loss(next(collector_for(policy, env_num=2, rollout_length=4).batches(0)))
    assert loss.metrics["clip_fraction"] == 0


def test_dropout_stays_off():
    assert not any(module.training for module in dppo().train().modules())


@pytest.mark.parametrize("tuned_steps", [1, 3])
def test_frozen_steps_get_no_gradient_and_keep_the_pretrained_network(tuned_steps):
    policy = dppo(tuned_steps=tuned_steps, learn={"weight_decay": 0.1})
    rollout, before = decisions(policy), {name: own.clone() for name, own in policy.named_parameters()}
    policy.actor_loss(whole(policy, rollout)).total.backward()
    assert all(parameter.grad is None for parameter in policy.denoiser.parameters())
    Learner(policy, *policy.stages(), 1).step(whole(policy, rollout), 0)
    still = {name for name, own in policy.named_parameters() if torch.equal(own, before[name])}
    assert still == {name for name in before if name.startswith("denoiser.")}
    seen = []
    for name in ("denoiser", "tuned_denoiser"):
        getattr(policy, name).register_forward_hook(lambda *_, name=name: seen.append(name))
    policy.act(np.zeros(2))
    decisions(policy)
    assert seen == (["denoiser"] * (5 - tuned_steps) + ["tuned_denoiser"] * tuned_steps) * 2


def test_the_clip_range_grows_exponentially_and_one_step_gets_the_last():
    assert clip_ranges(10, 0.001, 0.01, 3.0)[[0, 5, 9]].tolist() == pytest.approx(
        [0.001, 0.003025, 0.01], 1e-4
    )
    assert clip_ranges(1, 0.001, 0.01, 3.0).tolist() == pytest.approx([0.01])


def test_the_last_step_is_noisy_in_a_rollout_alone():
    policy = dppo(sampling_std_floor=0.04)
    noise = torch.zeros(4000, *policy.noise_shape)
    noise[:, -1] = torch.randn(4000, 4, 1)
    noise[:2, -1] = torch.tensor([0.0, 50.0]).view(2, 1, 1)
    chunks = policy.explore(torch.zeros(4000, 2), torch.zeros(4000, 0), noise).kept["latents"][:, -1]
    assert chunks.std(0).mean().item() == pytest.approx(0.04, rel=0.03)
    assert (chunks[1] - chunks[0]).mean().item() == pytest.approx(3 * 0.04, abs=1e-5)
    assert policy.chunks.generate(torch.zeros(4000, 2), noise).std(0).max() < 1e-5


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "flow"])
def test_an_exploring_actor_executes_the_chunks_of_a_rollout(sampler):
    policy, actions = dppo(diffusion=SAMPLERS[sampler], replan_every=3), {}
    for explore in (False, True):
        policy.reset(seed=4, explore=explore)
        actions[explore] = torch.tensor(np.array([policy.act([0.0, 0.0]) for _ in range(3)]))
    generator = np.random.default_rng(derive_seed(4, "plans"))
    noise = torch.from_numpy(generator.standard_normal((1, *policy.noise_shape), np.float32))
    seen = torch.zeros(1, 2)
    torch.testing.assert_close(actions[True], policy.explore(seen, torch.zeros(1, 0), noise).actions[0])
    torch.testing.assert_close(actions[False], policy.chunks.generate(seen, noise)[0])
    assert not torch.allclose(actions[True], actions[False])


def test_ddim_explores_with_an_eta_of_one_and_is_scored_with_none():
    policy = dppo(diffusion=SAMPLERS["ddim"])
    assert (policy.exploration.sampler.config.eta, policy.diffusion.sampler.config.eta) == (1, 0)


def test_a_log_prob_is_floored_clamped_and_averaged_over_executed_actions():
    mean = torch.zeros(4, 1, requires_grad=True)
    following = torch.tensor([[0.0], [0.1], [9.0], [0.1]])
    log_prob = dppo(replan_every=3).step_log_probs(Transition(mean, torch.zeros(())), following)
    assert log_prob.item() == pytest.approx((1.38365 + 0.88365 - 5) / 3, abs=1e-5)
    assert torch.autograd.grad(log_prob, mean)[0].flatten().tolist() == pytest.approx([0, 10 / 3, 0, 0])


def test_no_chunk_crosses_an_episodes_end():
    data = dingen.TrainingData.of(marked_store(tasks=[0], lengths=(6, 2), prompts=0), (0,))
    batch = build_policy("diffusion_bc").sampler(data)(200)
    starts = {
        (*seen.tolist(), int(mask.sum()))
        for seen, mask in zip(batch["observations"], batch["mask"], strict=True)
    }
    assert starts == {(0, 0, 4), (0, 1, 4), (0, 2, 4), (1, 0, 2)}
    expected = (batch["observations"][:, 1:] + torch.arange(4)).sin()
    torch.testing.assert_close(batch["actions"][..., 0][batch["mask"]], expected[batch["mask"]])


def test_the_average_is_a_copy_in_its_warm_up_and_then_decays():
    policy = build_policy("diffusion_bc", **SMALL_DIFFUSION, learn={"ema_decay": 0.75, "ema_warmup_iter": 2})
    draw, learner = (
        policy.sampler(dingen.TrainingData.of(marked_store(), (0,))),
        Learner(policy, *policy.stages(), 3),
    )
    history = []
    for done in range(3):
        learner.step(draw(4), done)
        history.append(policy.denoiser.output.bias.detach().clone())
    with learner.averaged():
        torch.testing.assert_close(policy.denoiser.output.bias, 0.75 * history[1] + 0.25 * history[2])


def test_a_chunk_is_executed_in_order_and_then_replaced():
    policy, chunks = build_policy("diffusion_bc", **SMALL_DIFFUSION, replan_every=3), []
    policy.chunks.generate = lambda seen, _: (
        chunks.append(seen) or (seen[:, :1] + torch.arange(3))[..., None] / 16
    )
    assert [16 * policy.act([10.0 * step, 0]).item() for step in range(5)] == [0, 1, 2, 30, 31]
    assert len(chunks) == 2


@pytest.fixture(scope="module")
def cloned(tmp_path_factory, cache):
    """Half of the demonstrations head away from the goal."""
    settings = {"chunk_length": 2, "model": {"width": 32, "layers": 1}, "diffusion": SAMPLERS["ddpm"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DINGEN_CACHE", str(cache))
        config = reach_config("medium", "diffusion_bc", settings)
        return settings, dingen.serial_pipeline(config, train_iter=400, run_dir=tmp_path_factory.mktemp("bc"))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loss_form": "pairs", "learn.batch_size": 400},
        {"tuned_steps": 1},
        {"diffusion.sampler.type": "ddim"},
    ],
    ids=["chain_sum", "pairs", "one step", "ddim"],
)
def test_fine_tuning_passes_mediocre_demonstrations(changes, cloned):
    settings, pretrained = cloned
    own = {"init_from": pretrained.run_dir, "clip": 0.2, "learn": {"batch_size": 160, "learning_rate": 3e-3}}
    own |= {"sampling_std_floor": 0.3, "log_prob_std_floor": 0.3, "advantage": {"discount": 0.7}}
    config = reach_config("medium", "dppo", settings | own) | {
        "collector": {"env_num": 32, "rollout_length": 10}
    }
    overrides = {f"policy.{key}": value for key, value in changes.items()}
    result = dingen.serial_pipeline(config, overrides=overrides, train_iter=20)
    assert result.initial_score < -5 < -2 < result.score
    if "diffusion.sampler.type" not in changes:
        assert result.initial_score == pytest.approx(pretrained.score)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy.chunk_length": 3}, "policy.chunk_length was 2 and is now 3"),
        ({"policy.diffusion.process.steps": 8}, "policy.diffusion.process.steps was 5 and is now 8"),
        ({"policy.diffusion.process.schedule": "linear"}, "schedule was 'cosine' and is now 'linear'"),
        ({"policy.diffusion.process.prediction": "noise"}, "prediction was 'sample' and is now 'noise'"),
        ({"policy.model.width": 8}, "policy.model.width was 32 and is now 8"),
        ({"env": "gym_pendulum"}, r"observation_shape \(2,\)"),
        ({"policy.tuned_steps": 6}, "policy.tuned_steps: is 6, but a chunk is denoised in 5"),
        ({"policy.replan_every": 3}, "policy.replan_every: is 3, but a chunk has 2"),
        ({"policy.init_from": None}, "Set policy.init_from to the run folder or the zoo config"),
        ({"policy.init_from": "hopper_difusion_bc"}, "Did you mean the zoo config 'hopper_diffusion_bc'"),
        ({"policy.init_from": "hopper_iql"}, "no pre-training for 'dppo'"),
    ],
)
def test_a_start_that_does_not_fit_is_refused_by_name(changes, message, cloned, tmp_path):
    config = reach_config("medium", "dppo", cloned[0] | {"init_from": cloned[1].run_dir})
    if "env" in changes:
        config, changes = config | {"env": {"type": "gym_pendulum"}}, {}
    with pytest.raises(dingen.UserError, match=message):
        dingen.serial_pipeline(config, overrides=changes)
    assert not (tmp_path / "runs").exists()


def test_another_algorithms_checkpoint_is_refused(cloned):
    with pytest.raises(
        dingen.UserError, match="holds a 'diffusion_bc' policy, which 'ppo' cannot start from"
    ):
        dingen.serial_pipeline(reach_config("medium", "ppo", {"init_from": cloned[1].run_dir}))
