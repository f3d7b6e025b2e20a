"""The simulator that D4RL's data was recorded in."""

import json
import math

import numpy as np
import pytest

import dingen
from benchmarks.replay import replay_errors
from dingen.data.finding.d4rl_ids import DATASETS
from dingen.modes.launch import plan
from dingen.tasks.control.single import SingleTask

ID = "hopper-medium-v2"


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
    ("config", "changes", "is_on"),
    [
        ({"policy": {"type": "bc"}}, {}, True),
        ("hopper_bc", {}, True),
        ("hopper_bc", {"env.old_capsule_inertia": False}, False),
        ("hopper_bc", {"dataset.path": "hopper-medium-v0"}, False),
        ("hopper_bc", {"dataset.path": None}, False),
        ({"policy": {"type": "bc"}}, {"env.id": "Pendulum-v1"}, False),
    ],
)
def test_a_v2_id_turns_it_on_for_its_own_env(config, changes, is_on):
    (job,) = plan("serial_pipeline", config, [], {"dataset.path": ID} | changes, None, False)
    assert job.config.env.old_capsule_inertia is is_on


@pytest.mark.parametrize("source", [None, "hopper_bc"])
def test_a_run_from_before_the_key_keeps_its_simulator(source, tmp_path):
    stored = plan("serial_pipeline", "hopper_bc", [], {"dataset.path": ID}, None, False)[0].config.to_dict()
    del stored["env"]["old_capsule_inertia"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    (job,) = plan("serial_pipeline", source, [], {"dataset.path": ID}, tmp_path, True)
    assert not job.config.env.old_capsule_inertia


def test_another_kind_of_env_is_refused():
    with pytest.raises(dingen.UserError, match="is for gymnasium's MuJoCo envs"):
        model("Pendulum-v1", old_capsule_inertia=True)
