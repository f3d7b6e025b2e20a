import numpy as np
import pytest

from dingen.tasks.episodes.generate import behaviour_rollouts
from tests.dizoo.zoo import family


def test_the_reward_by_hand():
    tasks = family("point_robot")
    env = tasks.make_env((0.4, -0.45))
    assert env.reset(seed=0)[0].tolist() == [0, 0]
    observation, reward, *_, info = env.step(np.array([7.0, -0.05]))
    # The first entry is clipped to 0.1, which leaves 0.3 and 0.4 to go.
    assert (observation, reward) == (pytest.approx([0.1, -0.05]), pytest.approx(-0.5))
    assert tasks.reward(info, np.array([[0.4, -0.45], [0.1, 1.95]])) == pytest.approx([-0.5, -2])


def test_the_best_return_by_hand(monkeypatch):
    monkeypatch.setattr(type(family("point_robot")), "tasks", [(0.5, -0.4)])
    gaps = [(0.4, 0.3), (0.3, 0.2), (0.2, 0.1), (0.1, 0.0)]
    assert family("point_robot").best_return(0) == pytest.approx(-sum(np.hypot(*gap) for gap in gaps))


def test_the_expert_comes_near_the_best_return_and_never_beats_it():
    tasks = family("point_robot")
    returns = [played.episode.rewards.sum() for played in behaviour_rollouts(tasks, "expert", range(50), 1)]
    shortfall = np.array([tasks.best_return(task) for task in range(50)]) - returns
    assert 0 < shortfall.min() < shortfall.max() < 0.5
