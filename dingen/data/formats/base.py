"""The base class of file formats."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from dingen.data.flat.roles import ColumnMap
from dingen.data.store import EpisodeStore
from dingen.errors import UserError


@dataclass(frozen=True)
class ReadOptions:
    """What the user has said about a file."""

    horizon: int | None = None
    """The time limit of an episode."""
    columns: ColumnMap = field(default_factory=dict)
    """The names of the columns or keys that hold each part of a step, where they are not the usual ones."""
    image_size: int | None = None
    """The longest side that images will keep. A reader need not shrink them, but one of video should."""


class Format:
    """A way of storing episodes. A subclass writes `recognises` and `read`, and perhaps `write`."""

    kind = "format"
    rank: ClassVar[int] = 0
    """Formats are asked in rising rank. The built-in ones are above 0, so a plugin's is asked first."""

    def recognises(self, path: Path) -> bool:
        """Tell, by a quick look at its content, whether this file or folder is in the format."""
        raise UserError(f"The format {type(self).__name__} has no `recognises` method. Write one.")

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Return its episodes, for instance through `EpisodeStore.from_episodes`."""
        raise UserError(f"The format {type(self).__name__} has no `read` method. Write one.")

    def read_parts(self, paths: Sequence[Path], options: ReadOptions) -> EpisodeStore | None:
        """Read files that are consecutive pieces of one log, if an episode can span them in this format."""
        return None

    def write(self, store: EpisodeStore, path: Path) -> None:
        """Write the store to `path`, which does not exist yet."""
        raise NotImplementedError

    def environment(self, path: Path) -> dict[str, Any]:
        """Return what it records of `env.id`, `options`, `episode_length` and `reference_scores`, quickly."""
        return {}


def unpacked(path: Path) -> Path:
    """Return the path that a compressed file would have once unpacked."""
    return path.with_suffix("") if path.suffix.lower() in (".gz", ".bz2", ".xz") else path


def first_bytes(path: Path, count: int = 8) -> bytes:
    """Return how a file begins. A folder gives nothing."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(count)


def name_of_parts(paths: Sequence[Path]) -> str:
    """Name the log that these files make together."""
    return f"{paths[0]} to {paths[-1].name}" if len(paths) > 1 else str(paths[0])
