"""Refusing a policy that cannot fit in memory, before it has filled it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from dingen.errors import UserError
from dingen.utils.system.memory import machine_memory, size_text


@contextmanager
def weights_that_fit(is_checked: bool) -> Iterator[None]:
    """Count weights as they are made, which is before they are written to, and so take memory."""
    total, limit = 0, machine_memory() // 2

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        nonlocal total
        total += parameter.nbytes if is_checked and parameter is not None else 0
        if total > limit:
            raise UserError(
                f"The policy's weights would take more than {size_text(limit)}, which is half of the memory. "
                "Lower the width or the layers of its models."
            )

    with register_module_parameter_registration_hook(count):
        yield
