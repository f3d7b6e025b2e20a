"""A learner's whole step on the CPU, with its gradients, AdamW and targets, as one compiled function."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from dingen.policies.algorithm import Algorithm
from dingen.train.quick_loss import warn_of_dropped
from dingen.utils.system.compiled import Compiled
from dingen.utils.system.snapshots import results_agree

Metrics: TypeAlias = dict[str, Tensor | float]
Step: TypeAlias = Callable[..., Metrics]
_Results: TypeAlias = tuple[Metrics, dict[int, Tensor]]

# A tensor's gradient may be off by the first share of its length. One that is nothing but rounding is
# judged by the second share of the longest.
_TOLERANCE, _ROUNDING = 0.02, 1e-4


class CompiledStep:
    """A learner's `step`, compiled. `state` returns every tensor that it may change."""

    def __init__(
        self, step: Step, state: Callable[[], Sequence[Tensor]], policy: Algorithm, dropped: set[str]
    ) -> None:
        self._parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        function = partial(_with_gradients, step, self._parameters)
        self._compiled = Compiled(function, partial(_drop, dropped), policy.config, state, _agree)

    def __call__(self, *arguments: Any) -> Metrics:
        """Take one step."""
        return self.in_turn([arguments], [0])[0]

    def in_turn(self, steps: Sequence[Sequence[Any]], turns: Iterable[int]) -> list[Metrics]:
        """Take each step whose index `turns` gives. `steps` holds their arguments."""
        found, newest = [], {}
        for metrics, gradients in self._compiled.in_turn(steps, turns):
            found.append(metrics)
            newest.update(gradients)
        # A hook may read them.
        for index, gradient in newest.items():
            self._parameters[index].grad = gradient
        return found


def _with_gradients(step: Step, parameters: Sequence[Tensor], *arguments: Any) -> _Results:
    for parameter in parameters:
        parameter.grad = None
    metrics = step(*arguments)
    return metrics, {index: p.grad for index, p in enumerate(parameters) if p.grad is not None}


def _agree(found: _Results, wanted: _Results) -> bool:
    """Gradients are compared too, since Adam's momentum hides much of a wrong one from the weights."""
    (metrics, gradients), (wanted_metrics, wanted_gradients) = found, wanted
    if not results_agree(metrics, wanted_metrics) or gradients.keys() != wanted_gradients.keys():
        return False
    lengths = {index: float(gradient.norm()) for index, gradient in wanted_gradients.items()}
    rounding = _ROUNDING * max(lengths.values(), default=0.0)
    return all(
        torch.dist(gradients[index], wanted_gradients[index]) <= _TOLERANCE * length + rounding
        for index, length in lengths.items()
    )


def _drop(dropped: set[str], cause: str) -> None:
    dropped.add("compile")
    warn_of_dropped(["compile"], cause)
