"""Copies of all that a call changes, to undo it and to compare two ways of making it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from dingen.utils.system.devices import generator_of

# Of the distance that a tensor moved.
_TOLERANCE = 0.05
# Where a gradient is only rounding, as for the bias of attention's keys, Adam takes full steps in a
# direction of chance. So this share of the entries may move otherwise, if about as far.
_SHARE_OF_CHANCE = 0.02


class Snapshot:
    """The values of some tensors, kept on the host, and the state of the generators of a run."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._values = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        self._generators = torch.default_generator, generator_of(device)
        self._draws = [generator.get_state() for generator in self._generators]

    @torch.no_grad()
    def restore(self) -> None:
        """Put it all back, in place."""
        for tensor, value in zip(self._tensors, self._values, strict=True):
            # A constant may be an expanded view, which cannot be written.
            if not torch.equal(tensor.cpu(), value):
                tensor.copy_(value)
        for generator, state in zip(self._generators, self._draws, strict=True):
            generator.set_state(state)

    def drew_like(self, other: "Snapshot") -> bool:
        """Say whether the generators are where the other's are."""
        return all(map(torch.equal, self._draws, other._draws))

    def moved_like(self, other: "Snapshot", start: "Snapshot") -> bool:
        """Say whether the tensors went from `start` where the other's did, but for rounding."""
        by_chance = 0
        for found, wanted, first in zip(self._values, other._values, start._values, strict=True):
            if _are_close(found, wanted, relative=1e-6, absolute=0.0):
                continue
            step, wanted_step = _distance(found, first), _distance(wanted, first)
            if not (found.is_floating_point() and wanted_step / 10 <= step <= wanted_step * 10):
                return False
            if _distance(found, wanted) > _TOLERANCE * wanted_step:
                by_chance += found.numel()
        return by_chance <= _SHARE_OF_CHANCE * sum(value.numel() for value in self._values)


def mismatch(same_results: bool, after: Snapshot, wanted_after: Snapshot, start: Snapshot) -> str:
    """Say how a quick call differed from the plain one, in its results or its traces, or return ""."""
    checks = {
        "gave other results": same_results,
        "drew other random numbers": after.drew_like(wanted_after),
        "left other weights": after.moved_like(wanted_after, start),
    }
    return next((f"it {words} than the plain call" for words in checks if not checks[words]), "")


def results_agree(found: Any, wanted: Any) -> bool:
    """Say whether two nests of tensors and plain values are the same, but for rounding."""
    (leaves, nest), (wanted_leaves, wanted_nest) = tree_flatten(found), tree_flatten(wanted)
    return nest == wanted_nest and all(
        _are_close(leaf, other, relative=1e-2, absolute=1e-4) if isinstance(leaf, Tensor) else leaf == other
        for leaf, other in zip(leaves, wanted_leaves, strict=True)
    )


def _are_close(found: Tensor, wanted: Tensor, relative: float, absolute: float) -> bool:
    if found.shape != wanted.shape or not found.is_floating_point():
        return torch.equal(found, wanted)
    return torch.allclose(found, wanted, relative, absolute, equal_nan=True)


def _distance(one: Tensor, other: Tensor) -> float:
    return float(torch.dist(one.double(), other.double()))
