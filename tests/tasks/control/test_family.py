import gymnasium
import numpy as np
import pytest

import dingen
from dingen.envs.rollout import roll_out
from dingen.envs.vector import TaskEnvs
from tests.support.toy import toy_family


def test_splits():
    family = toy_family()
    assert vars(family.split("test")) == {"train": (0, 1, 3, 4, 5, 6, 8, 9), "evaluation": (2, 7)}
    assert vars(family.split("validation")) == {"train": (0, 1, 4, 5, 6, 9), "evaluation": (3, 8)}
    assert family.split("train").evaluation == family.split("test").train
    assert toy_family(test_tasks=[9, 0]).split("test").train == tuple(range(1, 9))


def test_test_tasks_cannot_be_used_for_validation():
    with pytest.raises(dingen.UserError, match=r"env\.validation_tasks"):
        toy_family(validation_tasks=[2]).split("validation")


def test_unsupported_spaces_are_explained():
    family = toy_family()
    env = gymnasium.make("CartPole-v1")
    env.action_space, family.make_env = gymnasium.spaces.MultiBinary(2), lambda _: env
    with pytest.raises(dingen.UserError, match=r"MultiBinary\(2\).*bounded Box"):
        _ = family.spec


def test_each_environment_plays_one_whole_episode_and_ends_are_told_apart():
    with TaskEnvs(toy_family(wall=1.0), 2) as envs:
        crashed, timed_out = roll_out(envs, [0, 9], [1, 2], lambda *_: np.array([[9.0], [-1.0]]))
    assert (len(crashed.episode.rewards), crashed.episode.terminated) == (3, True)
    assert (len(timed_out.episode.rewards), timed_out.episode.terminated) == (12, False)
    assert crashed.episode.actions.tolist() == [[2.0]] * 3
    start = crashed.episode.observations[0, 0]
    assert crashed.episode.final_observation[0] == pytest.approx(start + 1.2)
    assert crashed.readings == pytest.approx(start + np.array([0.4, 0.8, 1.2]))
    assert crashed.episode.rewards == pytest.approx(-1 - crashed.readings)
