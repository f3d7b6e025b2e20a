"""Matrix products through oneDNN, which give no gradient, for processors where torch's own are slow."""

from typing import Any

import torch
from torch import Tensor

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


# The compiler takes oneDNN's operator only with constant weights, so it gets one that it cannot look into.
torch.library.define("dingen::product", "(Tensor left, Tensor right) -> Tensor")


@torch.library.impl("dingen::product", "cpu")
def _product(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")


@torch.library.register_fake("dingen::product")
def _shape_of_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])
