import json
from pathlib import Path

import pytest
import torch
from torch.distributions import Normal, kl_divergence

import dingen
from tests.support.files import metrics
from tests.support.images import image_config, image_feed, tiny_rae

GUIDED = {"guidance_weight": 3, "process": {"type": "flow", "shift": 3}}
GAUSSIAN = {"process": {"type": "gaussian"}}


def collected(**settings):
    policy, source = image_feed(type="flow_grpo", **settings)
    return policy, next(iter(source.batches(0)))


def pretrained(train_iter=2, **settings):
    return dingen.serial_pipeline(image_config(**settings), train_iter=train_iter).run_dir


@pytest.mark.parametrize("diffusion", [GUIDED, GAUSSIAN, GAUSSIAN | {"sampler": {"type": "ddim"}}])
def test_the_ratio_is_one_before_the_first_update(diffusion):
    policy, batch = collected(diffusion=diffusion, step_fraction=1)
    assert batch["log_probs"].shape == (6, 4, 10 if diffusion is GUIDED else 9)
    assert batch["log_probs"].isfinite().all() and batch["log_probs"].all()
    torch.testing.assert_close(policy.log_probs(batch), batch["log_probs"], atol=1e-4, rtol=0)
    assert policy.loss(batch).metrics["clip_fraction"] == 0


def test_the_loss_equals_a_loop_over_images_and_steps():
    """Eight prompts and groups of eight, as wide as an image, would hide no wrong broadcast."""
    settings = {"learn": {"batch_size": 8}, "kl_weight": 0.5, "clip": 0.003, "advantage_clip": 1.0}
    policy, batch = collected(overrides={"collector.group_size": 8}, step_fraction=0.2, **settings)
    with torch.no_grad():
        policy.denoiser.output.linear.weight.mul_(1.5)
    terms, times = [], policy.exploration.times.tolist()
    for row, member, place in torch.cartesian_prod(*map(torch.arange, (8, 8, 2))).tolist():
        step, (x, after) = (
            batch["steps"][row, place],
            (batch[key][row, member, place] for key in ("before", "after")),
        )
        t, h = times[step], times[step] - times[step + 1]
        variance = 0.7**2 * t / (1 - (t if t < 1 else times[1]))
        condition = dingen.Embedded(*(batch[key][row : row + 1] for key in dingen.Embedded._fields))
        velocities = (
            net(x[None], torch.tensor([t]), condition)[0] for net in (policy.denoiser, policy.reference)
        )
        own, reference = (
            Normal(x - h * (v + variance / (2 * t) * (x + (1 - t) * v)), (variance * h) ** 0.5)
            for v in velocities
        )
        ratio = (own.log_prob(after).mean() - batch["log_probs"][row, member, place]).exp()
        advantage = batch["advantages"][row, member].clamp(-1, 1)
        surrogate = -torch.min(ratio * advantage, ratio.clamp(0.997, 1.003) * advantage)
        terms.append(surrogate + 0.5 * kl_divergence(own, reference).mean())
    loss = policy.loss(batch)
    assert 0 < loss.metrics["clip_fraction"] < 1
    torch.testing.assert_close(loss.total / loss.count, torch.stack(terms).mean(), atol=2e-6, rtol=1e-3)
    loss.total.backward()
    assert all(parameter.grad is None for parameter in policy.reference.parameters())


def test_advantages_never_mix_prompts():
    def advantages(bonus):
        def reward(images, prompts):
            return images.flatten(1).mean(1).double() + bonus * torch.tensor(
                [own == "tall" for own in prompts]
            )

        torch.manual_seed(0)
        return collected(overrides={"env.rewards.brightness.weight": 0, "env.rewards.own": reward})[1][
            "advantages"
        ]

    torch.testing.assert_close(advantages(100), advantages(0))
    torch.testing.assert_close(advantages(100).sum(1), torch.zeros(6), atol=1e-5, rtol=0)


