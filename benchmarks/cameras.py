"""Memory and time for a dataset of images, from its files to a batch of 64.

Each measure runs in a fresh process, and counts from after its imports. It needs Linux, and the lerobot
extra for the video.
"""

import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import h5py
import numpy as np
from loading import in_fresh_process, measured, timed
from planned import planned_config
from tabulate import tabulate

import dingen
from dingen.modes.assembly import assemble

_SIDE, _EPISODE, _BATCH, _FPS = 96, 1000, 64, 30


def _episodes(frames: int) -> Iterator[np.ndarray]:
    """Yield a pattern that scrolls."""
    pattern = np.random.default_rng(0).integers(256, size=(_SIDE // 8, _SIDE // 8, 3), dtype=np.uint8)
    pattern = pattern.repeat(8, 0).repeat(8, 1)
    for number in range(frames // _EPISODE):
        yield np.stack([np.roll(pattern, (number, step), (0, 1)) for step in range(_EPISODE)])


def write_hdf5(path: Path, frames: int) -> None:
    """Write flat arrays, as D4RL does."""
    with h5py.File(path, "w") as file:
        images = file.create_dataset("observations", (frames, _SIDE, _SIDE, 3), np.uint8)
        for number, episode in enumerate(_episodes(frames)):
            images[number * _EPISODE : (number + 1) * _EPISODE] = episode
        file["actions"] = np.random.default_rng(0).random((frames, 2))
        file["timeouts"] = np.arange(frames) % _EPISODE == _EPISODE - 1


def write_lerobot(path: Path, frames: int) -> None:
    """Write a table and a video for each episode."""
    import av
    import pyarrow.parquet

    (path / "meta").mkdir(parents=True)
    steps, numbers = np.arange(_EPISODE), range(frames // _EPISODE)
    for number, episode in enumerate(_episodes(frames)):
        table = {"action": np.sin(steps), "frame_index": steps}
        table |= {"episode_index": 0 * steps + number, "task_index": 0 * steps}
        pyarrow.parquet.write_table(pyarrow.table(table), path / f"{number}.parquet")
        with av.open(str(path / f"{number}.mp4"), "w") as video:
            stream: Any = video.add_stream(
                "libx264", _FPS, {"preset": "ultrafast"}, width=_SIDE, height=_SIDE
            )
            for frame in (*(av.VideoFrame.from_ndarray(image, "rgb24") for image in episode), None):
                video.mux(stream.encode(frame))
    info = {"codebase_version": "v2.1", "chunks_size": 1000}
    info |= {"data_path": "{episode_index}.parquet", "video_path": "{episode_index}.mp4"}
    info["features"] = {"action": {"dtype": "float64"}, "observation.image": {"dtype": "video"}}
    (path / "meta/info.json").write_text(json.dumps(info))
    (path / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "scroll"}))
    lines = (json.dumps({"episode_index": number, "length": _EPISODE}) for number in numbers)
    (path / "meta/episodes.jsonl").write_text("\n".join(lines))


def to_batches(path: Path) -> tuple[float, float, float]:
    """Return the seconds to the first batch, the peak megabytes by the 5,000th, and milliseconds a batch."""
    policy = {"type": "bc", "learn": {"batch_size": _BATCH}}
    settings = {"env": {"type": "logs"}, "dataset": {"path": str(path)}, "policy": policy}
    config = planned_config(settings, {"pipeline": {"device": "cpu", "threads": 1}})

    def draw() -> list[float]:
        source = assemble(config, to_train=True).feed(fit_statistics=True).source
        return [timed(lambda: source.next_batch(0)) for _ in range(5000)]

    seconds, megabytes, batches = measured(draw)
    return seconds - sum(batches), megabytes, 1000 * statistics.median(batches)


@click.command(help=__doc__)
@click.option("--frames", default=100_000, type=click.IntRange(10 * _EPISODE))
def main(frames: int) -> None:
    """Measure each format."""
    frames -= frames % _EPISODE
    size, rows = frames * _SIDE**2 * 3 / 1e6, []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DINGEN_CACHE"] = folder
        file, converted, videos = (Path(folder, name) for name in ("data.hdf5", "data", "videos"))
        write_hdf5(file, frames)
        write_lerobot(videos, frames)
        dingen.save_dataset(dingen.load_dataset(file, image_size=_SIDE), converted)
        for name, path in (("HDF5", file), ("dingen", converted), ("video", videos), ("video again", videos)):
            seconds, megabytes, milliseconds = in_fresh_process(to_batches, path)
            rows.append((name, seconds, megabytes / size, milliseconds))
    header = "format", "ready, s", f"memory over the frames' {size:,.0f} MB", "batch, ms"
    click.echo(tabulate(rows, header, floatfmt=".2f"))


if __name__ == "__main__":
    main()
