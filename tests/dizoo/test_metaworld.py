import pickle
import sys

import numpy as np
import pytest

from dingen.tasks.episodes.generate import behaviour_rollouts
from tests.cli.test_bad_input import assert_refused
from tests.dizoo.zoo import family

NAMES = ["ml1_reach", "ml1_pick_place"]


@pytest.mark.parametrize("name", NAMES)
def test_the_tasks_are_those_that_the_package_draws(name):
    import metaworld

    tasks = family(name)
    drawn = [
        pickle.loads(task.data)["rand_vec"] for task in metaworld.ML1(tasks.env_name, seed=1).train_tasks
    ]
    assert tasks.parameters == pytest.approx(np.array(drawn[: len(tasks.tasks)]))


def test_the_reach_reward_by_hand_and_the_goal_is_hidden():
    tasks = family("ml1_reach")
    env, goal = tasks.make_env(tasks.tasks[3]), np.array(tasks.tasks[3][3:])
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.array([0.5, 1, 0, 0], dtype=np.float32))
    distance = np.linalg.norm(env.unwrapped.tcp_center - goal)
    margin = np.linalg.norm(np.array([0, 0.6, 0.2]) - goal)
    # 10 within 0.05 of the goal, and a tenth of that at the hand's first distance beyond.
    assert reward == pytest.approx(10 / (1 + 9 * ((distance - 0.05) / margin) ** 2), rel=1e-5)
    assert observation[-3:].tolist() == [0, 0, 0]


@pytest.mark.parametrize("name", NAMES)
def test_the_expert_succeeds_and_ends_on_the_full_reward(name):
    (played,) = behaviour_rollouts(family(name), "expert", [4], 1)
    assert played.succeeded
    assert (played.episode.rewards[-1], len(played.episode.rewards)) == (10, 500)
    assert not played.episode.observations[:, -3:].any()


def test_without_the_package_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld.env_dict", None)
    assert_refused(
        cli("-m", "serial_pipeline", "-c", "ml1_reach_prompt_dt"), "pip install 'dingen[metaworld]'"
    )
