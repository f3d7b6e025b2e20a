"""Operations that a trace writes otherwise, for the compiler's sake. `Compiled` checks the results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dingen.utils.system import onednn

_LEAST_INTEGER = -(2**63)


def rewrites() -> dict[Any, Callable[..., Any]]:
    """Return each one's replacement. One that returns NotImplemented leaves the call as it is."""
    aten = torch.ops.aten
    return {
        aten.mm.default: _mm,
        aten.addmm.default: _addmm,
        aten._fused_adamw_.tensor_lr: _adamw,
        getattr(aten.random_, "from"): _random_bits,
    }


def _mm(left: Tensor, right: Tensor) -> Tensor:
    """A product with a vector becomes a loop, which joins those before and after it."""
    if left.shape[1] == 1:
        return left * right
    if right.shape[1] == 1:
        return (left * right.T).sum(1, keepdim=True)
    return onednn.product(left, right) if onednn.suits(left, right) else NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """BLAS would copy the bias into every row first. Apart, it joins the activation's loop."""
    return torch.mm(left, right) + bias if beta == alpha == 1 else NotImplemented


def _adamw(*lists: Sequence[Tensor], lr: Tensor, beta1: float, beta2: float, **settings: Any) -> None:
    """The fused kernel's arithmetic, which the compiler cannot look into."""
    weights, gradients, means, squares, _, counts = lists
    steps = torch.stack(list(counts))
    # Stacking makes the compiler store these. Otherwise it takes both powers again for every weight.
    corrections = torch.stack([lr / (1 - beta1**steps), (1 - beta2**steps).rsqrt()], dim=1)
    for weight, gradient, mean, square, (rate, scale) in zip(
        weights, gradients, means, squares, corrections, strict=True
    ):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        decayed = weight * (1 - lr * settings["weight_decay"])
        weight.copy_(decayed - rate * mean / (square.sqrt() * scale + settings["eps"]))


def _random_bits(bits: Tensor, low: int, high: int | None) -> Tensor:
    """The same draws by another call, since this one's name is a keyword in the code that torch writes."""
    if (low, high) != (_LEAST_INTEGER, None):
        return NotImplemented
    return bits.copy_(torch.randint(low, -(low + 1), bits.shape) ^ low)
