"""Giving a sample the same noise however its batch is divided among ranks and micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dingen.data.windows import Batch
from dingen.train.draws import MULTINOMIAL, SHAREABLE, Draw, find_draws, sizes_of
from dingen.utils.seeds import derive_seed
from dingen.utils.system.devices import generator_of, seed_torch


class SharedNoise(TorchFunctionMode):
    """Cuts each piece's draws from those that the whole batch would make.

    Any draw that `find_draws` does not vouch for, such as dropout's, comes from a stream of the piece's
    own. So samples share noise only where they would in the whole batch.
    """

    def __init__(self, loss: Callable[[Batch], object], policy: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._loss, self._policy, self._device = loss, policy, device
        # A loss on a GPU may also draw on the CPU.
        self._generators = list({torch.default_generator, generator_of(device)})
        self._draws: list[Draw | None] = []
        self._found_for: dict[str, torch.Size] | None = None
        self._awaited: list[Draw | None] = []
        self._shared: list[Tensor] = []
        self._rows, self._batch_size = slice(0), 0
        self.is_exact = True
        """Whether all the noise of the last batch was what it would have had undivided."""

    def pieces(self, batch: Batch, parts: Sequence[slice]) -> Iterator[Batch]:
        """Yield these rows of the batch in turn. Compute each one's loss within `cutting`."""
        start, seed = self._states(), int(torch.randint(2**62, ()))
        self._find_draws(batch)
        self._batch_size, self.is_exact = len(next(iter(batch.values()))), True
        for self._rows in parts:
            self._shared, self._awaited = start, self._draws[::-1]
            seed_torch(derive_seed(seed, self._rows.start), self._device)
            untouched = self._states()
            yield {key: column[self._rows] for key, column in batch.items()}
            self.is_exact &= not self._awaited and all(map(torch.equal, untouched, self._states()))
        if self.is_exact:
            self._restore(self._shared)
        else:
            # The shared stream may not have moved, and the next batch would then get these seeds again.
            seed_torch(derive_seed(seed, "after"), self._device)

    @contextmanager
    def cutting(self) -> Iterator[None]:
        """Watch the calls to torch, if the loss has draws to cut."""
        with self if self._draws else nullcontext():
            yield

    def _find_draws(self, batch: Batch) -> None:
        shapes = {key: column.shape[1:] for key, column in batch.items()}
        if self._found_for is None or (self._draws and shapes != self._found_for):
            # A resumed run must find the same, also where the loss branches at random.
            seed_torch(0, self._device)
            self._draws, self._found_for = find_draws(self._loss, self._policy, batch), shapes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in SHAREABLE or not self._awaited or (draw := self._awaited.pop()) is None:
            return func(*args, **kwargs)
        given, rows = kwargs.get("generator"), self._rows
        private, given_state = self._states(), given and given.get_state()
        local_draw = func(*args, **kwargs)
        if (func, sizes_of(func, args, kwargs, local_draw)) != (
            draw.function,
            draw.sizes_for(rows.stop - rows.start),
        ):
            # This piece is out of step with the others, whose numbers it could now be given.
            self._awaited, self.is_exact = [], False
            return local_draw
        if given:
            given.set_state(given_state)
        self._restore(self._shared)
        cut = _from_the_whole(draw, local_draw.shape, rows, self._batch_size, args, kwargs)
        self._shared = self._states()
        self._restore(private)
        if func is nn.functional.gumbel_softmax:
            return cut
        # The call may be one that writes into a given tensor.
        with torch.no_grad():
            return local_draw.copy_(cut)

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _restore(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


def _from_the_whole(
    draw: Draw, local_shape: torch.Size, rows: slice, batch_size: int, args: Any, kwargs: dict[str, Any]
) -> Tensor:
    """Repeat a piece's call at the size of the whole batch, and return the piece's part."""
    if (axis := draw.axis) is None:
        return draw.function(*args, **kwargs)
    whole, first = draw.sizes_for(batch_size)[: len(local_shape)], draw.sizes[axis] * rows.start
    from_end = axis - len(local_shape)

    def enlarged(value: Any) -> Any:
        if draw.function in MULTINOMIAL and from_end == -1:
            return whole[-1] if type(value) is int else value
        if isinstance(value, tuple | list):
            return whole
        if (
            not isinstance(value, Tensor)
            or value.dim() < -from_end
            or value.shape[from_end] != local_shape[axis]
        ):
            return value
        # The piece's rows take their own places, and copies of them stand in for the others.
        places = torch.arange(-first, whole[axis] - first, device=value.device) % local_shape[axis]
        value = value.index_select(from_end, places)
        if value.shape != whole or draw.layout == tuple(range(len(whole))):
            return value
        return torch.empty_permuted(whole, draw.layout, dtype=value.dtype, device=value.device).copy_(value)

    if args and draw.function in (torch.rand, torch.randn):
        args = (whole,)
    drawn = draw.function(*map(enlarged, args), **{name: enlarged(value) for name, value in kwargs.items()})
    return drawn.narrow(axis, first, local_shape[axis]).contiguous()
