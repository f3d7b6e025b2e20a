"""Sharing a long list of like items with helper processes, which only ever save time."""

import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from dingen.cluster.child import Child, close_all
from dingen.errors import TrainingError, UserError

Value = TypeVar("Value")

# A helper takes a few seconds to import what it needs, and a few hundred megabytes.
SECONDS_FOR_A_HELPER = 4.0
MOST_HELPERS = 15


def shared_map(
    work: Callable[[int], Value], count: int, cores: int, fingerprint: Callable[[Value], object] = repr
) -> Iterator[tuple[int, Value]]:
    """Yield each number below `count` with its `work`, in any order.

    The time of the first decides how many helpers start. Each does that one again, and is dropped unless
    the `fingerprint` of its answer is the same. What a helper fails at is done again here.
    """
    waiting, started = list(reversed(range(count))), time.perf_counter()
    if not waiting:
        return
    yield waiting.pop(), (first := work(0))
    left = (time.perf_counter() - started) * len(waiting)
    wanted = min(cores - 1, len(waiting) - 1, MOST_HELPERS, int(left / SECONDS_FOR_A_HELPER) - 1)
    # Each helper that is alive, with the numbers that it has been sent.
    sent: dict[Child, list[int]] = {helper: [] for helper in start_helpers(wanted, _serve, work, fingerprint)}
    helpers, expected = list(sent), fingerprint(first)
    try:
        while waiting or any(sent.values()):
            for helper in list(sent):
                try:
                    yield from _exchange(helper, sent[helper], waiting, expected)
                except (TrainingError, UserError):
                    waiting += sent.pop(helper)
            if waiting:
                yield (number := waiting.pop()), work(number)
    finally:
        close_all(helpers)


def start_helpers(count: int, serve: Callable[..., None], *arguments: Any) -> list[Child]:
    """Start so many, or none if their work cannot be sent to another process."""
    helpers: list[Child] = []
    with suppress(UserError, OSError):
        for _ in range(count):
            helpers.append(Child("A helper process", serve, *arguments, is_quiet=True))
    for helper in helpers:
        helper.begin()
    return helpers


def _exchange(
    helper: Child, sent: list[int], waiting: list[int], expected: object
) -> Iterator[tuple[int, Any]]:
    """Take a helper's answers, and keep it two items ahead. With nothing else to do, wait for it."""
    while helper.connection.poll() or (sent and not waiting):
        answer = helper.receive()
        if sent:
            yield sent.pop(0), answer
        elif answer != expected:
            raise TrainingError("A helper's work differs from this process's.")
        while len(sent) < min(2, len(waiting)):
            sent.append(waiting.pop())
            helper.send(sent[-1])


def _serve(connection: Connection, work: Callable[[int], Any], fingerprint: Callable[[Any], object]) -> None:
    """Answers are sent from a thread, since a large one is not read until the parent ends its own item."""
    with ThreadPoolExecutor(1) as sender:
        connection.send(fingerprint(work(0)))
        while True:
            sender.submit(connection.send_bytes, pickle.dumps(work(connection.recv())))
