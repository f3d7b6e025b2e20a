"""Basic layers, with quicker paths on the CPU than torch's own."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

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

# Below this many multiplications, calling oneDNN costs more than it saves.
_LEAST_WORK_FOR_ONEDNN = 1 << 22
_NARROW = 24


def _onednn_beats_blas() -> bool:
    """On AMD processors torch's BLAS leaves AVX-512 unused, and oneDNN multiplies up to twice as fast."""
    facts: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return (
        "AMD" in facts.get("cpu_name", "")
        and facts.get("avx512_f", False)
        and torch.backends.mkl.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


# Decided by the processor and not by a timing, so that a resumed run computes the same bits.
PREFERS_ONEDNN = _onednn_beats_blas()


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs = inputs.contiguous()
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        gradient = gradient.contiguous()
        outs, ins = gradient.flatten(0, -2), inputs.flatten(0, -2)
        of_inputs, of_weight, of_bias = context.needs_input_grad
        weight_gradient = None
        if of_weight:
            # oneDNN copies its first operand to transpose it, which pays only if that one is narrow and long.
            if outs.shape[1] == ins.shape[1] or len(outs) < max(weight.shape):
                weight_gradient = outs.T @ ins
            elif outs.shape[1] < ins.shape[1]:
                weight_gradient = _product(outs.T, ins.T)
            else:
                weight_gradient = _product(ins.T, outs.T).T.contiguous()
        return (
            _product(gradient, weight.T) if of_inputs else None,
            weight_gradient,
            outs.sum(0) if of_bias else None,
        )


class Linear(nn.Linear):
    """`nn.Linear`, through oneDNN where that is quicker. `torch.backends.mkldnn.enabled` turns that off."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        if (
            PREFERS_ONEDNN
            and not torch.compiler.is_compiling()
            and inputs.is_cpu
            and inputs.dim() > 1
            and inputs.numel() * self.out_features >= _LEAST_WORK_FOR_ONEDNN
            and inputs.dtype == torch.float32
            and torch.backends.mkldnn.enabled
            and not torch.is_autocast_enabled("cpu")
        ):
            return _OneDnnLinear.apply(inputs, self.weight, self.bias)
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
