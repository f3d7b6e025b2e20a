"""A function of tensors as one piece of machine code for the CPU, with any gradients and optimiser in it.

`torch.compile` alone leaves autograd and the optimiser in Python, and gains little on a CPU. So a call is
first traced into one graph. A trace, like a CUDA graph, fixes every Python value that it meets.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_flatten

from dingen.errors import reason_of
from dingen.utils.system.rewrites import rewrites
from dingen.utils.system.snapshots import Snapshot, mismatch, results_agree

_MOST_VARIANTS = 8
_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,
    # With torch's own generator, compiled code draws the noise that plain code does.
    "fallback_random": True,
    # It would put each bias back into its product.
    "pattern_matcher": False,
}

_log = logging.getLogger(__name__)


class Compiled:
    """Calls `function` through code that is compiled for each set of shapes and plain arguments.

    Each must first match a plain call: in its results, as `agree` judges them, and in the tensors of `state`,
    which are all that a call may change. After a failure `on_failure` is told why, and every call is plain.
    So it is once the object `settings` has been changed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        on_failure: Callable[[str], object],
        settings: Any,
        state: Callable[[], Sequence[Tensor]] = tuple,
        agree: Callable[[Any, Any], bool] = results_agree,
    ) -> None:
        self._function, self._on_failure, self._state, self._agree = function, on_failure, state, agree
        self._settings = self._first_settings = settings
        self._variants: dict[Any, Callable[..., Any]] | None = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles afresh, since the code is bound to this one's tensors."""
        return vars(self) | {"_variants": None if self._variants is None else {}}

    def __call__(self, *arguments: Any) -> Any:
        """Return what the function does."""
        kind, tensors = _kind_and_tensors(arguments)
        if self._variants and self._settings != self._first_settings:
            self._give_up("the policy's config has been changed")
        if self._variants and kind not in self._variants and len(self._variants) == _MOST_VARIANTS:
            self._give_up("its inputs keep changing shape")
        if self._variants is None:
            return self._function(*arguments)
        if kind in self._variants:
            return _run(self._variants[kind], tensors)
        leaves, nest = tree_flatten(arguments)

        def of_tensors(*given: Tensor) -> Any:
            rest = iter(given)
            return self._function(
                *nest.unflatten([next(rest) if isinstance(x, Tensor) else x for x in leaves])
            )

        return self._compile_and_prove(kind, of_tensors, tensors)

    def in_turn(self, calls: Sequence[Sequence[Any]], turns: Iterable[int]) -> Iterator[Any]:
        """Yield the result of each call whose index `turns` gives. Every check is made before the first."""
        variants, flat = self._variants or {}, [_kind_and_tensors(arguments) for arguments in calls]
        if self._settings != self._first_settings or not all(kind in variants for kind, _ in flat):
            yield from (self(*calls[turn]) for turn in turns)
            return
        ready = [partial(variants[kind], *tensors) for kind, tensors in flat]
        with torch.no_grad(), _deterministic():
            yield from (ready[turn]() for turn in turns)

    def _compile_and_prove(self, kind: Any, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """The compiled call's result stands, so that a resumed run, which proves again, has the same bits."""
        assert self._variants is not None
        if not self._variants:
            self._first_settings = copy.deepcopy(self._settings)
            _log.info("Compiling, which takes about a minute, or less if it has been done before.")
        state, device = self._state(), tensors[0].device
        start = Snapshot(state, device)
        wanted, end = function(*tensors), Snapshot(state, device)
        try:
            start.restore()
            compiled = _compile(function, tensors)
            start.restore()
            found = _run(compiled, tensors)
            fault = mismatch(self._agree(found, wanted), Snapshot(state, device), end, start)
        except Exception as error:
            fault = reason_of(error)
        if fault:
            end.restore()
            self._give_up(fault)
            return wanted
        self._variants[kind] = compiled
        return found

    def _give_up(self, cause: str) -> None:
        self._variants = None
        self._on_failure(cause)


def stop_outer_loop_fusion() -> None:
    """Turn off a pass of torch's compiler for the CPU, which has no option, for the whole process.

    Where a fused loop is also tiled, rows share one buffer (pytorch#185702). That gives a mixture head a
    wrong gradient.
    """
    from torch._inductor.codegen import cpp

    scheduling: Any = cpp.CppScheduling
    scheduling.can_fuse_vertical_outer_loop = lambda *_: False


def _kind_and_tensors(arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
    leaves, nest = tree_flatten(tuple(arguments))
    kind = nest, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return kind, [leaf.contiguous() for leaf in leaves if isinstance(leaf, Tensor)]


def _compile(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """A trace has no branch, so it goes straight to inductor. `torch.compile` would add to every call."""
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves: list[Any] = []
    nests = []

    def flat(*given: Tensor) -> list[Tensor]:
        leaves[:], nest = tree_flatten(function(*given))
        nests.append(nest)
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    trace, held = _with_plain_inputs(make_fx(flat, rewrites())(*tensors))
    stop_outer_loop_fusion()
    with torch.no_grad(), _deterministic():
        code = _inductor.standalone_compile(
            trace,
            [*held, *tensors],
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _OPTIONS},
        )

    def run(*given: Tensor) -> Any:
        found = iter(code(*held, *given))
        return nests[0].unflatten([next(found) if isinstance(leaf, Tensor) else leaf for leaf in leaves])

    return run


def _with_plain_inputs(trace: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """Return a trace that first takes the tensors which this one holds, and those.

    With no weights in it, a trace is found in torch's cache.
    """
    graph, nodes = Graph(), [n for n in trace.graph.nodes if getattr(n.target, "namespace", "") != "profiler"]
    names = dict.fromkeys(str(node.target) for node in nodes if node.op == "get_attr")
    inputs = {name: graph.placeholder(f"held_{index}") for index, name in enumerate(names)}
    copies: dict[Node, Node] = {}
    for node in nodes:
        is_held = node.op == "get_attr"
        copies[node] = inputs[str(node.target)] if is_held else graph.node_copy(node, copies.__getitem__)
        copies[node].meta.clear()
    return GraphModule({}, graph), [attrgetter(name)(trace) for name in names]


def _run(compiled: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
    with torch.no_grad(), _deterministic():
        return compiled(*tensors)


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
