"""The simulator that D4RL's data was recorded in."""

import math

import numpy as np
import pytest

import dingen
from benchmarks.replay import replay_errors
from dingen.data.finding.d4rl_ids import DATASETS
from dingen.report.datasets import _differing
from dingen.tasks.control.single import SingleTask
from tests.support.logs import write


def model(env_id, **settings):
    return SingleTask(SingleTask.Config(type="gym", id=env_id, **settings)).make_env().unwrapped.model


def test_a_capsule_weighs_as_a_cylinder_that_is_one_radius_longer():
    old, new = model("Hopper-v5", old_capsule_inertia=True), model("Hopper-v5")
    # The torso has a radius of 0.05, a length of 0.4 and the density of water.
    mass = 1000 * math.pi * 0.05**2 * 0.45
    across = mass * (3 * 0.05**2 + 0.45**2) / 12
    assert old.body("torso").mass == pytest.approx(mass)
    assert sorted(old.body("torso").inertia) == pytest.approx([mass * 0.05**2 / 2, across, across])
    np.testing.assert_array_equal(old.geom_size, new.geom_size)
    np.testing.assert_array_equal(old.geom_type, new.geom_type)


@pytest.mark.parametrize("robot", ["walker2d", "ant"])
def test_the_other_robots_lose_a_little_mass_and_keep_their_centres(robot):
    known = DATASETS[f"{robot}-medium-v2"]
    old, new = (
        model(known.env_id, options=known.env_options, old_capsule_inertia=on) for on in (True, False)
    )
    shares = old.body_mass[1:] / new.body_mass[1:]
    assert 0.9 < shares.min() < 0.99
    assert shares.max() <= 1
    np.testing.assert_allclose(old.body_ipos, new.body_ipos, atol=1e-9)


@pytest.mark.parametrize(("robot", "env_id"), [("hopper", "Hopper-v5"), ("halfcheetah", "HalfCheetah-v5")])
def test_real_steps_replay_exactly_and_only_with_it(robot, env_id, real_data, monkeypatch):
    monkeypatch.setattr("benchmarks.replay._MOST_STEPS", 300)
    logs = dingen.load_dataset(real_data / "d4rl-samples" / f"{robot}-medium-v2-ratio-100.npy")
    states, rewards = replay_errors(logs, id=env_id, old_capsule_inertia=True)
    assert max(states.max(), rewards.max()) < 1e-4
    assert np.median(replay_errors(logs, id=env_id)[0]) > 1e-3


@pytest.mark.parametrize(
    ("name", "is_on", "is_warned"),
    [("hopper_medium-v2", False, True), ("hopper_medium-v2", True, False), ("mine", False, False)],
)
def test_a_run_on_d4rls_file_is_told_of_it(name, is_on, is_warned, caplog):
    rows = {"observations": np.eye(11), "actions": np.zeros((11, 3)), "rewards": np.ones(11)}
    logs = dingen.load_dataset(write(f"{name}.hdf5", rows | {"terminals": np.arange(11) == 10}))
    SingleTask(SingleTask.Config(type="gym", id="Hopper-v5", old_capsule_inertia=is_on))._pooled_episodes(
        logs
    )
    assert ("set env.old_capsule_inertia=true" in caplog.text) is is_warned


def test_reports_tell_it_from_the_simulator_of_a_run_without_the_key():
    key = "env.old_capsule_inertia"
    assert [_differing([{}, {key: is_on}]) for is_on in (True, False)] == [{key}, set()]


def test_another_kind_of_env_is_refused():
    with pytest.raises(dingen.UserError, match="is for gymnasium's MuJoCo envs"):
        model("Pendulum-v1", old_capsule_inertia=True)
