"""What holds for every family of the zoo."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import dingen
from dingen.tasks.episodes.generate import behaviour_rollouts
from tests.dizoo.zoo import FAMILIES, family


def play(env, steps=15):
    """Return the observations and rewards of the same few actions from the same start."""
    actions = np.random.default_rng(0).uniform(-0.1, 0.1, (steps, *env.action_space.shape))
    env.reset(seed=1)
    observations, rewards, *_ = zip(*map(env.step, actions.astype(np.float32)), strict=True)
    return np.array(observations), np.array(rewards)


@pytest.mark.filterwarnings("ignore:.*(infinity|spec|unwrapped|symmetric)")
@pytest.mark.parametrize("name", FAMILIES)
def test_gymnasiums_checker_passes(name):
    tasks = family(name)
    with tasks.make_env(tasks.tasks[1]) as env:
        check_env(env, skip_render_check=True)
        assert env.observation_space.dtype == np.float32


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "dark_room"])
def test_a_change_of_task_takes_effect_and_changing_back_undoes_it(name):
    tasks = family(name)
    env = tasks.make_env(tasks.tasks[0])
    first = play(env)
    other = play(env := tasks.switch_env(env, tasks.tasks[1]))
    again = play(tasks.switch_env(env, tasks.tasks[0]))
    np.testing.assert_equal(again, first)
    np.testing.assert_equal(other, play(tasks.make_env(tasks.tasks[1])))
    assert not np.allclose(other[1], first[1], atol=1e-5)
    only_the_reward_differs = bool(tasks.reward_keys)
    assert np.array_equal(other[0], first[0]) == only_the_reward_differs


@pytest.mark.parametrize(
    ("name", "count", "held_out", "shape", "actions", "length"),
    [
        ("point_robot", 50, (45, 46, 47, 48, 49), 2, 2, 20),
        ("ant_dir", 50, (6, 17, 23, 30, 41), 27, 8, 200),
        ("hopper_param", 50, (45, 46, 47, 48, 49), 11, 3, 200),
        ("walker_param", 50, (45, 46, 47, 48, 49), 17, 6, 200),
        ("ml1_reach", 20, (15, 16, 17, 18, 19), 39, 4, 500),
        ("ml1_pick_place", 50, (11, 17, 25, 36, 41), 39, 4, 500),
    ],
)
def test_the_published_sizes_and_splits(name, count, held_out, shape, actions, length):
    tasks = family(name)
    split, spec = tasks.split("test"), tasks.spec
    assert split.evaluation == held_out
    assert sorted(split.train + held_out) == list(range(count))
    assert (spec.observation_shape, spec.action_size, spec.episode_length) == ((shape,), actions, length)
    assert not {tasks.tasks[task] for task in held_out} & {tasks.tasks[task] for task in split.train}


@pytest.mark.parametrize("name", ["cheetah_vel", "ant_dir"])
def test_the_second_split_lies_outside_the_training_range_on_both_sides(name):
    tasks = family(name, out_of_range=True)
    goals = tasks.parameters
    values = goals[:, 0] if name == "cheetah_vel" else np.arctan2(goals[:, 1], goals[:, 0]) % (2 * np.pi)
    split = tasks.split("test")
    trained, scored = values[list(split.train)], values[list(split.evaluation)]
    below, above = (scored < trained.min()).sum(), (scored > trained.max()).sum()
    assert below and above and below + above == 5
    assert set(tasks.split("validation").evaluation) < set(split.train)


def test_a_family_with_no_second_split_says_so():
    with pytest.raises(dingen.UserError, match=r"out_of_range.*no such split.*env\.test_tasks"):
        family("point_robot", out_of_range=True).split("test")


@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.startswith("cheetah")])
def test_the_qualities_are_in_order(name):
    tasks = family(name)
    some = [0, 1] if name.startswith("ml1") else range(8)
    expert, medium, random = (
        np.mean([played.episode.rewards.sum() for played in behaviour_rollouts(tasks, quality, some, 1)])
        for quality in ("expert", "medium", "random")
    )
    assert 0.15 < (medium - random) / (expert - random) < 0.9
    assert expert > random


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("ant_dir", 480), ("hopper_param", 400), ("walker_param", 375)])
def test_the_expert_actors_reach_their_marks(name, least):
    """The walker averages just under 400, so its mark only guards against a worse actor."""
    played = behaviour_rollouts(family(name), "expert", range(50), 2)
    assert np.mean([each.episode.rewards.sum() for each in played]) >= least


def test_the_shipped_actors_are_small(repository):
    sizes = [path.stat().st_size for path in (repository / "dizoo").rglob("*.safetensors")]
    assert len(sizes) == 18
    assert sum(sizes) < 5_000_000
