"""Decoding a camera's frames once, into a cached array. PyAV is an extra."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dingen.data.formats.base import first_bytes
from dingen.envs.cameras import height_axis, resized, shrunk_shape
from dingen.errors import UserError
from dingen.utils.cache import cached
from dingen.utils.extras import import_extra
from dingen.utils.files import write_rows
from dingen.utils.progress import progress_bar

# FFmpeg also opens playlists, which would make it fetch other files or addresses.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
_AGAIN = "Download it again, or delete it to leave its episodes out."


class Clip(NamedTuple):
    """One episode's frames in a video: those from `start` up to `stop`, in seconds."""

    file: Path
    episode: int
    length: int
    """How many frames the table has."""
    start: float = -math.inf
    stop: float = math.inf


def cached_frames(
    camera: str,
    files: Iterable[Path],
    facts: Any,
    count: int,
    size: int,
    decode: Callable[[], Iterator[np.ndarray]],
) -> np.ndarray:
    """Return the `count` frames that `decode` gives, shrunk to `size` and mapped from the cache.

    They are decoded again only if one of the `files` changes, or the `facts` that choose among their frames.
    """
    stamps = [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in dict.fromkeys(files)
    ]

    def shrunk() -> Iterator[np.ndarray]:
        shape = None
        with progress_bar(f"Decoding {camera}", count) as bar, closing(decode()) as frames:  # type: ignore[type-var]
            for frame in frames:
                shape = shape or shrunk_shape(frame.shape, size)
                if shrunk_shape(frame.shape, size) != shape or height_axis(shape) is None:
                    raise UserError(
                        f"The frames of {camera} differ in their proportions, or are under 16 pixels wide: "
                        f"one is {frame.shape}. Encode them all in one size."
                    )
                yield resized(frame, shape)[None]
                bar.update()

    return cached(
        "frames",
        [camera, stamps, facts, size],
        lambda path: write_rows(path, count, shrunk()),
        lambda path: np.asarray(np.load(path, mmap_mode="r")),
    )


def video_frames(camera: str, clips: Sequence[Clip], size: int) -> np.ndarray:
    """Return the frames of these clips end to end, as uint8 [N, H, W, 3]."""
    files, facts = [clip.file for clip in clips], [repr(clip[1:]) for clip in clips]
    count = sum(clip.length for clip in clips)
    return cached_frames(camera, files, facts, count, size, lambda: _decoded(clips))


def _decoded(clips: Sequence[Clip]) -> Iterator[np.ndarray]:
    for file, in_file in groupby(clips, lambda clip: clip.file):
        frames, reached, waiting = _timed_frames(file), -math.inf, None
        for clip in in_file:
            if clip.start < reached:
                frames, waiting = _timed_frames(file), None
            count, reached = 0, clip.stop
            while (waiting := waiting or next(frames, None)) and waiting[0] < clip.stop:
                if waiting[0] >= clip.start and (count := count + 1) <= clip.length:
                    yield waiting[1].to_ndarray(format="rgb24")
                waiting = None
            if count != clip.length:
                raise UserError(
                    f"{file} has {count:,} frames of episode {clip.episode}, but its table has "
                    f"{clip.length:,}. {_AGAIN}"
                )


def _timed_frames(file: Path) -> Iterator[tuple[float, Any]]:
    """Yield each frame with its seconds since the first."""
    av = import_extra("av", "lerobot", f"Reading {file}")
    if first_bytes(file, 11) == b"version htt":
        raise UserError(f"{file} is a Git LFS pointer, not the video. Run `git lfs pull` in its repository.")
    try:
        with file.open("rb") as opened, av.open(opened, container_options=_CONTAINERS) as container:
            if not container.streams.video:
                raise UserError(f"{file} holds no video. {_AGAIN}")
            stream, first = container.streams.video[0], None
            # Left alone, a decoder paints over what it cannot read.
            stream.codec_context.options = {"err_detect": "crccheck+bitstream+explode"}
            for number, frame in enumerate(container.decode(stream)):
                if frame.is_corrupt:
                    raise UserError(f"The video {file} is damaged at frame {number:,}. {_AGAIN}")
                first = frame.time if first is None else first
                yield frame.time - first, frame
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"The video {file} is cut off or damaged ({error.strerror}). {_AGAIN}") from error
