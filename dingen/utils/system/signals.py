"""Holding Ctrl-C, SIGTERM and SIGHUP back until the run can be saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

# As in a shell, a process that a signal stops exits with this plus the signal's number.
SIGNALLED = 128
_ECHO_SECONDS = 1.0


def stop_signals() -> list[signal.Signals]:
    """List the signals that stop a run. Under nohup, a closed terminal does not."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


class StopSignals:
    """While entered, a first signal only sets `received`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._may_raise = False
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # Python delivers signals to the main thread alone.
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """Let a signal end the block early. It is for long work that changes nothing, such as evaluation."""
        try:
            self._may_raise = True
            yield
        except _Abandoned:
            pass
        finally:
            self._may_raise = False

    def _handle(self, number: int, _frame: object) -> None:
        now = time.monotonic()
        if self.received is None:
            self.received, self._received_at = number, now
            if self._may_raise:
                raise _Abandoned
        # Wrappers such as make and timeout pass a signal on, so one keypress can arrive twice.
        elif number == signal.SIGINT and now - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


class _Abandoned(BaseException):
    pass
