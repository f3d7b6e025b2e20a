"""A cache of keys and values that is written in place. transformers' own copies all of it for each token."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# Tokens of spare room. More would save few copies, and take memory that short responses never use.
_ROOM = 64


def write_in_place(model_cache: Any) -> None:
    """Change the cache's plain layers, which must need no gradient. Any other kind is left alone."""
    from transformers.cache_utils import DynamicLayer

    for layer in getattr(model_cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = _in_place_layer()


@cache
def _in_place_layer() -> type:
    from transformers.cache_utils import DynamicLayer

    class InPlaceLayer(DynamicLayer):
        keys: Tensor
        values: Tensor

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            self.keys, self.values = _appended(self.keys, keys), _appended(self.values, values)
            return self.keys, self.values

    return InPlaceLayer


def _appended(held: Any, new: Tensor) -> Tensor:
    """Return [B, heads, L + N, D], as the beginning of a longer tensor. `held` may be one already."""
    length, total, room = held.shape[2], held.shape[2] + new.shape[2], getattr(held, "room", None)
    if room is None or room.shape[2] < total:
        # Attention would otherwise round the whole cache again at each step.
        device = new.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else held.dtype
        room = held.new_empty(*held.shape[:2], total + _ROOM, held.shape[3], dtype=dtype)
        room[:, :, :length] = held
    room[:, :, length:total] = new
    grown: Any = room[:, :, :total]
    grown.room = room
    return grown
