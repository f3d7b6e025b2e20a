"""Noticing a rank that has died, frozen or failed, and ending this one with a message that names it.

A collective whose peer is gone may block for good, and cannot say which peer that is. So each rank
also sends a heartbeat through the job's store, from a thread of its own.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, NoReturn

_TICK = 0.25
# After a broken connection, a rank that is silent for this long is the one that died.
_SURE_AFTER = 2.0
_FAILED = 1


class Watchdog:
    """Watches the other ranks until `stop`."""

    def __init__(self, store: Any, rank: int, size: int, host: str, limits: tuple[float, float]) -> None:
        """`host` names who keeps the store. `limits` are the seconds that a rank may be silent, and stuck."""
        self.on_loss: Callable[[str], object] = lambda reason: None
        """Called with the reason, from another thread, before the process ends."""
        self._store, self._rank, self._host = store, rank, host
        self._silence_limit, self._stall_limit = limits
        self._status: dict[str, Any] = {
            "name": f"process {os.getpid()} on {socket.gethostname()}",
            "calls": 0,
        }
        self._heartbeats: list[dict[str, Any]] = [{}] * size
        # Counted in ticks and not by the clock, so that a job which is suspended as a whole lives on.
        self._silence = [0.0] * size
        self._waited: float | None = None
        self._store_is_lost = False
        self._stopped, self._ending = threading.Event(), threading.Lock()
        self._store.set(str(rank), json.dumps(self._status))
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._send_heartbeats, self._judge)
        ]

    def start(self) -> None:
        """Begin. Every rank must have made its watchdog by now."""
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """End the watch."""
        self._stopped.set()
        for thread in self._threads:
            thread.join(_SURE_AFTER)

    def enter(self) -> None:
        """Note that this rank begins to wait for the others."""
        self._status["calls"] += 1
        self._waited = 0.0

    def leave(self) -> None:
        """Note that the wait is over."""
        self._waited = None

    def announce(self, failure: str) -> bool:
        """Tell the others that this rank has failed, and return whether rank 0 reports that for it."""
        self._ending.acquire()
        self._status["failure"] = failure
        time.sleep(4 * _TICK)
        self.stop()
        first = next((heartbeat["failure"] for heartbeat in self._heartbeats if "failure" in heartbeat), None)
        leader_speaks = "failure" in self._heartbeats[0] or self._silence[0] < 3 * _TICK
        return self._rank > 0 and first == failure and leader_speaks

    def abort(self, cause: str) -> NoReturn:
        """End the process after a collective has broken, once it is clear whose fault that is."""
        self._silence_limit = min(self._silence_limit, _SURE_AFTER)
        time.sleep(2 * _SURE_AFTER)
        self._end(None, f"Rank {self._rank} lost its connection to the others ({cause}).")

    def _send_heartbeats(self) -> None:
        keys = [str(rank) for rank in range(len(self._heartbeats))]
        for number in count():
            try:
                self._store.set(str(self._rank), json.dumps(self._status | {"heartbeat": number}))
                heartbeats = [json.loads(text) for text in self._store.multi_get(keys)]
            except RuntimeError:
                self._store_is_lost = True
                return
            for rank, heartbeat in enumerate(heartbeats):
                if heartbeat != self._heartbeats[rank]:
                    self._silence[rank] = 0.0
            self._heartbeats = heartbeats
            if self._stopped.wait(_TICK):
                return

    def _judge(self) -> None:
        while not self._stopped.wait(_TICK):
            for rank in range(len(self._silence)):
                self._silence[rank] += _TICK
            if (waited := self._waited) is not None:
                self._waited = waited + _TICK
            if (verdict := self._verdict()) and "failure" not in self._status:
                self._end(*verdict)

    def _verdict(self) -> tuple[int | None, str] | None:
        names = [
            f"Rank {rank} ({heartbeat.get('name', 'not heard from')})"
            for rank, heartbeat in enumerate(self._heartbeats)
        ]
        for rank, heartbeat in enumerate(self._heartbeats):
            if "failure" in heartbeat:
                return rank, f"{names[rank]} failed: {heartbeat['failure']}"
        quietest = max(range(len(names)), key=self._silence.__getitem__)
        if self._store_is_lost or self._silence[quietest] >= self._silence_limit:
            # A rank that cannot hear its own heartbeat has lost the store, and knows nothing of the others.
            if self._store_is_lost or self._silence[self._rank] > self._silence[quietest] / 2:
                return None, f"{self._host} has died, frozen or been cut off."
            return quietest, f"{names[quietest]} has died, frozen or been cut off."
        behind = [
            rank
            for rank, heartbeat in enumerate(self._heartbeats)
            if heartbeat.get("calls", 0) < self._status["calls"]
        ]
        if behind and (self._waited or 0) >= self._stall_limit:
            return behind[0], (
                f"{names[behind[0]]} is stuck: the others have waited {self._stall_limit:g} s for it. If its "
                "work takes that long, raise pipeline.stall_timeout."
            )
        return None

    def _end(self, culprit: int | None, reason: str) -> NoReturn:
        self._ending.acquire()
        # One survivor speaks for all, and none if rank 0 has given the message itself.
        is_said = culprit == 0 and "failure" in self._heartbeats[0]
        if culprit is None or (self._rank == (culprit == 0) and not is_said):
            with suppress(OSError):
                sys.stderr.write(
                    f"\nError: {reason} All ranks stop. Add --resume to go on from the last checkpoint.\n"
                )
                sys.stderr.flush()
        with suppress(Exception):
            self.on_loss(reason)
        # The others judge by the same heartbeats, and must not find this rank gone before they have.
        time.sleep(4 * _TICK)
        os._exit(_FAILED)
