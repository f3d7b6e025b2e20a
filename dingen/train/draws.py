"""Finding out how the random draws of a loss grow with its batch.

One shape cannot tell: in `randn(10, B, A)` with ten rows, either of two axes could be the batch's.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dingen.data.windows import Batch

MULTINOMIAL = torch.multinomial, Tensor.multinomial
# These take as much from the generator whatever their inputs hold, so that all pieces stay in step.
# Dropout is left out, since its masks are too large to draw for the whole batch in every piece.
SHAREABLE = frozenset(
    (
        *(torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.randint_like),
        *(Tensor.normal_, Tensor.uniform_, Tensor.exponential_, Tensor.bernoulli_),
        *(Tensor.cauchy_, Tensor.log_normal_, Tensor.geometric_),
        *(torch.normal, torch.bernoulli, Tensor.bernoulli, nn.functional.gumbel_softmax, *MULTINOMIAL),
    )
)
# Rows to try the loss on. The second repeats the first, so whatever counts samples doubles. The third has
# others, which shows up a size that depends on the data.
_TRIALS = (0, 1), (0, 1, 0, 1), (2, 3, 4, 5, 6, 7)


class Draw(NamedTuple):
    """A draw, for a batch of any size."""

    function: Callable[..., Any]
    sizes: tuple[int, ...]
    """What `sizes_of` gives for a batch of one row."""
    axis: int | None
    """The axis that grows with the batch. With none, the draw is one for all samples."""
    layout: tuple[int, ...]
    """The axes in their order in memory, which is the order that they are filled in."""

    def sizes_for(self, rows: int) -> tuple[int, ...]:
        """Return what `sizes_of` gives for a batch of this many rows."""
        return tuple(size * rows if axis == self.axis else size for axis, size in enumerate(self.sizes))


def sizes_of(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], drawn: Tensor
) -> tuple[int, ...]:
    """Return the shape of a draw, followed for a multinomial by its number of choices."""
    if function in MULTINOMIAL:
        return *drawn.shape, (args[0] if args else kwargs["input"]).shape[-1]
    return tuple(drawn.shape)


def find_draws(loss: Callable[[Batch], object], policy: nn.Module, batch: Batch) -> list[Draw | None]:
    """List a loss's shareable draws in order, with None for one that follows the batch in no plain way.

    The list is empty if their number depends on the batch, or if the loss cannot take a few rows.
    """
    size, trials = len(next(iter(batch.values()))), []
    for rows in _TRIALS:
        few = {key: column[[row % size for row in rows]] for key, column in batch.items()}
        trials.append(_recorded(loss, policy, few))
        if not trials[-1] or len(trials[-1]) != len(trials[0]):
            return []
    return [_for_any_size(seen) for seen in zip(*trials, strict=True)]


def _for_any_size(seen: Sequence[Draw | None]) -> Draw | None:
    if (last := seen[-1]) is None:
        return None
    for axis in (None, *range(len(last.layout))):
        sizes = (size // len(_TRIALS[-1]) if place == axis else size for place, size in enumerate(last.sizes))
        draw = last._replace(sizes=tuple(sizes), axis=axis)
        if all(
            trial_draw
            and (trial_draw.function, trial_draw.sizes) == (draw.function, draw.sizes_for(len(rows)))
            for trial_draw, rows in zip(seen, _TRIALS, strict=True)
        ):
            return draw
    return None


def _recorded(loss: Callable[[Batch], object], policy: nn.Module, batch: Batch) -> list[Draw | None]:
    # No graph is kept, to save memory, unless the loss takes gradients itself.
    for with_graph in (False, True):
        # A fault of the loss's own is raised when it meets the real batch.
        with suppress(Exception), spare_buffers(policy), torch.set_grad_enabled(with_graph):
            with _Recorder() as recorder:
                loss(batch)
            return recorder.seen
    return []


@contextmanager
def spare_buffers(policy: nn.Module) -> Iterator[None]:
    """Keep a trial out of any running statistics."""
    held = [(module, *named) for module in policy.modules() for named in module.named_buffers(recurse=False)]
    for module, name, buffer in held:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in held:
            setattr(module, name, buffer)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Draw | None] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        drawn = func(*args, **kwargs)
        if func in SHAREABLE:
            # Under activation checkpointing the backward pass draws again, and can repeat only a plain draw.
            callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            draw = Draw(func, sizes_of(func, args, kwargs, drawn), None, drawn.dim_order())
            self.seen.append(None if "torch.utils.checkpoint" in callers else draw)
        return drawn
