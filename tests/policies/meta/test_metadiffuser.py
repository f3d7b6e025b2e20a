from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import dingen
from dingen.config.describe import settings as settings_of
from tests.support.files import metrics, same_weights
from tests.support.toy import build_policy, marked_episode, marked_store, toy_config

SMALL = {
    "model": {"width": 32, "layers": 1},
    "context_model": {"type": "task_context", "size": 4, "width": 32},
    "return_margin": None,
    "hide_task_marks": False,
    "first_action_weight": 10,
    "guide": {"reward_weight": 0, "dynamics_weight": 0},
    "horizon": 3,
    "context_length": 3,
    "diffusion": {"sampling_steps": 4, "condition_dropout": 0.2},
}


def prepared(store=None, **settings):
    torch.manual_seed(0)
    policy = build_policy("metadiffuser", **SMALL | settings)
    data = dingen.TrainingData.of(store or marked_store(), (0, 1, 3, 4))
    policy.observation_scaler.fit(data.episodes.observations)
    policy.fit_statistics(data)
    return policy.eval(), policy.sampler(data)


@pytest.fixture
def train_planner(tmp_path):
    def run(name="run", overrides=None, **options):
        config = toy_config() | {
            "policy": {"type": "metadiffuser", **SMALL, "learn": {"learning_rate": 5e-3}}
        }
        return dingen.serial_pipeline(config, overrides=overrides, run_dir=tmp_path / name, **options)

    return run


def plan_noise(policy, count):
    return torch.randn(
        policy.diffusion.sampling_steps + 1, count, policy.config.candidates, *policy.plan_shape
    )


