"""Matrix products through oneDNN, which give no gradient, for processors where torch's own are slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below this many multiplications, calling oneDNN costs more than it saves.
_LEAST_WORK = 1 << 22


def beats_blas() -> bool:
    """On AMD processors MKL leaves AVX-512 unused, and oneDNN multiplies twice as fast.

    The processor decides and not a timing, so that a resumed run has the same bits.
    """
    facts: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_slowed = "AMD" in facts.get("cpu_name", "") and torch.backends.mkl.is_available()
    return is_slowed and facts.get("avx512_f", False) and torch.backends.mkldnn.is_available()


def suits(left: Tensor, right: Tensor) -> bool:
    """Say whether `product` is the quicker way to multiply these matrices."""
    is_large = left.numel() * right.shape[1] >= _LEAST_WORK
    return is_large and left.is_cpu and left.dtype == torch.float32 and beats_blas()


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`. It has no gradient, since those in a trace are already plain products."""
    # oneDNN would copy a transposed operand itself, and the compiler's copy is quicker.
    return torch.ops.dingen.product.default(left.contiguous(), right)


def quick_inference(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which large float32 linear layers that need no gradient take the quicker way."""
    is_plain = device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return _QuickLinear() if is_plain and beats_blas() else nullcontext()


class _QuickLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear and not (kwargs or torch.is_grad_enabled()):
            inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if inputs.dtype == weight.dtype == torch.float32 and inputs.numel() * len(weight) >= _LEAST_WORK:
                return torch.ops.mkldnn._linear_pointwise.default(
                    inputs.contiguous(), weight, bias, "none", [], ""
                )
        return func(*args, **(kwargs or {}))


# The compiler takes oneDNN's operator only with constant weights, so it gets one that it cannot look into.
torch.library.define("dingen::product", "(Tensor left, Tensor right) -> Tensor")


@torch.library.impl("dingen::product", "cpu")
def _product(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")


@torch.library.register_fake("dingen::product")
def _shape_of_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])
