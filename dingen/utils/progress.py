"""Progress bars that suit both a terminal and a log file."""

import sys
from typing import Any, TextIO

from tqdm import tqdm

_LOG_FILE_INTERVAL_SECONDS = 15.0
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


class _OneLineEach:
    """Turns a bar's redraws into plain lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if text.strip():
            self._stream.write(text.strip() + "\n")

    def flush(self) -> None:
        self._stream.flush()


def progress_bar(description: str, total: int, initial: int = 0, in_bytes: bool = False) -> "tqdm[Any]":
    """Return a bar on standard error. With no terminal it prints a line now and then."""
    options: dict[str, Any] = {"dynamic_ncols": True}
    if not sys.stderr.isatty():
        options = {
            "file": _OneLineEach(sys.stderr),
            "mininterval": _LOG_FILE_INTERVAL_SECONDS,
            "maxinterval": 4 * _LOG_FILE_INTERVAL_SECONDS,
            "ascii": True,
        }
    return tqdm(
        desc=description, total=total, initial=initial, unit_scale=in_bytes, bar_format=_FORMAT, **options
    )
