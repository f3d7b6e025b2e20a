"""LeRobot's cameras. Each test frame is one shade, which tells its episode and its step."""

import io
import json
import os
from pathlib import Path

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import dingen
from tests.support.logs import flat, warns
from tests.support.robots import CAMERA, KNOWN, refusal, write_lerobot

SHADES = [[20 + 50 * number + 8 * step for step in range(len(e.rewards))] for number, e in enumerate(KNOWN)]


def write_video(name, shades, width=64):
    Path("set/videos", CAMERA).mkdir(parents=True, exist_ok=True)
    with av.open(str(path := Path("set/videos", CAMERA, f"{name}.mp4")), "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "1"}, width=width, height=32)
        for shade in shades:
            image = np.full((32, width, 3), (shade, 0, 0), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def with_videos(version="v2.1", **changes):
    write_lerobot(version, **changes)
    if version == "v2.1":
        return [write_video(f"episode_00000{number}", shades) for number, shades in enumerate(SHADES)]
    return [
        write_video("file-000", SHADES[1] + SHADES[0]),
        write_video("file-001", [0, 0, *SHADES[2], *SHADES[3]]),
    ]


def reds(store):
    return next(iter(store.observations.frames.values()))[:, 0, 0, 0]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_each_step_gets_its_own_frame(version):
    with_videos(version)
    store = dingen.load_dataset("set", image_size=32)
    assert dict(store.provenance.observation_parts)[CAMERA] == (16, 32, 3)
    # The camera's name sorts between those of the two vectors.
    np.testing.assert_equal(store.observations[:, [0, -2, -1]], flat(KNOWN)["observations"])
    np.testing.assert_allclose(store.observations[:, 1], np.concatenate(SHADES), atol=3)
    assert store.observations[:, 2].max() < 4
    assert dingen.load_dataset("set", columns={"observations": CAMERA}).observations.shape == (18, 32, 64, 3)


def test_video_is_decoded_once_and_again_when_it_changes(monkeypatch):
    file, opened, really_open = with_videos()[0], [], av.open
    monkeypatch.setattr(av, "open", lambda *words, **more: opened.append(1) or really_open(*words, **more))
    dingen.load_dataset("set"), dingen.load_dataset("set")
    assert len(opened) == 4
    write_video(file.stem, [200] * 5)
    os.utime(file, (1, 1))
    assert reds(dingen.load_dataset("set"))[0] == pytest.approx(200, abs=3)


def test_a_partial_download_gives_up_the_camera_or_if_it_is_asked_for_the_episode():
    with_videos()[1].unlink()
    store = dingen.load_dataset("set")
    assert store.observations.shape == (18, 3)
    assert warns(store, "no video of the episodes 1, and so is not read. To read it")
    store = dingen.load_dataset("set", columns={"observations": ["observation.state", CAMERA]})
    assert (store.lengths.tolist(), warns(store, "episodes 1, which are left out")) == ([5, 6, 4], True)
    np.testing.assert_allclose(reds(store), SHADES[0] + SHADES[2] + SHADES[3], atol=3)


def test_a_camera_with_no_video_at_all_cannot_be_asked_for():
    assert "Download videos/" in refusal(write_lerobot("v3.0"), observations=CAMERA)


@pytest.mark.parametrize("count", [2, 4])
def test_another_number_of_frames_than_the_tables_is_refused(count):
    write_video(with_videos()[1].stem, [0] * count)
    assert f"episode_000001.mp4 has {count} frames of episode 1, but its table has 3" in refusal("set")


def test_videos_of_other_proportions_are_refused():
    write_video(with_videos()[1].stem, SHADES[1], width=32)
    assert "differ in their proportions" in refusal("set")


def overwritten(data):
    end = data.index(b"moov") - 4
    return data[: end - 60] + b"\xff" * 60 + data[end:]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[: len(data) // 2], "cut off or damaged"),
        (lambda data: b"", "cut off or damaged"),
        (overwritten, "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: b"ffconcat version 1.0\nfile episode_000001.mp4\n", "cut off or damaged"),
    ],
)
def test_a_damaged_video_is_named(change, words):
    file = with_videos()[2]
    file.write_bytes(change(file.read_bytes()))
    message = refusal("set")
    assert words in message
    assert file.name in message


@pytest.mark.parametrize("template", ["../{video_key}.mp4", "/videos/{episode_index}.mp4"])
def test_a_video_outside_the_folder_is_refused(template):
    assert "video_path gives" in (message := refusal(write_lerobot("v2.1", video_path=template)))
    assert "leaves the dataset's folder" in message


def test_a_cameras_name_cannot_lead_out_of_the_folder():
    file = Path(write_lerobot("v2.1"), "meta/info.json")
    file.write_text(file.read_text().replace(CAMERA, "../../x"))
    assert "leaves the dataset's folder" in refusal("set")


def test_images_may_lie_in_the_tables():
    def png(shade):
        Image.new("RGB", (16, 16), (shade, 0, 0)).save(encoded := io.BytesIO(), "PNG")
        return {"bytes": encoded.getvalue(), "path": None}

    info = json.loads((file := Path(write_lerobot("v2.1"), "meta/info.json")).read_text())
    info["features"][CAMERA]["dtype"] = "image"
    file.write_text(json.dumps(info))
    for table, shades in zip(sorted(Path("set/data").rglob("*.parquet")), SHADES, strict=True):
        column = pyarrow.array([*map(png, shades)], pyarrow.struct({"bytes": "binary", "path": "string"}))
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(table).append_column(CAMERA, column), table)
    np.testing.assert_array_equal(reds(dingen.load_dataset("set")), np.concatenate(SHADES))


def test_the_published_av1_video(real_data):
    store = dingen.load_dataset(
        real_data / "lerobot/g1_v21", columns={"observations": "observation.images.cam_high"}
    )
    assert store.observations.shape == (343, 96, 128, 3)
    assert np.abs(store.observations[0] - store.observations[200]).mean() > 1
