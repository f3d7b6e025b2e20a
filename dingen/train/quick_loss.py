"""A loss under bf16 autocast and `torch.compile`, for as long as they give the plain path's gradient."""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property

import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.errors import UserError, reason_of
from dingen.policies.algorithm import Algorithm
from dingen.policies.updates import Loss, Update
from dingen.train.draws import spare_buffers
from dingen.train.execution import Execution
from dingen.utils.system.compiled import stop_outer_loop_fusion
from dingen.utils.system.snapshots import Snapshot

# One is too few, since an output layer that starts at zero hides all before it.
_STEPS_TO_PROVE = 3
# How far a gradient may move, as a share of its length.
_TOLERANCES = {"bf16": 0.3, "compile": 0.05}
# Under bf16 a loss may draw other noise. It may then be off by this many times what other noise does.
_NOISE_ALLOWANCE = 2.0
_SWITCHES = {"bf16": "pipeline.precision=fp32", "compile": "pipeline.compile=false"}

_log = logging.getLogger(__name__)


class QuickLoss:
    """One update's loss. A shortcut that fails is dropped for the whole run, with one warning."""

    def __init__(self, policy: Algorithm, update: Update, execution: Execution) -> None:
        self._policy, self._update, self._dropped = policy, update, execution.dropped
        self._wanted = [name for name in _TOLERANCES if getattr(execution, name)]
        self._steps_to_prove = _STEPS_TO_PROVE if execution.proves else 0

    @property
    def shortcuts(self) -> list[str]:
        """Those of "bf16" and "compile" that are in use."""
        return [name for name in self._wanted if name not in self._dropped]

    def __call__(self, batch: Batch) -> Loss:
        """Return the loss."""
        return self._loss(batch, self.shortcuts)

    def prove(self, batch: Batch, rows: slice) -> None:
        """On the first few calls, set each shortcut against the path without it. It changes no state."""
        if not self._steps_to_prove:
            return
        self._steps_to_prove -= 1
        piece = {key: column[rows] for key, column in batch.items()}
        start = Snapshot([], self._policy.device)
        try:
            # What fails without a shortcut is not its fault. It may even be what makes the batch fit.
            with suppress(Exception):
                for name in self.shortcuts:
                    if fault := self._fault(name, piece, start):
                        self._drop(name, fault)
        finally:
            start.restore()

    @contextmanager
    def retried(self, cause: str) -> Iterator[None]:
        """Leave the shortcuts out of a second try at what has failed. If that works, they stay out."""
        names = self.shortcuts
        self._dropped.update(names)
        try:
            yield
        except BaseException:
            self._dropped.difference_update(names)
            raise
        self._policy.uses_bf16 = False
        warn_of_dropped(names, cause)

    def _fault(self, name: str, batch: Batch, start: Snapshot) -> str | None:
        others = self.shortcuts[: self.shortcuts.index(name)]
        start.restore()
        wanted = self._gradient(batch, others)
        start.restore()
        try:
            found = self._gradient(batch, [*others, name])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return reason_of(error)
        length, gap = float(wanted.norm()), float(torch.dist(found, wanted))
        allowed = _TOLERANCES[name] * length
        if gap <= allowed or not math.isfinite(length):
            return None
        noise = max(float(torch.dist(self._gradient(batch, others), wanted)) for _ in range(2))
        if gap <= allowed + _NOISE_ALLOWANCE * noise:
            return None
        size = f"is {gap / length:.0%} off" if length and math.isfinite(gap) else "is not"
        return f"the gradient of '{self._update.name}' {size} that of the plain path"

    def _gradient(self, batch: Batch, shortcuts: Collection[str]) -> Tensor:
        with spare_buffers(self._policy):
            total = self._loss(batch, shortcuts).total
        parts = torch.autograd.grad(total, list(self._update.parameters), materialize_grads=True)
        return torch.cat([part.float().flatten() for part in parts])

    def _drop(self, name: str, cause: str) -> None:
        self._dropped.add(name)
        self._policy.uses_bf16 &= name != "bf16"
        warn_of_dropped([name], cause)

    @cached_property
    def _compiled(self) -> Callable[[Batch], Loss]:
        stop_outer_loop_fusion()
        # With torch's own generator, compiled code draws the noise that plain code does.
        return torch.compile(self._update.loss, dynamic=False, options={"fallback_random": True})

    def _loss(self, batch: Batch, shortcuts: Collection[str]) -> Loss:
        compute = self._compiled if "compile" in shortcuts else self._update.loss
        rounding = (
            torch.autocast(self._policy.device.type, torch.bfloat16, cache_enabled=False)
            if "bf16" in shortcuts
            else nullcontext()
        )
        try:
            with rounding:
                loss = compute(batch)
        except Exception as error:
            error.add_note(f"The batch has {', '.join(f'{key} {list(batch[key].shape)}' for key in batch)}.")
            raise
        if not isinstance(loss, Loss):
            raise UserError(
                f"The loss '{self._update.name}' of the policy '{self._policy.config.type}' returned a "
                f"{type(loss).__name__}. Return dingen.Loss.mean(terms)."
            )
        return loss


def warn_of_dropped(names: Collection[str], cause: str) -> None:
    """Say that these shortcuts are given up, and why."""
    _log.warning(
        "Training goes on without %s (%s). To skip the try, set %s.",
        " and ".join(names).replace("compile", "compilation"),
        cause,
        " and ".join(_SWITCHES[name] for name in names),
    )
