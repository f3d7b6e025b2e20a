"""AdamW through torch's fused kernel alone.

`torch.optim` sorts its tensors afresh at each step, which is a twentieth of a small network's update,
and imports the compiler when it is first used, which takes seconds.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_SETTINGS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class AdamW:
    """The same steps as `torch.optim.AdamW` with its defaults, for parameters on one device."""

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float, fused: bool = True) -> None:
        self._is_fused = fused
        self._parameters = list(parameters)
        self._weight_decay = weight_decay
        self._steps = torch.zeros(len(parameters), device=parameters[0].device)
        self._state = {
            "exp_avg": [torch.zeros_like(parameter) for parameter in parameters],
            "exp_avg_sq": [torch.zeros_like(parameter) for parameter in parameters],
            "step": list(self._steps),
        }

    @torch.no_grad()
    def step(self, rate: float | Tensor) -> None:
        """Move each parameter that has a gradient."""
        columns: list[Any] = [
            self._parameters,
            [parameter.grad for parameter in self._parameters],
            *self._state.values(),
        ]
        if any(gradient is None for gradient in columns[1]):
            rows = [row for row in zip(*columns, strict=True) if row[1] is not None]
            if not rows:
                return
            columns = [list(column) for column in zip(*rows, strict=True)]
        parameters, gradients, means, squares, steps = columns
        settings: dict[str, Any] = _SETTINGS | {"lr": rate, "weight_decay": self._weight_decay}
        if self._is_fused:
            torch._foreach_add_(steps if len(steps) < len(self._steps) else [self._steps], 1)
            torch._fused_adamw_(parameters, gradients, means, squares, [], steps, **settings)
        else:
            adamw(
                parameters, gradients, means, squares, [], steps, capturable=self._steps.is_cuda, **settings
            )

    def state_dict(self) -> dict[str, Tensor]:
        """Return each parameter's moments and step count, by its position."""
        return {
            f"{index}/{name}": value for name, own in self._state.items() for index, value in enumerate(own)
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Undo `state_dict`. A parameter that it lacks has not had a step."""
        for key, value in self.state_dict().items():
            if key in state:
                value.copy_(state[key])
