"""Where a run keeps its files, and the rule that no run overwrites another."""

import json
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from dingen.config.load import plain
from dingen.config.overrides import flatten
from dingen.config.stored import migrated
from dingen.config.validate import without_imports
from dingen.errors import UserError, cause_of
from dingen.utils.files import PARTIAL_PREFIX, write_json

DEFAULT_ROOT = Path("runs")


class RunFolder:
    """The paths of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.overrides = path / "overrides.json"
        self.metrics = path / "metrics.jsonl"
        self.result = path / "result.json"
        self.evaluation = path / "evaluation.json"
        self.later_evaluations = path / "eval.jsonl"
        self.checkpoints = path / "ckpt"
        self.tensorboard = path / "tb"
        self.video = path / "video"
        self.report = path / "report.html"

    @classmethod
    def new(cls, name: str, seed: int) -> "RunFolder":
        """Create a folder under runs/ that no other run has."""
        stem = f"{name}-seed{seed}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in count(1):
            path = DEFAULT_ROOT / (stem if number == 1 else f"{stem}-{number}")
            with _as_user_error(path):
                DEFAULT_ROOT.mkdir(exist_ok=True)
                try:
                    path.mkdir()
                except FileExistsError:
                    continue
            break
        return cls(path)

    @classmethod
    def newest(cls, name: str, seed: int) -> "RunFolder | None":
        """Return the last folder that `new` made for this name and seed."""
        folders = [cls(path) for path in sorted(DEFAULT_ROOT.glob(f"{name}-seed{seed}-[0-9]*"))]
        return next((folder for folder in reversed(folders) if folder.holds_run()), None)

    def holds_run(self) -> bool:
        """Tell whether any of a run's files is here."""
        records = self.config, self.metrics, self.result, self.evaluation, self.report
        return any(path.exists() for path in (*records, self.checkpoints, self.tensorboard))

    def seed_folders(self) -> dict[int, Path]:
        """Return the runs that several seeds left in this folder."""
        matches = (re.fullmatch(r"seed(\d+)", path.name) for path in self.path.glob("seed*"))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def check_free(self) -> None:
        """Raise UserError if a new run here would overwrite anything."""
        if self.holds_run():
            raise UserError(
                f"{self.path} already holds a run. Add --resume to continue it, or choose another --run-dir."
            )

    def check_no_run(self) -> None:
        """Raise UserError if this is the folder of one run, where a folder of many is wanted."""
        if self.checkpoints.exists() or self.metrics.exists():
            raise UserError(f"{self.path} holds a single run. Choose another --run-dir.")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other processes. The claim ends with this process, however it ends."""
        from filelock import FileLock, Timeout  # It is slow to import, and a mistyped config never gets here.

        with ExitStack() as stack:
            with _as_user_error(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / ".lock", timeout=0))
                except Timeout as error:
                    raise UserError(
                        f"Another process is running in {self.path}. Stop it, or choose another --run-dir."
                    ) from error
            for leftover in self.checkpoints.glob(f"{PARTIAL_PREFIX}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            for leftover in self.path.glob(f"{PARTIAL_PREFIX}*"):
                with suppress(OSError):
                    leftover.unlink()
            yield

    def wait_until_unclaimed(self, seconds: float) -> None:
        """Return once no process holds the folder, or after so many seconds."""
        from filelock import FileLock

        if (lock := self.path / ".lock").exists():
            with suppress(OSError), FileLock(lock, timeout=seconds):
                pass

    def read_config(self) -> dict[str, Any]:
        """Return the stored config."""
        try:
            config = json.loads(self.config.read_bytes())
        except (OSError, ValueError, RecursionError):
            config = None
        if not isinstance(config, dict):
            raise UserError(
                f"{self.path} has no readable config.json. Name a run's folder, or give its config with -c."
            )
        return migrated(config)

    def read_evaluation(self) -> dict[str, Any]:
        """Return what the final evaluation left for the report. Early runs left nothing."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return dict(json.loads(self.evaluation.read_bytes()))
        return {}

    def write_overrides(self, overrides: Mapping[str, Any]) -> None:
        """Keep what the command changed in its config, which the stored config alone does not tell."""
        # A function cannot be stored, so it must be given again.
        kept = {
            key: value
            for key, value in plain(overrides).items()
            if not any(map(callable, flatten({key: value}).values()))
        }
        if kept:
            write_json(self.overrides, kept)

    def read_overrides(self) -> dict[str, Any]:
        """Undo `write_overrides`. No module that they name is imported."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            stored = without_imports(dict(json.loads(self.overrides.read_bytes())))
            return {key: value for key, value in stored.items() if not key.endswith(".import_names")}
        return {}

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the lines of metrics.jsonl, less any that a crash cut short."""
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with suppress(ValueError):
                lines.append(json.loads(text))
        return lines


@contextmanager
def _as_user_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot use {path} as a run folder: {cause_of(error)}. Choose another --run-dir."
        ) from error
