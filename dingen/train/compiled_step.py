"""A learner's whole step on the CPU, with its gradients, AdamW and targets, as one compiled function."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

from torch import Tensor

from dingen.policies.algorithm import Algorithm
from dingen.train.quick_loss import warn_of_dropped
from dingen.utils.system.compiled import Compiled

Metrics: TypeAlias = dict[str, Tensor | float]
Step: TypeAlias = Callable[..., Metrics]


def compiled_step(
    step: Step, state: Callable[[], Sequence[Tensor]], policy: Algorithm, dropped: set[str]
) -> Step:
    """Return `step`, compiled. `state` returns every tensor that it may change."""
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]

    def with_gradients(*arguments: Any) -> tuple[Metrics, dict[int, Tensor]]:
        for parameter in parameters:
            parameter.grad = None
        metrics = step(*arguments)
        return metrics, {index: p.grad for index, p in enumerate(parameters) if p.grad is not None}

    compiled = Compiled(with_gradients, partial(_drop, dropped), policy.config, state, itemgetter(0))

    def run(*arguments: Any) -> Metrics:
        metrics, gradients = compiled(*arguments)
        # A hook may read them.
        for index, gradient in gradients.items():
            parameters[index].grad = gradient
        return metrics

    return run


def _drop(dropped: set[str], cause: str) -> None:
    dropped.add("compile")
    warn_of_dropped(["compile"], cause)
