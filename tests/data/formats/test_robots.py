"""LeRobot, robomimic, Diffusion Policy's zarr and DPPO's archives, laid out as their own programs do."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import dingen
from tests.support.logs import as_dict, assert_holds, flat, truncated, warns, without_finals, write
from tests.support.robots import KNOWN, SENTENCES, refusal, write_lerobot


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_gives_each_episode_its_frames_and_its_sentence(version):
    store = dingen.load_dataset(write_lerobot(version))
    known = [replace(episode, task=number % 2) for number, episode in enumerate(KNOWN)]
    assert_holds(store, truncated(without_finals(known)))
    assert store.provenance.task_names == tuple(SENTENCES)
    assert dict(store.provenance.observation_parts) == {
        "observation.environment_state": (),
        "observation.state": (2,),
    }
    assert warns(store, "no pictures, and are not read: observation.depth")
    assert warns(store, "observation.images.top has no video of the episodes 0, 1, 2, 3, and so is not read")


def test_tasks_can_be_pooled():
    assert dingen.load_dataset(write_lerobot("v2.1"), columns={"task": None}).tasks == [0]


def test_listed_keys_are_joined_in_their_order():
    columns = {"observations": "observation.state,observation.environment_state"}
    store = dingen.load_dataset(write_lerobot("v2.1"), columns=columns)
    np.testing.assert_equal(store.observations, flat(KNOWN)["observations"][:, [1, 2, 0]])
    assert not store.provenance.observation_parts
    assert "no vector and no picture" in refusal("set", observations="observation.depth")
    assert "observation.state" in refusal("set", observations="observation.stat")


@pytest.mark.parametrize(
    ("version", "lost", "lengths", "words"),
    [
        (
            "v2.1",
            "episode_000001",
            [5, 6, 4],
            "Only 3 of its 4 episodes are here. The tables of these are missing: 1.",
        ),
        ("v3.0", "file-000", [6, 4], "missing: 0, 1."),
    ],
)
def test_a_partial_download_says_what_is_missing(version, lost, lengths, words):
    Path(write_lerobot(version), f"data/chunk-000/{lost}.parquet").unlink()
    store = dingen.load_dataset("set")
    assert store.lengths.tolist() == lengths
    assert warns(store, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data_path": "../other/{episode_index}.parquet"}, "leaves the dataset's folder"),
        ({"data_path": "..\\{episode_index}.parquet"}, "leaves the dataset's folder"),
        ({"data_path": "/data/{episode_index}.parquet"}, "leaves the dataset's folder"),
        ({"data_path": "{episode_index.real}.parquet"}, "may hold only the fields"),
        ({"data_path": "{episode_index:99999999d}.parquet"}, "may hold only the fields"),
        ({"data_path": "elsewhere/{episode_index}.parquet"}, "none of its tables"),
        ({"codebase_version": "v1.6"}, "version v1.6"),
    ],
)
def test_an_odd_description_is_refused(changes, words):
    assert words in refusal(write_lerobot("v2.1", **changes))


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("info.json", ', "total_frames"', ',\n\n, "total_frames"', "info.json, line 3: this is not JSON"),
        ("episodes.jsonl", '"length": 3}', '"length": 3,}', "episodes.jsonl, line 2: this is not JSON"),
        ("tasks.jsonl", '"Stack the cups."', "null", "task 0, which meta/ does not list"),
    ],
)
def test_a_slip_in_the_description_is_named(name, old, new, words):
    file = Path(write_lerobot("v2.1"), "meta", name)
    file.write_text(file.read_text().replace(old, new))
    assert words in refusal("set")


def test_a_table_that_disagrees_with_the_description_is_refused():
    listed = Path(write_lerobot("v2.1"), "meta/episodes.jsonl")
    listed.write_text(listed.read_text().replace('"length": 3', '"length": 7'))
    assert "has 3 frames of episode 1, but meta/ gives it 7" in refusal("set")
    Path("set/data/chunk-000/episode_000000.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal("set")


def write_robomimic(has_obs=True, has_camera=False):
    with h5py.File("demo.hdf5", "w") as file:
        # In the order of text, demo_10 would come before demo_2.
        for number, episode in zip((0, 2, 10, 11), KNOWN, strict=True):
            group, rows, steps = (
                file.create_group(f"data/demo_{number}"),
                as_dict(episode),
                len(episode.rewards),
            )
            group["actions"], group["rewards"], group["states"] = (
                rows["actions"],
                rows["rewards"],
                np.ones((steps, 7)),
            )
            group["dones"] = (np.arange(steps) >= steps - 3) * int(episode.terminated)
            for name, key in (("obs", "observations"), ("next_obs", "next_observations"))[: 2 * has_obs]:
                group[f"{name}/object"], group[f"{name}/robot0_eef_pos"] = rows[key][:, :1], rows[key][:, 1:]
                group[f"{name}/depth"] = np.zeros((steps, 16, 16, 1))
                if has_camera:
                    shades = np.arange(steps, dtype=np.uint8) + 20 + 10 * number + (name == "next_obs")
                    group[f"{name}/agentview_image"] = np.tile(shades[:, None, None, None], (1, 32, 32, 3))
        file["mask/valid"] = [b"demo_2"]
    return "demo.hdf5"


def test_robomimic_observes_its_keys_and_not_the_simulators_state():
    store = dingen.load_dataset(write_robomimic())
    assert_holds(store, KNOWN)
    assert store.provenance.warnings == ("These are no vectors and no pictures, and are not read: depth.",)
    chosen = dingen.load_dataset("demo.hdf5", columns={"observations": ["robot0_eef_pos", "object"]})
    np.testing.assert_equal(chosen.observations, store.observations[:, [1, 2, 0]])
    np.testing.assert_equal(chosen.final_observations, store.final_observations[:, [1, 2, 0]])


def test_robomimic_keeps_its_cameras_and_their_final_frames():
    store = dingen.load_dataset(write_robomimic(has_camera=True), image_size=16)
    assert dict(store.provenance.observation_parts)["agentview_image"] == (16, 16, 3)
    assert store[1].observations[:, 0].tolist() == [40, 41, 42]
    assert store.final_observations[:, 0].tolist() == [25, 43, 126, 134]
    np.testing.assert_equal(store.observations[:, -3:], flat(KNOWN)["observations"])


def test_a_camera_that_the_env_lacks_is_named_with_the_keys_to_keep():
    config = {"env": {"type": "gym", "id": "Pendulum-v1"}, "policy": {"type": "bc"}}
    config["dataset"] = {"path": write_robomimic(has_camera=True)}
    with pytest.raises(
        dingen.UserError, match=r"agentview_image, which the env 'gym' lacks.*=object,robot0_eef_pos "
    ):
        dingen.serial_pipeline(config)


def test_a_raw_recording_gives_its_states_only_when_asked():
    assert "has no 'observations'. Choose among its other arrays (states)" in refusal(write_robomimic(False))
    assert dingen.load_dataset("demo.hdf5", columns={"observations": "states"}).observations.shape == (18, 7)


def write_zarr(zarr_format=2, ends=(5, 8, 14, 18), **cameras):
    root, rows = zarr.open_group("buffer.zarr", mode="w", zarr_format=zarr_format), flat(KNOWN)
    arrays = {"state": rows["observations"], "action": rows["actions"], "reward": rows["rewards"]}
    arrays |= {"keypoint": np.arange(72.0).reshape(18, 2, 2)} | cameras
    for key, values in arrays.items():
        root.create_array(f"data/{key}", data=values, chunks=(4, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return "buffer.zarr"


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("zipped", [None, {"root_dir": "buffer.zarr"}, {"base_dir": "buffer.zarr"}])
def test_a_replay_buffer_opens_as_a_folder_or_zipped(zarr_format, zipped):
    path = write_zarr(zarr_format)
    store = dingen.load_dataset(shutil.make_archive("packed", "zip", **zipped) if zipped else path)
    assert_holds(store, truncated(without_finals(KNOWN)))
    assert warns(store, "not used: keypoint")
    assert not warns(store, "chunks")


def test_a_replay_buffers_keys_can_be_chosen():
    store = dingen.load_dataset(write_zarr(), columns={"observations": "keypoint,state"})
    np.testing.assert_equal(store.observations[1], [4, 5, 6, 7, *KNOWN[0].observations[1]])


@pytest.mark.parametrize(("zarr_format", "dtype"), [(2, np.float32), (2, np.uint8), (3, np.uint8)])
def test_a_replay_buffers_images_become_bytes(zarr_format, dtype):
    images = np.random.default_rng(0).integers(256, size=(18, 16, 16, 3)).astype(dtype)
    store = dingen.load_dataset(write_zarr(zarr_format, img=images))
    assert store.observations.frames["img"].dtype == np.uint8
    np.testing.assert_array_equal(
        store.observations, np.hstack([images.reshape(18, -1), flat(KNOWN)["observations"]])
    )
    np.testing.assert_array_equal(
        dingen.load_dataset("buffer.zarr", columns={"observations": "img"}).observations, images
    )
    assert "multiply them by 255" in refusal(write_zarr(img=images / 255))


def test_a_lost_chunk_and_wrong_ends_are_named():
    Path(write_zarr(), "data/action/1.0").unlink()
    assert warns(dingen.load_dataset("buffer.zarr"), "1 of the 5 chunks of data/action are not there")
    for ends in ((5, 8, 14, 17), (8, 5, 14, 18)):
        assert "does not rise to the number of steps, 18" in refusal(write_zarr(ends=ends))


class LeavesAMark:
    def __reduce__(self):
        return open, ("mark", "w")


@pytest.mark.parametrize("codecs", [{"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}])
def test_a_pickle_codec_never_runs(codecs):
    file = Path(write_zarr(), "data/state/.zarray")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"compressor": None} | codecs))
    file.with_name("0.0").write_bytes(pickle.dumps(LeavesAMark()))
    assert "data/state is encoded with pickle" in refusal("buffer.zarr")
    assert not Path("mark").exists()
    assert len(dingen.load_dataset("buffer.zarr", columns={"observations": "keypoint"})) == 4


def write_dppo(states, prefix="", **ranges):
    arrays = {"states": states, "actions": [[-1.0], [0.0], [0.5]], "traj_lengths": [1, 2]}
    ranges = {"obs_min": [0, -4], "obs_max": [10, 4], "action_min": [2], "action_max": [6]} | ranges
    write(f"set/{prefix}normalization.npz", ranges)
    return write(f"set/{prefix}train.npz", arrays)


@pytest.mark.parametrize("prefix", ["", "can_"])
def test_dppos_scaling_is_undone(prefix):
    for path in (write_dppo([[-1, 0], [0, 1], [1, -0.5]], prefix), "set"):
        store = dingen.load_dataset(path)
        np.testing.assert_allclose(store.observations, [[0, 0], [5, 4], [10, -2]], atol=1e-5)
        np.testing.assert_allclose(store.actions, [[2], [4], [5]], atol=1e-5)
        assert store.lengths.tolist() == [1, 2]


def test_next_states_are_scaled_back_too_and_lost_ranges_are_missed():
    path = write_dppo([[-1, 0], [0, 1], [1, -0.5]])
    write(path, dict(np.load(path)) | {"next_states": [[0.2, 0], [1, -0.5], [0, 0]]})
    np.testing.assert_allclose(dingen.load_dataset(path).final_observations, [[6, 0], [5, 0]], atol=1e-5)
    Path("set/normalization.npz").unlink()
    assert warns(dingen.load_dataset(path), "If DPPO scaled them")


def test_raw_values_and_another_sets_ranges_are_not_scaled():
    store = dingen.load_dataset(write_dppo([[0, 0], [5, 4], [10, -2]]))
    assert store.observations.tolist() == [[0, 0], [5, 4], [10, -2]]
    assert warns(store, "normalization.npz is not used")
    assert "no obs_min and obs_max of the shape" in refusal(write_dppo(np.zeros((3, 2)), obs_min=[0]))


@pytest.mark.parametrize(
    ("path", "episode_count", "shape", "mean_action"),
    [("lerobot/g1_v21", 10, (4236, 26), 0.32015), ("lerobot/apple_storage_v30", 3, (899, 19), 0.12270)],
)
def test_published_lerobot_sets(real_data, path, episode_count, shape, mean_action):
    store = dingen.load_dataset(real_data / path)
    assert (len(store), store.observations.shape, store.actions.shape) == (episode_count, shape, shape)
    assert store.actions.mean(dtype=np.float64) == pytest.approx(mean_action, abs=1e-5)
    assert not store.has_rewards


def test_the_published_push_t_store(real_data):
    columns = {"observations": "state,keypoint,n_contacts"}
    store = dingen.load_dataset(real_data / "pusht/pusht_cchi_v7_replay.zarr", columns=columns)
    assert (len(store), store.lengths.min(), store.lengths.max()) == (206, 49, 246)
    assert (store.observations.shape, store.actions.shape) == ((25_650, 24), (25_650, 2))
    assert not store.has_rewards
