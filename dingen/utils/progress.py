"""Progress bars that suit both a terminal and a log file."""

import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"
_LINE = "{desc}: {percentage:.0f}% ({n_fmt}/{total_fmt}), {elapsed} gone, {remaining} left{postfix}"
_SHORTEST_GAP_SECONDS = 15.0
_LONGEST_GAP_SECONDS = 1800.0


class _FewLines:
    """Turns a bar's redraws into plain lines that come ever more seldom, and keeps the last."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._held = stream, ""
        self._started = self._written = time.monotonic()

    def write(self, text: str) -> None:
        now, self._held = time.monotonic(), text.strip() or self._held
        gap = min(max((self._written - self._started) / 2, _SHORTEST_GAP_SECONDS), _LONGEST_GAP_SECONDS)
        # tqdm ends a bar with a line break alone.
        if self._held and (text == "\n" or now - self._written >= gap):
            self._stream.write(self._held + "\n")
            self._written, self._held = now, ""

    def flush(self) -> None:
        self._stream.flush()


def progress_bar(description: str, total: int, initial: int = 0, in_bytes: bool = False) -> "tqdm[Any]":
    """Return a bar on standard error. With no terminal it prints a plain line now and then."""
    options: dict[str, Any] = {"dynamic_ncols": True, "bar_format": _BAR}
    if not sys.stderr.isatty():
        options = {"file": _FewLines(sys.stderr), "mininterval": 1.0, "bar_format": _LINE, "position": 0}
    return tqdm(desc=description, total=total, initial=initial, unit_scale=in_bytes, **options)
