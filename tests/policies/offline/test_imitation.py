"""Past observations, padded chunks and relative actions, as robot policies use them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import dingen
from dingen.envs.spec import Spec
from dingen.models.relative_actions import RelativeActions
from tests.support.logs import write
from tests.support.toy import build_policy, marked_store, toy_config

SPEC = Spec((3,), (-100.0, 0.0), (100.0, 1.0), 10, observation_parts=(("a", (1,)), ("b", (2,))))
SMALL = {"model": {"width": 8, "layers": 1}, "diffusion": {"process": {"steps": 5}}}


def test_offsets_are_centred_and_scaled_within_episodes():
    first = dingen.Episode([[0, 0, 10], [0, 0, 20]], [[11, 0], [16, 1]], [0, 0])
    second = dingen.Episode([[0, 0, 90]], [[91, 0.5]], [0])
    relative = RelativeActions(SPEC, [2, None])
    relative.fit(dingen.EpisodeStore.from_episodes([first, second]), horizon=2)
    # With last actions repeated, the chunks' offsets are (1, 6), (-4, -4) and (1, 1): a mean of 1/6, from
    # which 6 lies farthest. The second entries are (0, 1), (1, 1) and (0.5, 0.5), with a mean of 2/3.
    seen, actions = torch.tensor([[7.0, 7, 50]]), torch.tensor([[[50.0, 0], [50 + 1 / 6, 2 / 3], [56, 1]]])
    units = torch.tensor([[[-1 / 35, -1], [0, 0], [1, 0.5]]])
    torch.testing.assert_close(relative(actions, seen), units)
    torch.testing.assert_close(relative.restore(units, seen), actions)
    assert relative.restore(torch.ones(1, 2), torch.tensor([[0.0, 0, 99]])).tolist() == [[100, 1]]


def test_offsets_are_noised_at_unit_spread_and_clipped_at_their_range():
    """Eight offsets of 0 and one of 9 have a mean of 1 and a variance of 8. The second entry is constant."""
    store = dingen.EpisodeStore.from_episodes(
        [dingen.Episode([[0, 0, 5]] * 9, [[5, 1]] * 8 + [[14, 1]], [0] * 9)]
    )
    policy = build_policy("diffusion_bc", SPEC, **SMALL, chunk_length=1, relative_to=[2, None])
    policy.fit_statistics(dingen.TrainingData(store, store))
    seen, actions = torch.tensor(store.observations[-2:]), torch.tensor(store.actions[-2:, None])
    clean = policy.chunks.scaled(actions, seen)
    torch.testing.assert_close(clean[:, 0], torch.tensor([[-1.0, 0], [8, 0]]) / 8**0.5)
    torch.testing.assert_close(policy.chunks.executed(clean, seen), actions)
    noise = torch.zeros(2, *policy.chunks.noise_shape)
    for estimate in (clean, clean * torch.tensor([1.0, 3.0])[:, None, None]):
        policy.chunks.denoisers = [lambda *_, estimate=estimate: estimate] * 5
        torch.testing.assert_close(policy.chunks.generate(seen, noise), actions)


@pytest.mark.parametrize(("origin", "columns"), [("b", [1, 2]), (0, [0, 1]), ([2, 0], [2, 0])])
def test_the_origin_is_a_part_a_first_column_or_a_list(origin, columns):
    assert build_policy("bc", SPEC, relative_to=origin).relative.columns.tolist() == columns


@pytest.mark.parametrize(
    ("settings", "spec", "words"),
    [
        ({"relative_to": "c"}, SPEC, "no part of the observation"),
        ({"relative_to": "a"}, SPEC, "1 columns, but an action has 2"),
        ({"relative_to": 2}, SPEC, "only the columns 0 to 2"),
        ({"relative_to": 0}, replace(SPEC, discrete=True), "actions are discrete"),
        ({"relative_to": 0, "unit_actions": True}, SPEC, "Leave unit_actions out"),
    ],
)
def test_an_origin_that_does_not_fit_is_refused(settings, spec, words):
    with pytest.raises(dingen.UserError, match=words):
        build_policy("bc", spec, **settings)


@pytest.mark.parametrize(("origin", "is_odd"), [([2, None], False), ([0, None], True)])
def test_an_origin_that_the_actions_do_not_follow_gets_a_warning(origin, is_odd, caplog):
    episode = dingen.Episode([[50, 0, 10], [-50, 0, 20]], [[11, 0], [21, 0]], [0, 0])
    RelativeActions(SPEC, origin).fit(dingen.EpisodeStore.from_episodes([episode]), 1)
    assert ("vary more as offsets" in caplog.text) == is_odd


def test_samples_are_padded_at_both_ends_of_their_own_episode():
    data = dingen.TrainingData.of(marked_store(tasks=[0], lengths=(3, 2), prompts=0), (0,))
    batch = build_policy("diffusion_bc", chunk_length=2, observation_steps=2, pad_chunks=True).sampler(data)(
        99
    )
    # The action at step t is sin(t).
    steps = batch["actions"][..., 0, None].sub(torch.arange(3).sin()).abs().argmin(-1)
    found = torch.cat([batch["observations"].flatten(1), steps], 1).unique(dim=0).tolist()
    assert found == [
        [0, 0, 0, 0, 0, 1],
        [0, 0, 0, 1, 1, 2],
        [0, 1, 0, 2, 2, 2],
        [1, 0, 1, 0, 0, 1],
        [1, 0, 1, 1, 1, 1],
    ]
    assert batch["mask"].all()


def test_each_env_is_shown_its_own_latest_steps_also_in_mid_chunk():
    policy, shown = build_policy("diffusion_bc", **SMALL, observation_steps=3, replan_every=2), []
    policy.chunks.generate = lambda seen, _: (
        shown.append(seen[..., 0].tolist()) or torch.zeros(len(seen), 2, 1)
    )
    actor = policy.actor(dingen.Briefing([0, 0], [0, 1]))
    for step in range(5):
        if step == 3:
            actor.end_episode(torch.tensor([False, True]), torch.zeros(2, 2), torch.zeros(2))
        actor(np.array([[step, 0], [10 + step, 0]]), np.zeros(2))
    assert shown == [[[0, 0, 0], [10, 10, 10]], [[0, 1, 2], [10, 11, 12]], [[13, 13, 13]], [[2, 3, 4]]]


def error_on_moving_points(name, iterations, **settings):
    """A point keeps a speed of ±1, and the action is its next place. One observation cannot tell the sign."""
    rng = np.random.default_rng(0)
    places = rng.uniform(-50, 50, (100, 1, 1)) + rng.choice([-1, 1], (100, 1, 1)) * np.arange(21)[:, None]
    write("log.pkl", [{"observations": rows[:-1], "actions": rows[1:]} for rows in places])
    env = {"type": "logs", "action_low": -100, "action_high": 100}
    policy = {"type": name, "learn": {"learning_rate": 3e-3, "batch_size": 64}} | settings
    config = {"env": env, "dataset": {"path": "log.pkl"}, "policy": policy}
    return -dingen.serial_pipeline(config, overrides={"pipeline.eval_freq": 0}, train_iter=iterations).score


def test_past_observations_show_what_one_cannot():
    settings = SMALL | {"model": {"width": 32, "layers": 1}, "chunk_length": 1, "relative_to": 0}
    # A guess is wrong by 2 half the time. With a past, only an episode's first step is one.
    assert error_on_moving_points("diffusion_bc", 500, **settings) > 1.0
    assert error_on_moving_points("diffusion_bc", 500, **settings, observation_steps=2) < 0.6


def test_relative_cloning_is_at_once_as_good_as_staying_put():
    assert error_on_moving_points("bc", 20, relative_to=0) < 1.2 < error_on_moving_points("bc", 20)


def fine_tuned(start, name, **settings):
    policy = {"type": name, "init_from": str(start), **settings}
    config = toy_config() | {"policy": policy, "collector": {"env_num": 2, "rollout_length": 4}}
    return dingen.serial_pipeline(config, train_iter=1)


def pretrained(name, **settings):
    return dingen.serial_pipeline(toy_config() | {"policy": {"type": name, **settings}})


PAIRS = pytest.mark.parametrize(
    ("cloner", "tuner", "sizes"), [("diffusion_bc", "dppo", SMALL), ("bc", "ppo", {})]
)


@PAIRS
def test_fine_tuning_goes_on_with_the_same_offsets(cloner, tuner, sizes):
    start = pretrained(cloner, **sizes, relative_to=0)
    assert fine_tuned(start.run_dir, tuner, **sizes, relative_to=0).initial_score == pytest.approx(
        start.score
    )
    with pytest.raises(dingen.UserError, match="relative_to was 0 and is now None"):
        fine_tuned(start.run_dir, tuner, **sizes)


def test_ppo_from_nothing_has_no_range_of_offsets():
    with pytest.raises(dingen.UserError, match=r"relative_to.*Set policy\.init_from"):
        pretrained("ppo", relative_to=0)


@PAIRS
def test_absolute_and_relative_weights_are_never_mixed(cloner, tuner, sizes):
    start = pretrained(cloner, **sizes).run_dir
    for file in start.glob("ckpt/*/manifest.json"):
        manifest = json.loads(file.read_text())
        # Release 1 had no such setting.
        del manifest["config"]["policy"]["relative_to"]
        file.write_text(json.dumps(manifest))
    with pytest.raises(dingen.UserError, match=r"relative\.centre is absent there"):
        fine_tuned(start, tuner, **sizes, relative_to=0)
