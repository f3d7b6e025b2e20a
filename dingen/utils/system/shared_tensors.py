"""Passing tensors between processes through shared memory that has no name, and so is never left behind."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from itertools import accumulate
from typing import TypeAlias

import torch
from torch import Tensor

# For each tensor its name, type, shape and first byte.
Layout: TypeAlias = list[tuple[str, torch.dtype, tuple[int, ...], int]]

_ALIGNMENT = 64


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    """Return where a slot puts these tensors."""
    starts = accumulate(map(_padded_size, tensors.values()), initial=0)
    return [(name, tensor.dtype, tuple(tensor.shape), next(starts)) for name, tensor in tensors.items()]


def _padded_size(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


class Slot:
    """Memory that one process writes and another then reads. It grows to the most that it has held.

    A child that has inherited the `descriptor` opens the same memory with it.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def write(self, tensors: Mapping[str, Tensor]) -> Layout:
        """Copy the tensors in, and return what `read` needs."""
        layout, size = layout_of(tensors), sum(map(_padded_size, tensors.values()))
        if size > os.fstat(self.descriptor).st_size:
            os.ftruncate(self.descriptor, size)
        for name, view in self._views(layout).items():
            view.copy_(tensors[name].detach())
        return layout

    def read(self, layout: Layout) -> dict[str, Tensor]:
        """Return copies on the CPU, so that the slot can be written again."""
        return {name: view.clone() for name, view in self._views(layout).items()}

    def _views(self, layout: Layout) -> dict[str, Tensor]:
        if len(self._bytes) < (size := os.fstat(self.descriptor).st_size):
            self._bytes = torch.frombuffer(mmap.mmap(self.descriptor, size), dtype=torch.uint8)
        return {
            name: self._bytes[start : start + torch.Size(shape).numel() * dtype.itemsize]
            .view(dtype)
            .view(shape)
            for name, dtype, shape, start in layout
        }

    def close(self) -> None:
        """Give up this process's hold on the memory."""
        self._bytes = torch.empty(0, dtype=torch.uint8)
        os.close(self.descriptor)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("dingen-slot")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
