"""Replaying a function of tensors as a CUDA graph, which launches all its kernels at once."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Libraries choose kernels and make workspaces in the first calls, which a graph must not record.
WARM_UP_CALLS = 3
_MOST_GRAPHS = 8

_log = logging.getLogger(__name__)


class Graphed:
    """Calls `function`, through a graph for each set of shapes and plain arguments that keeps coming.

    The function must not read a tensor's value on the host, and must change its state in place.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._calls: dict[object, int] = {}
        self._graphs: dict[object, tuple[Callable[[], None], Any, Any]] = {}
        self._is_given_up = False

    def __call__(self, *arguments: Any) -> Any:
        """Return what the function does. Outputs are copies, which the next call leaves alone."""
        leaves = tree_leaves(arguments)
        key = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key not in self._graphs and not self._record(key, arguments):
            return self._function(*arguments)
        replay, inputs, outputs = self._graphs[key]
        for fixed, given in zip(tree_leaves(inputs), leaves, strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(given)
        replay()
        return tree_map_only(Tensor, Tensor.clone, outputs)

    def _record(self, key: object, arguments: Any) -> bool:
        if self._is_given_up or (key not in self._calls and len(self._calls) >= _MOST_GRAPHS):
            return False
        self._calls[key] = self._calls.get(key, 0) + 1
        if self._calls[key] <= WARM_UP_CALLS:
            return False
        inputs = tree_map_only(Tensor, Tensor.clone, arguments)
        try:
            replay, outputs = capture(lambda: self._function(*inputs))
        except RuntimeError as error:
            self._is_given_up = True
            cause = str(error).strip().partition("\n")[0]
            _log.warning(
                "%s runs without CUDA graphs (%s). pipeline.cuda_graphs=false skips the try.",
                self._name,
                cause,
            )
            return False
        self._graphs[key] = replay, inputs, outputs
        return True


def capture(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """Record the work without doing it. Returns what does it, and the tensors that it will write."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            outputs = work()
    finally:
        # A capture that fails can leave its own stream as the current one.
        torch.cuda.set_stream(stream)
    return graph.replay, outputs
