"""Drawing observations on a device. Images travel there as uint8, one batch at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from dingen.envs.camera_rows import CameraRows
from dingen.utils.system.devices import as_tensor

_HOST = torch.device("cpu")


class CameraGather:
    """Stands in for the float32 tensor of some `CameraRows`, as far as taking rows of it goes."""

    def __init__(self, rows: CameraRows, device: torch.device) -> None:
        self._layout, self._device = rows.layout, device
        self._vectors = as_tensor(rows.vectors, device)
        self._vector_columns = as_tensor(rows.layout.vector_columns, device)
        self._numbers = as_tensor(rows.numbers, _HOST)
        self._frames = {name: as_tensor(frames, _HOST) for name, frames in rows.frames.items()}

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def index_select(self, axis: int, rows: Tensor) -> Tensor:
        """Return the observations [B, ...] with these numbers [B]. The axis is the first."""
        layout, numbers = self._layout, self._numbers[rows.cpu()]
        flat = torch.empty(len(rows), math.prod(layout.shape), device=self._device)
        flat.index_copy_(1, self._vector_columns, self._vectors.index_select(axis, rows))
        for name, frames in self._frames.items():
            flat[:, layout.columns[name]] = frames.index_select(axis, numbers).to(self._device).flatten(1)
        return flat.view(len(rows), *layout.shape)


def on_device(column: Any, device: torch.device) -> Any:
    """Return a store's column as a tensor to take rows of, or as what stands in for one."""
    return CameraGather(column, device) if isinstance(column, CameraRows) else as_tensor(column, device)
