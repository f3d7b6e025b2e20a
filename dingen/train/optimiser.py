"""`torch.optim.AdamW`, with a rate for each step and a state that safetensors can hold."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Optimiser:
    """AdamW for the parameters of one update."""

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float, fused: bool = True) -> None:
        device = parameters[0].device
        self._adamw = torch.optim.AdamW(
            parameters,
            weight_decay=weight_decay,
            fused=fused and device.type != "meta",
            capturable=device.type == "cuda",
        )

    def step(self, rate: float | Tensor) -> None:
        """Move each parameter that has a gradient."""
        self._adamw.param_groups[0]["lr"] = rate
        self._adamw.step()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the moments and the step count of each parameter that has had a step, by its position."""
        states = self._adamw.state_dict()["state"]
        return {f"{index}/{name}": value for index in states for name, value in states[index].items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Undo `state_dict`."""
        groups = self._adamw.state_dict()["param_groups"]
        states = {
            index: {name: state[f"{index}/{name}"].clone() for name in ("step", "exp_avg", "exp_avg_sq")}
            for index in groups[0]["params"]
            if f"{index}/step" in state
        }
        self._adamw.load_state_dict({"state": states, "param_groups": groups})
