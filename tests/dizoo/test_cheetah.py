import pickle

import gymnasium
import numpy as np
import pytest

import dingen
from dingen.tasks.episodes.generate import Order, behaviour_data
from tests.dizoo.zoo import family


def test_published_goals_and_splits():
    velocity, direction = family("cheetah_vel"), family("cheetah_dir")
    assert [velocity.tasks[task] for task in (0, 7, 39)] == pytest.approx([0.075, 0.6, 3.0])
    assert velocity.split("test").evaluation == (2, 7, 15, 23, 26)
    assert len(velocity.split("test").train) == 35
    assert direction.tasks == (1, -1)
    assert direction.split("test").train == direction.split("test").evaluation == (0, 1)
    assert velocity.spec == direction.spec == dingen.Spec((20,), (-1,) * 6, (1,) * 6, 200, 1)


@pytest.mark.parametrize("name", ["cheetah_vel", "cheetah_dir"])
def test_the_env_pickles(name):
    env = family(name).make_env(1.0).unwrapped
    assert pickle.loads(pickle.dumps(env)).goal == 1.0


@pytest.mark.parametrize(
    ("name", "goal", "paid"),
    [("cheetah_vel", 1.5, lambda v: -abs(v - 1.5)), ("cheetah_dir", -1.0, lambda v: -v)],
)
def test_physics_are_gymnasiums_and_the_reward_is_the_papers(name, goal, paid):
    tasks = family(name)
    env, plain = tasks.switch_env(tasks.make_env(9.0), goal), gymnasium.make("HalfCheetah-v5")
    env.reset(seed=3)
    plain.reset(seed=3)
    action = np.array([1, -1, 0.5, 0, 0, 0.5], dtype=np.float32)
    for step in range(200):
        observation, reward, terminated, truncated, info = env.step(action)
        expected, *_, plain_info = plain.step(action)
        assert observation[:17] == pytest.approx(expected, abs=1e-5)
        assert observation[17:] == pytest.approx(
            [plain_info["x_position"], 0, observation[0] + 0.7], abs=0.03
        )
        assert reward == pytest.approx(paid(plain_info["x_velocity"]) - 0.05 * 2.5)
        assert tasks.reward(info, np.array([[goal]])) == pytest.approx([reward])
        assert (terminated, truncated) == (False, step == 199)


@pytest.mark.parametrize(
    ("name", "task"), [("cheetah_vel", 7), ("cheetah_vel", 26), ("cheetah_dir", 0), ("cheetah_dir", 1)]
)
def test_published_transitions_replay_in_our_environments(real_data, name, task):
    episode = dingen.load_dataset(real_data / "prompt-dt" / name).demonstrations(task)[0]
    tasks = family(name)
    env = tasks.make_env(tasks.tasks[task]).unwrapped
    env.reset(seed=0)
    reward_errors, observation_errors = [], []
    for step, seen in enumerate(episode.observations[:-1]):
        env.set_state(np.r_[seen[17], seen[:8]], seen[8:17])
        observation, reward, *_ = env.step(episode.actions[step])
        reward_errors.append(abs(reward - episode.rewards[step]))
        observation_errors.append(abs(observation - episode.observations[step + 1]))
    assert np.median(reward_errors) < 0.02
    assert (np.median(observation_errors, axis=0) <= 0.1 * episode.observations.std(0)).all()


@pytest.mark.parametrize(
    ("name", "least"), [pytest.param("cheetah_vel", -30, marks=pytest.mark.slow), ("cheetah_dir", 1000)]
)
def test_the_shipped_actors_are_what_their_names_say(name, least):
    expert, medium, random = (
        behaviour_data(family(name), quality, Order(1, 0, 0)).returns.mean()
        for quality in ("expert", "medium", "random")
    )
    assert expert > least
    assert 0.25 < (medium - random) / (expert - random) < 0.85


@pytest.mark.slow
def test_the_actors_can_be_retrained(python, repository, tmp_path, monkeypatch):
    outcome = python(
        repository / "entry" / "train_actors.py", "cheetah_dir", "--env-step", 4100, "--out", "actors"
    )
    assert outcome.returncode == 0, outcome.stderr
    tasks = family("cheetah_dir")
    shipped = tasks.data_version("expert")
    monkeypatch.setattr(type(tasks), "actor_folder", tmp_path / "actors")
    assert tasks.data_version("expert") != shipped
    for quality in ("expert", "medium"):
        assert len(behaviour_data(tasks, quality, Order(1, 0, 0))) == 2
