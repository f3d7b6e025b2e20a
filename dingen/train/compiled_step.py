"""A learner's whole step on the CPU, with its gradients, AdamW and targets, as one compiled function.

`torch.compile` of the losses alone leaves autograd and the optimiser in Python, and gains little there. So
the step is first traced into one graph. A trace, like a CUDA graph, fixes every Python value that it meets.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.errors import reason_of
from dingen.policies.algorithm import Algorithm
from dingen.train.quick_loss import warn_of_dropped
from dingen.utils.system.snapshots import Snapshot, mismatch

Metrics: TypeAlias = dict[str, Tensor | float]
# (the batch, the schedule's factors, plain values that choose what is done) -> metrics
Step: TypeAlias = Callable[..., Metrics]

_MOST_VARIANTS = 8

_log = logging.getLogger(__name__)


class CompiledStep:
    """Calls `step` through compiled code, once that has matched a plain call. After a failure it is plain.

    `state` returns every tensor that a step may change.
    """

    def __init__(
        self, step: Step, state: Callable[[], Sequence[Tensor]], policy: Algorithm, dropped: set[str]
    ) -> None:
        self._step, self._state, self._dropped = step, state, dropped
        self._policy, self._config = policy, policy.config.model_copy(deep=True)
        self._parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self._variants: dict[Any, Callable[..., Any]] = {}

    def __call__(self, batch: Batch, factors: Mapping[int, Tensor], *choices: Any) -> Metrics:
        """Take a step."""
        kind = choices, *((key, rows.shape, rows.dtype) for key, rows in batch.items())
        if self._policy.config != self._config:
            self._give_up("the policy's config changes during the run")
        elif kind not in self._variants and len(self._variants) == _MOST_VARIANTS:
            self._give_up("its batches keep changing shape")
        if "compile" in self._dropped:
            return self._step(batch, factors, *choices)
        batch = {key: rows.contiguous() for key, rows in batch.items()}
        if kind in self._variants:
            return self._run(self._variants[kind], batch, factors)
        return self._compile_and_prove(kind, batch, factors, choices)

    def _run(self, compiled: Callable[..., Any], batch: Batch, factors: Mapping[int, Tensor]) -> Metrics:
        with torch.no_grad(), _deterministic():
            metrics, gradients = compiled(batch, factors)
        for index, gradient in gradients.items():
            self._parameters[index].grad = gradient
        return metrics

    def _compile_and_prove(
        self, kind: Any, batch: Batch, factors: Mapping[int, Tensor], choices: Sequence[Any]
    ) -> Metrics:
        """The compiled step's result stands, so that a resumed run, which proves again, has the same bits."""
        if not self._variants:
            _log.info("Compiling the update. That takes about a minute, or less if it has been done before.")
        tensors, device = self._state(), self._policy.device
        start = Snapshot(tensors, device)
        wanted, end = self._step(batch, factors, *choices), Snapshot(tensors, device)
        try:
            start.restore()
            compiled = self._compiled(batch, factors, choices)
            start.restore()
            found = self._run(compiled, batch, factors)
            fault = mismatch(found, wanted, Snapshot(tensors, device), end, start)
        except Exception as error:
            fault = reason_of(error)
        if fault:
            end.restore()
            self._give_up(fault)
            return wanted
        self._variants[kind] = compiled
        return found

    def _compiled(self, batch: Batch, factors: Mapping[int, Tensor], choices: Sequence[Any]) -> Any:
        from torch.fx.experimental.proxy_tensor import make_fx

        def with_gradients(batch: Batch, factors: Mapping[int, Tensor]) -> tuple[Metrics, dict[int, Tensor]]:
            for parameter in self._parameters:
                parameter.grad = None
            metrics = self._step(batch, factors, *choices)
            return metrics, {at: p.grad for at, p in enumerate(self._parameters) if p.grad is not None}

        aten: Any = torch.ops.aten
        rewrites: Any = {
            aten.mm.default: _mm,
            aten.addmm.default: _addmm,
            aten._fused_adamw_.tensor_lr: _adamw,
        }
        trace = make_fx(with_gradients, rewrites)(batch, factors)
        for node in reversed(trace.graph.nodes):
            if getattr(node.target, "namespace", None) == "profiler":
                trace.graph.erase_node(node)
        trace.recompile()
        options: dict[str, Any] = {
            "cpp_wrapper": True,
            "fallback_random": True,
            # It would put each bias back into its product.
            "pattern_matcher": False,
            # The trace has no branch, and `__call__` chooses by shape.
            "guard_filter_fn": lambda guards: [False] * len(guards),
        }
        return torch.compile(trace, dynamic=False, fullgraph=True, options=options)

    def _give_up(self, cause: str) -> None:
        if "compile" not in self._dropped:
            self._dropped.add("compile")
            warn_of_dropped(["compile"], cause)


@contextmanager
def _deterministic() -> Iterator[None]:
    """Otherwise threads add up an embedding's gradient in an order of chance."""
    settings: Any = torch.utils.deterministic
    was_on, filled = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    settings.fill_uninitialized_memory = False
    if not was_on:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = filled
        if not was_on:
            torch.use_deterministic_algorithms(False)


def _mm(left: Tensor, right: Tensor) -> Tensor:
    """A product with a vector becomes a loop, which joins those before and after it."""
    if left.shape[1] == 1:
        return left * right
    return (left * right.T).sum(1, keepdim=True) if right.shape[1] == 1 else NotImplemented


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
