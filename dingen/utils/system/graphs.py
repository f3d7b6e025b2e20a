"""Replaying a function of tensors as a CUDA graph, which launches all its kernels at once."""

import logging
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from dingen.errors import reason_of
from dingen.utils.system.capture import capture, free_stream, working_on
from dingen.utils.system.snapshots import Snapshot, mismatch, results_agree

# Libraries choose kernels and make workspaces in the first calls, which a graph must not record.
WARM_UP_CALLS = 3
_MOST_GRAPHS = 8

_log = logging.getLogger(__name__)
_open: "weakref.WeakSet[Graphed]" = weakref.WeakSet()


@dataclass
class _Graph:
    """One kind of call, with the tensors through which every such call is fed."""

    kind: object
    device: torch.device
    arguments: tuple[Any, ...]
    leaves: list[Any]
    calls: int = 0
    replay: Callable[[], None] | None = None
    outputs: Any = None

    def feed(self, leaves: Sequence[Any]) -> None:
        for fixed, given in zip(self.leaves, leaves, strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(given)


class Graphed:
    """Calls `function`, through a graph for each set of shapes and plain arguments that keeps coming.

    A graph is used only once its first replay has matched the plain call. After a failure or a mismatch,
    every call is plain. The function must not read a tensor's value on the host. If it changes anything,
    it must do so in place, and `state` must return all those tensors, so that the replay can be undone.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        state: Callable[[], Iterable[Tensor]] = tuple,
        on_failure: Callable[[], object] = tuple,
    ) -> None:
        self._function, self._name, self._state, self._on_failure = function, name, state, on_failure
        self._graphs: list[_Graph] = []
        # Graphs of one stream share cuBLAS's workspace, which goes with the first to die (pytorch#193402).
        # So these have a stream to themselves, and die together.
        self._stream: torch.cuda.Stream | None = None
        _open.add(self)

    def __call__(self, *arguments: Any) -> Any:
        """Return what the function does. Outputs are copies, which the next call leaves alone."""
        leaves, nest = tree_flatten(arguments)
        graph = self._graph_for(leaves, nest) if self in _open else None
        if graph is None:
            return self._function(*arguments)
        graph.feed(leaves)
        if graph.replay:
            graph.replay()
            return _copied(graph.outputs)
        graph.calls += 1
        with working_on(self._stream):
            if graph.calls <= WARM_UP_CALLS:
                return _copied(self._function(*graph.arguments))
            return self._call_and_prove(graph, leaves)

    def close(self) -> None:
        """Free the graphs now. Further calls are plain."""
        if self._stream is not None:
            torch.cuda.synchronize(self._stream.device)
        for graph in self._graphs:
            graph.replay = graph.outputs = None
        self._graphs, self._stream = [], None
        _open.discard(self)

    def _graph_for(self, leaves: list[Any], nest: Any) -> _Graph | None:
        forms = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        kind = forms, nest, torch.is_inference_mode_enabled()
        known = next((graph for graph in self._graphs if graph.kind == kind), None)
        if known or len(self._graphs) >= _MOST_GRAPHS:
            return known
        device = next(leaf.device for leaf in leaves if isinstance(leaf, Tensor))
        try:
            if self._stream is None:
                self._stream = free_stream(device, [other._stream for other in _open])
            # The warm-up gets these too, or compiled code would meet new strides inside the capture.
            fixed = [leaf.new_empty(leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        except RuntimeError as error:
            self._give_up(_first_cause(error))
            return None
        self._graphs.append(_Graph(kind, device, nest.unflatten(fixed), fixed))
        return self._graphs[-1]

    def _call_and_prove(self, graph: _Graph, leaves: list[Any]) -> Any:
        """Make the plain call, whose results stand whatever the graph then does."""
        tensors = list(self._state())
        start = Snapshot(tensors, graph.device)
        outputs = _copied(self._function(*graph.arguments))
        if [tensor.data_ptr() for tensor in self._state()] != [tensor.data_ptr() for tensor in tensors]:
            self._give_up("it replaces tensors instead of changing them in place")
            return outputs
        end = Snapshot(tensors, graph.device)
        try:
            replay, graph.outputs = capture(partial(self._function, *graph.arguments))
            graph.replay = replay
            start.restore()
            graph.feed(leaves)
            replay()
            fault = mismatch(
                results_agree(graph.outputs, outputs), Snapshot(tensors, graph.device), end, start
            )
        except Exception as error:
            fault = _first_cause(error)
        finally:
            end.restore()
        if fault:
            self._give_up(fault)
        return outputs

    def _give_up(self, cause: str) -> None:
        self.close()
        self._on_failure()
        _log.warning(
            "%s runs without CUDA graphs (%s). pipeline.cuda_graphs=false skips the try.", self._name, cause
        )


def graphed_for(policy: Any, function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return a function of a policy, as a graph if it `uses_cuda_graphs`. After a failure it does not."""
    if not policy.uses_cuda_graphs:
        return function
    return Graphed(function, name, on_failure=partial(setattr, policy, "uses_cuda_graphs", False))


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method without its hold on its object, which can then own a `Graphed` of it with no cycle."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> Any:
        if (bound := reference()) is None:
            raise ReferenceError("A graph was called after its owner had gone.")
        return bound(*arguments)

    return call


def _copied(outputs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, outputs)


def _first_cause(error: BaseException) -> str:
    """The end of a broken capture raises too, and says only that something went wrong before."""
    while error.__context__ and "previous error during capture" in str(error):
        error = error.__context__
    return reason_of(error)
