"""Images stay uint8 in a store, and read as the float32 rows that they stand for."""

import json
import pickle
import tracemalloc
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import dingen
from dingen.data.cameras.fitting import seen_as
from dingen.data.training import digest_of_store
from dingen.envs.cameras import resized, shrunk_shape

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 16, 20, 3), np.uint8)
ARMS = np.arange(24.0).reshape(12, 2)
# Two episodes of 4 and 6 steps, each followed by its final observation.
STEPS = np.r_[0:4, 5:11]
CPU = torch.device("cpu")


def write(layout, images=IMAGES):
    def seen(rows):
        return images[rows] if layout == "plain" else {"zoom": ARMS[rows], "eye": images[rows]}

    if layout == "episodes":
        entries = [
            {"observations": seen(slice(a, b + 1)), "actions": ARMS[a:b], "rewards": np.ones(b - a)}
            for a, b in ((0, 4), (5, 11))
        ]
        Path("logs.pkl").write_bytes(pickle.dumps(entries))
        return "logs.pkl"
    with h5py.File("logs.hdf5", "w") as file:
        file["actions"], file["rewards"], file["timeouts"] = ARMS[STEPS], np.ones(10), np.isin(STEPS, (3, 10))
        for name, value in (("observations", seen(STEPS)), ("next_observations", seen(STEPS + 1))):
            for key, array in value.items() if layout == "flat" else [("", value)]:
                file[f"{name}/{key}".strip("/")] = array
    return "logs.hdf5"


def expected(layout, rows):
    return IMAGES[rows] if layout == "plain" else np.hstack([IMAGES[rows].reshape(len(rows), -1), ARMS[rows]])


@pytest.mark.parametrize("layout", ["plain", "flat", "episodes"])
def test_every_layout_gives_the_same_numbers_with_images_kept_as_bytes_or_not(layout):
    plain, kept = dingen.load_dataset(path := write(layout)), dingen.load_dataset(path, image_size=20)
    assert type(plain.observations) is np.ndarray
    dingen.save_dataset(kept, "saved")
    dingen.save_dataset(kept, "saved.hdf5", "d4rl")
    dingen.save_dataset(kept, "minari", "minari")
    for store in (plain, kept, *map(dingen.load_dataset, ("saved", "saved.hdf5", "minari"))):
        np.testing.assert_array_equal(store.observations, expected(layout, STEPS))
        np.testing.assert_array_equal(store.final_observations, expected(layout, [4, 11]))
    assert [frames.dtype for frames in kept.observations.frames.values()] == [np.uint8]
    assert digest_of_store(dingen.load_dataset("saved", image_size=20)) == digest_of_store(kept)


@pytest.mark.parametrize("layout", ["plain", "episodes"])
def test_samplers_draw_the_same_batches(layout):
    batches = []
    for size in (None, 20):
        store = dingen.load_dataset(write(layout), image_size=size).select(np.array([False, True]))
        torch.manual_seed(0)
        windows = dingen.Windows(store, 3, CPU, lookahead=2, history=2)
        batches.append([windows.draw(windows.even_tasks(9)), dingen.Transitions(store, CPU)(30)])
    torch.testing.assert_close(*batches, rtol=0, atol=0)


@pytest.mark.parametrize(
    "index",
    [
        3,
        -1,
        slice(2, 9, 3),
        [4, 0],
        STEPS % 2 == 0,
        (2, 5),
        (slice(None), 1),
        (..., 0),
        ([1, 2], [3, 4]),
        None,
    ],
)
def test_it_is_indexed_as_an_array(index):
    rows = dingen.load_dataset(write("plain"), image_size=20).observations
    np.testing.assert_array_equal(rows[index], IMAGES[STEPS][index])


def test_it_computes_as_float32_and_refuses_changes():
    rows = dingen.load_dataset(write("plain"), image_size=20).observations
    assert ((rows - 128).min(), rows.max()) == (-128, 255)
    for change in (
        lambda: rows.fill(0),
        lambda: rows.__isub__(1),
        lambda: rows.reshape(-1).__setitem__(0, 1),
    ):
        with pytest.raises((ValueError, TypeError)):
            change()


def test_selecting_and_joining_episodes_copies_no_image():
    store = dingen.load_dataset(write("flat"), image_size=20)
    for other in (
        store.select(np.array([False, True])),
        dingen.EpisodeStore.from_episodes([store[1], store[0]]),
    ):
        assert other.observations.frames is store.observations.frames
        np.testing.assert_array_equal(other[0].observations, expected("flat", STEPS[4:]))


def test_one_changed_pixel_changes_the_checksum():
    before, images = digest_of_store(dingen.load_dataset(write("flat"), image_size=20)), IMAGES.copy()
    images[7, 3, 3, 1] ^= 1
    assert digest_of_store(dingen.load_dataset(write("flat", images), image_size=20)) != before