def test_context_and_plan_are_drawn_apart_from_the_same_task_and_tasks_mix_evenly():
    batch = prepared()[1](400)
    trailing = {
        "observations": (2,),
        "actions": (1,),
        "rewards": (),
        "returns_to_go": (),
        "timesteps": (),
        "mask": (),
    }
    expected = {
        prefix + key: (400, steps, *shape)
        for prefix, steps in (("", 3), ("context_", 4), ("probe_", 2))
        for key, shape in trailing.items()
    }
    assert {key: tuple(value.shape) for key, value in batch.items()} == expected
    plans, contexts = (batch[key][:, 0, 0].long() for key in ("observations", "context_observations"))
    assert torch.equal(plans // 100, contexts // 100)
    assert torch.equal(plans // 100, batch["probe_observations"][:, 0, 0].long() // 100)
    assert (plans // 100).bincount().tolist() == [100, 100, 0, 100, 100]
    assert (plans != contexts).all()
    assert (batch["timesteps"][:, 0] != batch["context_timesteps"][:, 0]).float().mean() > 0.8


def test_the_losses_by_hand():
    """With every network giving zero, and the statistics left at 0 and 1."""
    policy = build_policy("metadiffuser", **SMALL | {"horizon": 2, "context_length": 1})
    for parameter in policy.parameters():
        parameter.data.zero_()
    steps = {
        "observations": torch.tensor([[[1.0, 2.0], [2.0, 5.0]]]),
        "actions": torch.tensor([[[1.0], [-2.0]]]),
        "rewards": torch.tensor([[1.0, 3.0]]),
        "mask": torch.ones(1, 2, dtype=torch.bool),
    }
    batch = steps | {f"context_{key}": value for key, value in steps.items()}
    batch |= {f"probe_{key}": value for key, value in steps.items()} | {
        "probe_rewards": torch.full((1, 2), 4.0)
    }
    on_plan, on_probe = (1 + 9) / 2 + (1 + 9) / 2, 16 + (1 + 9) / 2
    assert policy.contexts.loss(batch).total.item() == pytest.approx((on_plan + on_probe) / 2)
    loss = policy.denoiser_loss(batch)
    # Actions are halved by their bounds, the first counts tenfold, and the first state not at all.
    assert (loss.total.item(), loss.count) == (pytest.approx(10 * 0.25 + 1 + 4 + 25), 4)


def test_one_window_gives_one_context_in_training_and_in_acting():
    store = dingen.EpisodeStore.from_episodes(
        [marked_episode(0, 0), marked_episode(0, 0, length=4, is_prompt=True)]
    )
    policy, sample = prepared(store)
    seen = []
    policy.denoiser.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[2]))
    policy.denoiser_loss(sample(1))
    policy.reset(store.demonstrations(0))
    policy.act([0.0, 0.0])
    assert_close(seen[-1], seen[0])


def test_the_context_depends_on_each_part_of_a_transition():
    policy, _ = prepared()
    episode = marked_episode(0, 0, length=4)
    vectors = [
        policy.task_vectors(dingen.EpisodeStore.from_episodes([replace(episode, **change)]), [0], [0])
        for change in (
            {},
            *({key: getattr(episode, key) / 2} for key in ("observations", "actions", "rewards")),
        )
    ]
    assert len(torch.cat(vectors).unique(dim=0)) == 4


@pytest.mark.parametrize("loss", ["contexts.loss", "denoiser_loss"])
def test_episodes_shorter_than_the_horizon_work_and_junk_in_padding_changes_nothing(loss):
    policy, sample = prepared(marked_store(lengths=(1, 2, 5), prompts=0))
    batch = sample(64)
    assert batch["mask"][:, 0].all()
    spoiled = {key: value.clone() for key, value in batch.items()}
    for prefix in ("", "context_", "probe_"):
        assert not batch[prefix + "mask"].all()
        for key in ("observations", "actions", "rewards"):
            spoiled[prefix + key][~batch[prefix + "mask"]] = torch.nan
    totals = []
    for each in (batch, spoiled):
        torch.manual_seed(1)
        totals.append(attrgetter(loss)(policy)(each).total)
    assert_close(*totals)


def test_the_guides_gradient_agrees_with_finite_differences():
    policy = prepared(guide={"reward_weight": 0.7, "dynamics_weight": 0.3})[0].double()
    plans, context = torch.randn(2, 3, 3).double(), torch.randn(2, 4).double()
    gradient = dingen.Guide(lambda x: policy.objective(x, context)).gradient(plans)
    for index in np.ndindex(plans.shape):
        nudge = torch.zeros_like(plans)
        nudge[index] = 1e-6
        slope = (
            policy.objective(plans + nudge, context) - policy.objective(plans - nudge, context)
        ).sum() / 2e-6
        assert gradient[index].item() == pytest.approx(slope.item(), abs=1e-6)
    assert all(parameter.grad is None for parameter in policy.parameters())


@pytest.mark.parametrize(
    "process",
    [{"prediction": "sample"}, {"prediction": "noise"}, {"prediction": "velocity"}, {"type": "flow"}],
    ids=str,
)
def test_with_analytic_heads_each_guide_moves_its_own_term_the_right_way(process):
    def terms(**guide):
        sampling = {"process": process, "sampling_steps": None, "temperature": 1}
        settings = {"guide": SMALL["guide"] | guide, "diffusion": sampling}
        policy = build_policy("metadiffuser", **SMALL | settings)
        noising = policy.diffusion.process

        def standard_normal_data(noised, times, *_):
            level = noising.level(times[:, None, None])
            variance = level.signal**2 + level.noise**2
            return noising.target(level.signal * noised / variance, level.noise * noised / variance, level)

        policy.denoiser.forward = standard_normal_data
        policy.context_model.predict = lambda states, actions, _: (states[..., 0], states + actions)
        torch.manual_seed(0)
        actions, states = policy.plan(torch.zeros(300, 2), torch.zeros(300, 4), plan_noise(policy, 300))
        errors = states[:, 1:] - states[:, :-1] - actions[:, :-1] / 2
        return states[..., 0].sum(1).mean(), errors.square().sum((1, 2)).mean()

    reward, disagreement = terms()
    assert terms(reward_weight=0.4)[0] > reward + 0.5
    assert terms(dynamics_weight=0.1)[1] < 0.7 * disagreement
    assert terms(reward_weight=0.4, steps=2)[0] > terms(reward_weight=0.4)[0] + 0.5


def test_the_chosen_plan_is_one_whole_candidate_and_the_best():
    policy, _ = prepared(candidates=5)
    observations, context, noise = torch.randn(3, 2), torch.randn(3, 4), plan_noise(policy, 3)
    actions, states = policy.plan(observations, context, noise)
    assert_close(states[:, 0], observations, atol=1e-4, rtol=0)
    policy.config.candidates = 1
    each = [policy.plan(observations, context, noise[:, :, [index]]) for index in range(5)]
    scaled = [torch.cat([policy.action_scaler(a), policy.observation_scaler(s)], -1) for a, s in each]
    best = torch.stack([policy.objective(plans, context) for plans in scaled]).argmax(0).tolist()
    assert len(set(best)) > 1
    for env, index in enumerate(best):
        assert_close(
            (actions[env], states[env]), (each[index][0][env], each[index][1][env]), atol=1e-4, rtol=0
        )


def test_an_ignored_column_reaches_neither_context_nor_plan():
    policy, _ = prepared(ignore_columns=[0])
    actions = []
    episode = marked_episode(0, 0)
    for position in (0.0, 50.0):
        policy.reset(replace(episode, observations=episode.observations + np.array([position, 0])))
        actions.append(policy.act([position, 1.0]).item())
    assert actions[0] == actions[1]


def test_a_plan_is_followed_until_it_is_time_to_replan():
    policy, _ = prepared(replan_every=2)
    plan, made = policy.plan, []
    policy.plan = lambda *inputs: made.append(plan(*inputs)) or made[-1]
    policy.reset(marked_store([2]))
    actions = [policy.act([step, 0.0]).item() for step in range(5)]
    assert actions == [
        made[index][0][0, place].item() for index, place in ((0, 0), (0, 1), (1, 0), (1, 1), (2, 0))
    ]
    assert [states[0, 0, 0].item() for _, states in made] == pytest.approx([0, 2, 4], abs=1e-3)


def test_resetting_one_environment_is_a_fresh_start_and_no_plan_depends_on_the_batch():
    policy, _ = prepared(replan_every=2)
    store = marked_store([2, 7])
    together = policy.actor(dingen.Briefing([2, 7], [0, 1], store))
    fresh, untouched = (
        policy.actor(dingen.Briefing([task], [seed], store)) for task, seed in ((2, 0), (7, 1))
    )
    rng = np.random.default_rng(0)
    for step in range(8):
        observations = rng.normal(size=(2, 2))
        if step == 3:
            together.reset(torch.tensor([True, False]))
        actions = together(observations, np.zeros(2))
        assert actions[1] == pytest.approx(untouched(observations[1:], np.zeros(1))[0], abs=1e-5)
        if step >= 3:
            assert actions[0] == pytest.approx(fresh(observations[:1], np.zeros(1))[0], abs=1e-5)


def test_each_stage_trains_its_own_part_alone(train_planner):
    result = train_planner(
        overrides={"pipeline": {"save_freq": 1, "keep_checkpoints": 12}, "policy.learn.ema_decay": 0.5}
    )
    weights = {
        at: safetensors.torch.load_file(result.run_dir / "ckpt" / f"iter_{at:09d}" / "policy.safetensors")
        for at in (1, 3, 12)
    }

    def changed(first, last):
        return {
            key.partition(".")[0]
            for key in weights[1]
            if not torch.equal(weights[first][key], weights[last][key])
        }

    assert (changed(1, 3), changed(3, 12)) == ({"context_model"}, {"denoiser"})
    assert [(line["train_iter"], line["stage"]) for line in metrics(result.run_dir)[:2]] == [
        (3, "context"),
        (4, "denoiser"),
    ]


@pytest.mark.parametrize("at", [2, 3, 7])
def test_a_run_resumes_to_the_same_bits_in_either_stage_and_between_them(train_planner, at):
    stateful = {"policy.learn": {"ema_decay": 0.8, "schedule": "cosine"}}
    with pytest.raises(KeyboardInterrupt):
        train_planner("broken", stateful | {"hooks.mishap.at": at})
    resumed, whole = train_planner("broken", stateful, resume=True), train_planner("whole", stateful)
    assert same_weights(resumed.run_dir, whole.run_dir)
    assert metrics(resumed.run_dir) == metrics(whole.run_dir)


CHANGES = {
    "model": {"type": "denoising_transformer", "width": 8},
    "context_model": {"size": 2},
    "diffusion.process": {"type": "flow"},
    "diffusion.sampler": {"type": "ddim"},
    "diffusion.sampling_steps": 2,
    "diffusion.temperature": 0.7,
    "diffusion.condition_dropout": 0.6,
    "diffusion.guidance_weight": 2,
    "diffusion.clip": 0.1,
    "guide.reward_weight": 3,
    "guide.dynamics_weight": 0.3,
    "guide.steps": 2,
    "guide.clip": 1e-3,
    "horizon": 5,
    "context_length": 1,
    "context_share": 0.6,
    "first_action_weight": 1,
    "ignore_columns": [0],
    "replan_every": 3,
    "candidates": 3,
}


@pytest.mark.slow
def test_every_option_has_an_effect_and_takes_only_a_config_change(train_planner, monkeypatch):
    monkeypatch.setattr("dingen.modes.serial.write_report", lambda *_: None)
    own = [setting.key for setting in settings_of(dingen.POLICY_REGISTRY.get("metadiffuser").Config)]
    elsewhere = "learn", "type", "import_names", "init_from", "return_margin", "hide_task_marks"
    assert [key for key in own if not key.startswith((*CHANGES, *elsewhere, "image_encoder"))] == []
    guided = {"policy.guide.reward_weight": 1}
    usual = train_planner("usual", guided).score
    scores = {
        key: train_planner(key, guided | {f"policy.{key}": value}).score for key, value in CHANGES.items()
    }
    assert [key for key, score in scores.items() if score == usual] == []


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"policy.horizon": 13}, r"policy\.horizon is 13.*12 steps"),
        ({"policy.replan_every": 4}, r"policy\.replan_every.*horizon of 3"),
        ({"policy.model": {"type": "mlp"}}, r"policy\.model\.type.*Denoiser"),
        ({"policy.diffusion.sampler.type": "dim"}, "Did you mean 'ddim'"),
    ],
)
def test_what_cannot_work_is_refused_before_training(train_planner, tmp_path, overrides, words):
    with pytest.raises(dingen.UserError, match=words):
        train_planner(overrides=overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.draws
@pytest.mark.slow
def test_it_solves_held_out_tasks_through_its_context(train_planner, cli):
    settings = {"policy.learn.schedule": "cosine", "policy.diffusion.temperature": 0.5}
    result = train_planner(overrides=settings, train_iter=1200)
    # Standing still earns about -6.7, and the demonstrations -0.4. Column 1 is constant.
    assert result.initial_score < -5
    assert result.score > -1.5
    wrong = cli("-m", "eval", "--run-dir", result.run_dir, "-o", "evaluator.wrong_task=true").stdout
    assert float(wrong.partition("held-out tasks: ")[2].partition(",")[0]) < -8
    report = (result.run_dir / "report.html").read_text(encoding="utf-8")
    assert all(
        f'alt="{title}' in report
        for title in ("Planned (dashed)", "Context vectors", "context: reward_error")
    )
