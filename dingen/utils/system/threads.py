"""The cores that a run takes, for torch's threads and for helper processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dingen.utils.system.cores import threads_for, usable_cores
from dingen.utils.system.spinning import yield_cores_when_crowded

_taken = 1


def cores_for(threads: int | None) -> int:
    """Return the cores of a run with this `pipeline.threads`. torch's own choice overlooks a quota."""
    if threads or "OMP_NUM_THREADS" in os.environ:
        return threads or torch.get_num_threads()
    return min(torch.get_num_threads(), usable_cores())


def take_cores(threads: int | None) -> None:
    """Begin a run with this `pipeline.threads`."""
    global _taken
    _taken = cores_for(threads)
    torch.set_num_threads(_taken)
    if _taken > 1:
        yield_cores_when_crowded()


def cores_taken() -> int:
    """Return how many processes of this run may work at once."""
    return _taken


def fit_threads_to(work: float) -> None:
    """Give torch no more threads than an update of this size keeps busy, unless the user has chosen."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), threads_for(work)))


@contextmanager
def threads_restored(meanwhile: int | None = None) -> Iterator[None]:
    """Leave torch's threads as they were found."""
    before = torch.get_num_threads()
    torch.set_num_threads(meanwhile or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