def test_a_group_starts_from_one_noise_and_trains_on_a_fraction_of_its_steps():
    assert collected()[1]["steps"].shape == (6, 6)
    for is_shared in (True, False):
        batch = collected(share_start=is_shared, step_fraction=1)[1]
        starts = batch["before"][0, :, batch["steps"][0].argmin()]
        assert torch.equal(starts[0], starts[1]) == is_shared


@pytest.mark.parametrize(
    ("settings", "advantage"), [({}, "grpo"), ({}, "mapo"), ({"diffusion": GAUSSIAN}, "grpo")]
)
def test_it_learns_to_draw_brighter_images(settings, advantage):
    start = pretrained(40, **settings)
    config = image_config(
        type="flow_grpo", init_from=start, advantage={"type": advantage}, rollout_steps=4, **settings
    )
    result = dingen.serial_pipeline(config, train_iter=25)
    assert result.score > result.initial_score + 0.15
    assert metrics(result.run_dir)[0]["reference_kl"] == 0 < metrics(result.run_dir)[1]["reference_kl"]


def test_a_win_rate_is_scored_against_the_pretrained_model():
    def brighter(first, second):
        return (1 + (first - second).flatten(1).mean(1).sign()) / 2

    config = image_config(type="flow_grpo", init_from=pretrained(), rollout_steps=4)
    config["env"]["rewards"] = {"win_rate": {"judge": brighter}}
    result = dingen.serial_pipeline(config, train_iter=8)
    assert (result.initial_score, result.score) == (0.5, 1.0)


def test_a_latent_generator_is_tuned_on_prompts_alone_and_keeps_its_decoder():
    start = pretrained(4, autoencoder=tiny_rae(), decoder={"adversarial_weight": 0.5})
    Path("asked").mkdir()
    Path("asked/train.csv").write_text("prompt\ntall\n")
    Path("asked/test.csv").write_text("prompt\nwide\n")
    config = image_config(type="flow_grpo", init_from=start, autoencoder=tiny_rae())
    result = dingen.serial_pipeline(config | {"dataset": {"type": "prompts", "path": "asked"}})
    before, after = (dingen.load_policy(own) for own in (start, result.run_dir))
    torch.testing.assert_close(
        after.autoencoder.state_dict(), before.autoencoder.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(after.denoiser.input.weight, before.denoiser.input.weight)
    assert result.scored_on == "held-out prompts"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policy.init_from": None}, "fine-tunes a trained one"),
        ({"policy.model.heads": 4}, "policy.model.heads was 2"),
        ({"dataset.class_names": ["wide", "tall"]}, "classes are not those"),
        ({"env.rewards.own": lambda first, second: []}, "Give it as win_rate"),
        (
            {"env.rewards.own": lambda images: images[:, 0, 0, 0] * torch.nan},
            'an image for the prompt "tall"',
        ),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(dingen.UserError, match=message):
        dingen.serial_pipeline(image_config(type="flow_grpo", init_from=pretrained()), overrides=overrides)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        pytest.param(["distributed_pipeline", "--nproc", 2], "image_generator", marks=pytest.mark.slow),
        (["distributed_pipeline", "--nproc", 2], "flow_grpo"),
        pytest.param(
            ["sebulba_pipeline", "-o", "pipeline.sebulba={actors: 1, max_lag: 0}"],
            "flow_grpo",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_several_processes_give_the_run_of_one(mode, kind, python):
    config = image_config(type=kind, init_from=str(pretrained()))
    config["evaluator"]["batch_size"] = 4
    Path("config.json").write_text(json.dumps(config))
    outcome = python("-m", "dingen", "-c", "config.json", "--run-dir", "several", "-m", *mode)
    assert outcome.returncode == 0, outcome.stderr
    one, several = metrics(dingen.serial_pipeline(config).run_dir), metrics(Path("several"))
    for key in ("reward" if kind == "flow_grpo" else "loss", "evaluation/diversity"):
        assert several[-1][key] == pytest.approx(one[-1][key], rel=1e-3)
