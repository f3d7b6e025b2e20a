"""Basic layers, with quicker paths on the CPU than torch's own."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional


class ReLU(nn.Module):
    """ReLU for a linear layer's output, in place where that is quicker."""

    def forward(self, inputs: Tensor) -> Tensor:
        """With more than two axes that output is a view, and autograd copies a view that changes."""
        return functional.relu(inputs, inplace=inputs.dim() == 2)


Activation: TypeAlias = Literal["relu", "gelu", "silu", "mish", "tanh"]
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "tanh": nn.Tanh,
}

_NARROW = 24


class Linear(nn.Linear):
    """`nn.Linear`, with a quicker gradient on the CPU where it has few inputs and many outputs."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        if self.in_features <= _NARROW < self.out_features // 2 and inputs.is_cpu and torch.is_grad_enabled():
            # With the weight in this layout, its gradient is a wide product and not a tall one, which BLAS
            # computes several times as fast.
            return functional.linear(inputs, self.weight.T.contiguous().T, self.bias)
        return functional.linear(inputs, self.weight, self.bias)


class Dropout(nn.Module):
    """Dropout that on the CPU cuts four draws out of each 64-bit random number.

    Drawing is serial there and takes a third of a transformer's update with `nn.Dropout`. The
    rate is met to within 1/65,536.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, inputs: Tensor) -> Tensor:
        """Zero a share `rate` of the entries in training, and scale the rest to keep the mean."""
        if not self.training or self.rate == 0:
            return inputs
        if inputs.device.type != "cpu" or torch.compiler.is_compiling():
            return functional.dropout(inputs, self.rate)
        count = inputs.numel()
        bits = torch.empty((count + 3) // 4, dtype=torch.int64, device=inputs.device).random_(-(2**63), None)
        draws = bits.view(torch.int16)[:count].view(inputs.shape)
        dropped = min(round(self.rate * 2**16), 2**16 - 1)
        kept = torch.ge(draws, dropped - 2**15, out=torch.empty_like(draws)).to(inputs.dtype)
        return inputs * kept.mul_(2**16 / (2**16 - dropped))
