"""Public files, against values worked out from them with NumPy and h5py alone."""

import json

import numpy as np
import pytest

import dingen

# path: format, tasks, episodes, steps, observation, action, mean return, terminated, rule, a warning
FILES = {
    "prompt-dt/cheetah_vel": ("pickle", 40, 200, 40_000, 20, 6, -27.535, 0, "list entries", "time limit"),
    "prompt-dt/cheetah_dir": ("pickle", 2, 10, 2000, 20, 6, 909.396, 0, "list entries", "time limit"),
    "minari/D4RL/door/human-v2": ("minari", 1, 25, 6729, 39, 28, 802.813, 0, "episode groups", None),
    "d3rlpy/pendulum_v1.1.0.h5": ("d3rlpy", 1, 500, 99_500, 3, 1, -180.481, 0, "episode_terminals", None),
    "d3rlpy/pendulum_random_v1.1.0.h5": (
        "d3rlpy",
        1,
        500,
        99_500,
        3,
        1,
        -1223.624,
        0,
        "episode_terminals",
        None,
    ),
    "d3rlpy/cartpole_v1.1.0.h5": ("d3rlpy", 1, 1582, 99_866, 4, 1, 63.126, 1448, "episode_terminals", None),
    "d4rl/maze2d-umaze-v1-sparse.hdf5": ("d4rl", 1, 136, 9841, 4, 2, 5.993, 0, "terminals", "159 trailing"),
    "d4rl/FetchPush-v2.hdf5": ("d4rl", 1, 3, 150, 28, 4, -11.667, 0, "terminals", "time limit"),
    "cs285/expert_data_Hopper-v4.pkl": (
        "pickle",
        1,
        2,
        2000,
        11,
        3,
        3717.513,
        0,
        "list entries",
        "time limit",
    ),
    "di-engine/expert_demos.hdf5": (
        "di-engine",
        1,
        200,
        40_000,
        3,
        1,
        -227.469,
        0,
        "following next_obs",
        "interl",
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_public_file_gives_its_known_values(name, real_data, cli):
    facts = json.loads(cli("data", "info", real_data / name, "--json").stdout)
    *counts, observation, action, mean, terminated, rule, warning = FILES[name]
    assert [facts[key] for key in ("format", "tasks", "episodes", "steps")] == counts
    assert (facts["obs_shape"], facts["action_shape"]) == ([observation], [action])
    assert facts["mean_return"] == pytest.approx(mean, abs=5e-4)
    assert (facts["terminated"], facts["split_by"]) == (terminated, rule)
    assert facts["discrete_actions"] == ("cartpole" in name)
    assert warning in " ".join(facts["warnings"]) if warning else facts["warnings"] == []


@pytest.mark.parametrize(
    ("name", "count", "steps", "mean", "terminated"),
    [
        ("hopper-medium-v2-ratio-100", 21, 9013, 1327.382, 21),
        ("hopper-medium-replay-v2-ratio-40", 50, 8491, 444.896, 42),
        ("halfcheetah-medium-v2-ratio-100", 18, 8991, 2432.881, 0),
        ("antmaze-umaze-v0-ratio-100", 105, 5383, 94 / 105, 94),
    ],
)
def test_samples_of_d4rl_that_numpy_saved(name, count, steps, mean, terminated, real_data):
    store = dingen.load_dataset(real_data / "d4rl-samples" / f"{name}.npy")
    assert (len(store), len(store.rewards), store.terminated.sum()) == (count, steps, terminated)
    assert store.returns.mean() == pytest.approx(mean, abs=5e-4)


def test_the_empty_file_is_refused(real_data):
    with pytest.raises(dingen.UserError, match=r"scoring\.hdf5 holds no steps"):
        dingen.load_dataset(real_data / "d4rl" / "scoring.hdf5")


def test_interleaved_episodes_obey_the_pendulums_physics(real_data):
    store = dingen.load_dataset(real_data / "di-engine" / "expert_demos.hdf5")
    assert set(store.lengths) == {200}
    assert (store.returns.min(), store.returns.max()) == pytest.approx((-1507.92, -1.07), abs=0.01)
    _, sine, speed = store.observations.reshape(200, 200, 3).T
    torque = 2 * store.actions.reshape(200, 200).T
    expected = np.clip(speed + 0.05 * (15 * sine + 3 * torque), -8, 8)
    np.testing.assert_allclose(speed[1:], expected[:-1], atol=1e-3)


def test_minari_by_id(real_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real_data / "minari"))
    store = dingen.load_dataset("D4RL/door/human-v2")
    assert (len(store), store.provenance.env_id) == (25, "AdroitHandDoor-v1")
    assert store.provenance.reference_scores == pytest.approx((-45.807, 2940.578), abs=1e-3)
    with pytest.raises(dingen.UserError, match="minari download D4RL/door/expert-v2"):
        dingen.load_dataset("D4RL/door/expert-v2")
