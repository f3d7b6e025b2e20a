"""Images as sequences of square patches."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_PERIOD = 100.0


class Patches(nn.Module):
    """Cuts images of one shape into tokens, and joins them again. A ragged edge is padded."""

    def __init__(self, shape: tuple[int, ...], side: int) -> None:
        super().__init__()
        self.shape, self.side = shape, side
        self.grid = -(-shape[1] // side), -(-shape[2] // side)
        self.size = shape[0] * side**2
        """The numbers in one patch."""

    def cut(self, images: Tensor) -> Tensor:
        """Map [B, C, H, W] to [B, patches, size]."""
        (rows, columns), side = self.grid, self.side
        padded = functional.pad(images, (0, -self.shape[2] % side, 0, -self.shape[1] % side))
        blocks = padded.unflatten(3, (columns, side)).unflatten(2, (rows, side))
        return blocks.permute(0, 2, 4, 1, 3, 5).reshape(len(images), rows * columns, self.size)

    def join(self, tokens: Tensor) -> Tensor:
        """Undo `cut`."""
        (rows, columns), side = self.grid, self.side
        blocks = tokens.reshape(len(tokens), rows, columns, self.shape[0], side, side)
        padded = blocks.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return padded[..., : self.shape[1], : self.shape[2]]


def grid_positions(grid: tuple[int, ...], width: int) -> nn.Parameter:
    """Return position embeddings [rows * columns, width], which start as sinusoids along both axes."""
    frequencies = torch.logspace(0, -1, -(-width // 4), base=_MAX_PERIOD)
    places = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1]))
    angles = (places[:, None] * frequencies[:, None]).flatten(1)
    return nn.Parameter(torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].clone())
