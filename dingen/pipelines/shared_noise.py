"""Giving a sample the same noise however its batch is divided among ranks and micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dingen.utils.devices import generator_of
from dingen.utils.seeds import derive_seed

_NORMAL = torch.randn, torch.randn_like
_UNIFORM = torch.rand, torch.rand_like
_DRAWS = frozenset((*_NORMAL, *_UNIFORM, torch.randint))


class SharedNoise(TorchFunctionMode):
    """Within `piece`, a draw whose first axis follows the batch is cut from the draw for the whole batch.

    That covers rand, randn, their `_like` forms and randint. Other draws, such as dropout's, are too
    large to repeat on every rank, and come from a stream of the piece's own.
    """

    def __init__(self, device: torch.device, batch_size: int) -> None:
        super().__init__()
        self._generator, self._batch_size = generator_of(device), batch_size
        self._start = self._shared = self._generator.get_state()
        self._rows = slice(0, batch_size)

    @contextmanager
    def piece(self, rows: slice) -> Iterator[None]:
        """Compute these rows. Afterwards the generator stands where the whole batch would have left it."""
        self._rows, self._shared = rows, self._start
        place = int.from_bytes(self._start[:16].numpy().tobytes())
        self._generator.manual_seed(derive_seed(self._generator.initial_seed(), place, rows.start))
        try:
            with self:
                yield
        finally:
            self._generator.set_state(self._shared)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        own = func(*args, **kwargs)
        if func not in _DRAWS or kwargs.get("generator") is not None:
            return own
        rows = self._rows
        each, rest = divmod(len(own), rows.stop - rows.start) if own.dim() else (0, 1)
        whole = torch.empty_like(own) if rest else own.new_empty(each * self._batch_size, *own.shape[1:])
        private = self._generator.get_state()
        self._generator.set_state(self._shared)
        _fill(whole, func, args, kwargs)
        self._shared = self._generator.get_state()
        self._generator.set_state(private)
        with torch.no_grad():
            return own.copy_(whole if rest else whole[each * rows.start : each * rows.stop])


def _fill(tensor: Tensor, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    if func in _NORMAL:
        tensor.normal_()
    elif func in _UNIFORM:
        tensor.uniform_()
    else:
        bounds = [bound for bound in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(bound, int)]
        tensor.random_(*[0, *bounds][-2:])
