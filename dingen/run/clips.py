"""The clips of one evaluation, as files."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dingen.errors import UserError, cause_of
from dingen.utils.files import new_file, write_text

_log = logging.getLogger(__name__)


class ClipFolder:
    """Holds a GIF for each task, or the reason why it does not."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._problem = path / "problem.txt"

    def clip(self, task: int) -> Path:
        """Return where a task's clip is, if it has one."""
        return self.path / f"task_{task}.gif"

    def problem(self) -> str:
        """Return why clips are missing, or "" if none is."""
        with suppress(OSError):
            return self._problem.read_text("utf-8", "replace").strip()
        return ""

    def clear(self) -> None:
        """Remove the clips of weights that are about to change."""
        for path in (*self.path.glob("task_*.gif"), self._problem):
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()

    def write(self, clips: Iterable[tuple[int, bytes]]) -> None:
        """Write each clip as it is drawn. A failure is only a warning, since the score does not need them."""
        _log.info("Drawing a clip of each task, into %s", self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for task, gif in clips:
                with new_file(self.clip(task)) as partial:
                    partial.write_bytes(gif)
        except (UserError, OSError) as error:
            cause = f"Cannot write {self.path}: {cause_of(error)}." if isinstance(error, OSError) else error
            problem = (
                f"Video is missing. {cause} Then -m eval with -o evaluator.video=true draws the clips, with "
                "no training."
            )
            _log.warning("%s", problem)
            with suppress(OSError):
                write_text(self._problem, problem + "\n")