def test_many_frames_are_mapped_and_never_held_as_floats():
    with h5py.File("many.hdf5", "w") as file:
        file["observations"] = images = np.tile(np.arange(96, dtype=np.uint8)[:, None], (4000, 96, 1, 3))
        file["actions"], file["rewards"] = np.zeros((4000, 1)), np.zeros(4000)
        file["timeouts"] = np.arange(4000) % 100 == 99
    tracemalloc.start()
    store = dingen.load_dataset("many.hdf5", image_size=96)
    dingen.Transitions(dingen.TrainingData.of(store, (0,)).episodes, CPU)(4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 2


@pytest.mark.parametrize("shape", [(32, 64), (32, 64, 3), (2, 32, 64), (2, 32, 64, 1)])
def test_shrinking_averages_each_block_of_pixels(shape):
    axis = shape.index(32)
    small = 2 * np.random.default_rng(0).integers(1, 100, shrunk_shape(shape, 32), np.uint8)
    large = small.repeat(2, axis).repeat(2, axis + 1)
    ripple = np.resize([0, 2], 64).reshape(-1, *[1] * (len(shape) - axis - 2)).astype(np.uint8)
    np.testing.assert_array_equal(resized(large + ripple, small.shape), small + 1)


def test_only_data_with_cameras_takes_the_second_format_version():
    for name, size, version in (("plain", None, 1), ("kept", 16, 2)):
        dingen.save_dataset(dingen.load_dataset(write("flat"), image_size=size), name)
        assert json.loads(Path(name, "dataset.json").read_text())["format_version"] == version
    Path("kept/observations.camera0.npy").write_bytes(b"")
    with pytest.raises(dingen.UserError, match=r"damaged: observations\.camera0\.npy is missing, cut off"):
        dingen.load_dataset("kept")


def spec_of(cameras, **parts):
    width = sum(int(np.prod(shape)) for shape in parts.values())
    return dingen.Spec((width,), (0, 0), (9, 9), 6, observation_parts=tuple(parts.items()), cameras=cameras)


@pytest.mark.parametrize("images", [IMAGES, IMAGES.astype(np.float32)])
def test_a_lone_camera_and_a_lone_vector_take_the_envs_names_and_order(images):
    store = dingen.load_dataset(write("flat", images), image_size=20)
    fitted = seen_as(store, spec_of(("pixels",), agent=(2,), pixels=(16, 20, 3)), "the env")
    np.testing.assert_array_equal(
        fitted.observations, np.hstack([ARMS[STEPS], IMAGES[STEPS].reshape(10, -1)])
    )


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (
            replace(spec_of((), zoom=(2,)), observation_parts=()),
            "camera eye, which the env lacks. Add it to the env",
        ),
        (
            spec_of(("a", "eye"), a=(16, 16), eye=(16, 20, 3), zoom=(2,)),
            "lacks the camera a, which the env has",
        ),
        (spec_of(("eye",), eye=(16, 16, 1), zoom=(2,)), "same proportions and channels"),
        (spec_of(("eye",), eye=(32, 40, 3), zoom=(2,)), "image_size=20"),
        (spec_of(("eye",), eye=(16, 20, 3)), "observations with the parts"),
    ],
)
def test_other_cameras_than_the_envs_are_refused(spec, words):
    with pytest.raises(dingen.UserError, match=words):
        seen_as(dingen.load_dataset(write("flat"), image_size=20), spec, "the env")


def test_pixels_from_zero_to_one_are_refused_where_the_env_has_bytes():
    with pytest.raises(dingen.UserError, match="multiply them by 255"):
        seen_as(
            dingen.load_dataset(write("flat", IMAGES / 255)),
            spec_of(("eye",), eye=(16, 20, 3), zoom=(2,)),
            "",
        )


def write_archive(name, **seen):
    Path(name).parent.mkdir(exist_ok=True)
    np.savez(name, **seen, actions=ARMS, rewards=np.ones(12), timeouts=np.arange(12) % 6 == 5)
    return name


def test_listed_cameras_keep_their_names_and_so_find_the_envs():
    path = write_archive("logs.npz", front=IMAGES, wrist=255 - IMAGES, arm=ARMS)
    store = dingen.load_dataset(path, columns={"observations": "wrist,arm,front"}, image_size=20)
    spec = spec_of(("front", "wrist"), arm=(2,), front=(16, 20, 3), wrist=(16, 20, 3))
    flat = IMAGES.reshape(12, -1)
    np.testing.assert_array_equal(seen_as(store, spec, "").observations, np.hstack([ARMS, flat, 255 - flat]))


def test_a_grid_of_codes_is_never_shrunk_and_the_env_has_the_last_word():
    codes = np.tile(np.array([0, 9], np.uint8), (12, 32, 16))
    store = dingen.load_dataset(write_archive("logs.npz", observations=codes), image_size=16)
    np.testing.assert_array_equal(store.observations, codes)
    path, columns = write_archive("logs.npz", eye=IMAGES, map=IMAGES[..., 0]), {"observations": "eye,map"}
    store = dingen.load_dataset(path, columns=columns, image_size=20)
    fitted = seen_as(store, spec_of(("eye",), eye=(16, 20, 3), map=(16, 20)), "")
    np.testing.assert_array_equal(fitted.observations.vectors, IMAGES[..., 0].reshape(12, -1))


def test_a_folders_images_must_agree_in_shape_and_range():
    def folder(second):
        for task, images in enumerate((IMAGES, second)):
            write_archive(f"logs/task_{task}.npz", eye=images, arm=ARMS)
        return dingen.load_dataset("logs", columns={"observations": "arm,eye"}, image_size=20)

    np.testing.assert_array_equal(folder(IMAGES[::-1]).observations.images("eye"), [*IMAGES, *IMAGES[::-1]])
    for second, words in ((IMAGES.swapaxes(1, 2), "(20, 16, 3)"), (IMAGES / 255, "task_1.npz")):
        with pytest.raises(dingen.UserError) as caught:
            folder(second)
        assert words in str(caught.value)
