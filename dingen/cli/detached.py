"""Keeping a run apart from the fate of whoever reads its output, and tied to the grid that started it."""

import errno
import io
import os
import signal
import sys
import threading
from typing import Any

from dingen.cluster.workers import ENDS_WITH_STDIN

# A pipe whose reader has left, and a terminal that has closed.
_NO_READER = errno.EPIPE, errno.EIO


class _Unread(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _NO_READER:
                raise
            return len(data)


def outlive_readers() -> None:
    """Drop output that nobody reads any more, as after `| head`, where Python would raise an error."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and os.name == "posix":
            stream.flush()
            file = io.BufferedWriter(_Unread(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True))


def end_with_grid() -> None:
    """In a grid's cell, save and stop when the grid dies. It holds the other end of stdin until then."""

    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(ENDS_WITH_STDIN, None):
        threading.Thread(target=watch, args=[os.dup(0)], daemon=True).start()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
