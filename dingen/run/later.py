"""eval.jsonl: what `-m eval` has found since a run was trained."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

from dingen.config.overrides import flatten
from dingen.config.stored import migrated
from dingen.run.clips import ClipFolder
from dingen.run.evaluation import Evaluation
from dingen.run.folder import RunFolder
from dingen.run.result import Result
from dingen.utils.files import to_json

_SHOWN = "charts", "examples", "pictures"


@dataclass(frozen=True)
class LaterEvaluation:
    """One line of the file."""

    number: int
    """Its line, counted from 1."""
    result: Result
    config: Mapping[str, Any]
    given_keys: list[str]
    """The dotted keys that its command set."""
    shown: Mapping[str, Any]
    """Its `charts`, `examples` and `pictures`, as in evaluation.json. Release 1 kept none."""
    clips: ClipFolder | None


def add_later(
    folder: RunFolder,
    result: Result,
    evaluation: Evaluation,
    config: Mapping[str, Any],
    overrides: Mapping[str, Any],
    clips: ClipFolder | None,
) -> None:
    """Append a line in one write, so that evaluations side by side do not mix theirs."""
    line = result.to_dict() | {"config": config, "given_keys": list(flatten(overrides))}
    line |= {key: value for key, value in asdict(evaluation).items() if key in _SHOWN}
    line |= {"video": clips.path.name} if clips else {}
    with folder.later_evaluations.open("a+b", buffering=0) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        # A crash may have cut the line before short.
        start = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(start + to_json(line).encode() + b"\n")


def new_clip_folder(folder: RunFolder) -> ClipFolder:
    """Claim a folder for a later evaluation's clips. If none can be made, writing to it will say so."""
    for number in count(1):
        path = folder.video / f"eval_{number}"
        try:
            path.mkdir(parents=True)
        except OSError:
            if path.exists():
                continue
        break
    return ClipFolder(path)


def read_later(folder: RunFolder) -> list[LaterEvaluation]:
    """Return the evaluations, oldest first, less any line that a crash cut short."""
    path, found = folder.later_evaluations, []
    for number, text in enumerate(path.read_bytes().splitlines() if path.is_file() else (), start=1):
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            line = json.loads(text)
            result, video = Result.of(folder, line), line.get("video", "")
            clips = ClipFolder(folder.video / video) if re.fullmatch(r"eval_\d+", video) else None
            shown = {key: line.get(key, []) for key in _SHOWN}
            if isinstance(result.score, int | float):
                config, given = migrated(line["config"]), line.get("given_keys", [])
                found.append(LaterEvaluation(number, result, config, given, shown, clips))
    return found
