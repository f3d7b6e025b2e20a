"""The processes of a run, and what they do together. With one process, nothing is sent anywhere."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from dingen.cluster.watchdog import Watchdog
from dingen.errors import reason_of

Value = TypeVar("Value")
Item = TypeVar("Item")


@dataclass(frozen=True)
class World:
    """Every rank must call the same methods in the same order. Rank 0 leads."""

    rank: int = 0
    size: int = 1
    watchdog: Watchdog | None = None
    host_group: Any = None
    """Carries what is on the CPU, so that agreeing on something never waits for a GPU."""
    _preludes: list[Callable[[], None]] = field(default_factory=list, compare=False)

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes and prints."""
        return self.rank == 0

    def share(self, count: int) -> slice:
        """Return this rank's run of `count` items. Runs differ in length by one at most."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def add_up(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over all ranks."""
        if self.size > 1:
            with self._watched():
                distributed.all_reduce(tensor)

    def greatest(self, *numbers: int) -> list[int]:
        """Return the greatest that any rank gives for each number."""
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        with self._watched():
            distributed.all_reduce(values, distributed.ReduceOp.MAX, self.host_group)
        return values.tolist()

    def leaders(self, value: Value) -> Value:
        """Return rank 0's value on every rank. Tensors in it should be on the CPU."""
        box = [value]
        if self.size > 1:
            with self._watched():
                distributed.broadcast_object_list(box, 0, self.host_group)
        return box[0]

    def share_out(self, items: Sequence[Item], work: Callable[[Sequence[Item]], Value]) -> list[Value]:
        """Let each rank work on its share of the items, and return every outcome in order, on every rank."""
        share = items[self.share(len(items))]
        outcomes: list[Any] = [[work(share)] if share else []] * self.size
        if self.size > 1:
            with self._watched():
                distributed.all_gather_object(outcomes, outcomes[0], self.host_group)
        return [outcome for found in outcomes for outcome in found]

    def map(self, work: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
        """Return `work` of each item, in order and on every rank. Each rank computes its share."""
        shares = self.share_out(items, lambda share: [work(item) for item in share])
        return [outcome for share in shares for outcome in share]

    @contextmanager
    def before_each_exchange(self, prelude: Callable[[], None]) -> Iterator[None]:
        """For a while, call `prelude` before any of the methods above sends anything."""
        self._preludes.append(prelude)
        try:
            yield
        finally:
            self._preludes.remove(prelude)

    def agreed(self, number: int) -> int:
        """Return the greatest number that any rank gives, with no prelude."""
        value = torch.tensor(number)
        with self._watched(has_prelude=False):
            distributed.all_reduce(value, distributed.ReduceOp.MAX, self.host_group)
        return int(value)

    @contextmanager
    def _watched(self, has_prelude: bool = True) -> Iterator[None]:
        for prelude in self._preludes if has_prelude else ():
            prelude()
        assert self.watchdog is not None
        self.watchdog.enter()
        try:
            yield
        except RuntimeError as error:
            self.watchdog.abort(reason_of(error))
        self.watchdog.leave()


ALONE = World()
