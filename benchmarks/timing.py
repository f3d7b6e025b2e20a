"""Timing two pieces of work fairly on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable

import torch


def median_seconds(
    ours: Callable[[], object], baseline: Callable[[], object], rounds: int
) -> tuple[float, float]:
    """Time both in turn, after one round of warming up."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(rounds + 1):
        for work, record in zip((ours, baseline), times, strict=True):
            started = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            record.append(time.perf_counter() - started)
    return statistics.median(times[0][1:]), statistics.median(times[1][1:])
