"""Recording work as a CUDA graph, without harm to other graphs or, if it fails, to the process."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.cuda import CUDAGraph, Stream

_STREAMS_IN_POOL = 32
# torch's allocators can go on pointing at a graph whose capture failed. These are empty.
_failed: list[CUDAGraph] = []


def free_stream(device: torch.device, taken: Collection[Stream | None]) -> Stream | None:
    """Return a stream of a GPU that is not taken. torch hands out a few in turn, whoever still has them."""
    if device.type != "cuda":
        return None
    for _ in range(_STREAMS_IN_POOL):
        # Copies of batches and NCCL draw from the pool of the usual priority.
        stream = torch.cuda.Stream(device, priority=-1)
        if not any(other is not None and other == stream for other in taken):
            return stream
    raise RuntimeError("other graphs hold every stream")


@contextmanager
def working_on(stream: Stream | None) -> Iterator[None]:
    """Do the work on this stream, after all that came before it and before all that follows."""
    if stream is None:
        yield
        return
    usual = torch.cuda.current_stream(stream.device)
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        usual.wait_stream(stream)


def capture(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """Record the work on the current stream without doing it.

    Returns what does it, which alone keeps the graph alive, and the tensors that it will write.
    """
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with _recording(graph, pool):
            outputs = work()
    except BaseException:
        _failed.append(graph)
        _repair(graph, pool)
        raise
    return graph.replay, outputs


@contextmanager
def _recording(graph: CUDAGraph, pool: Any = None) -> Iterator[None]:
    # The collector might destroy another graph, which CUDA forbids during a capture (pytorch#161037).
    collects = gc.isenabled()
    gc.disable()
    try:
        # Other threads, such as NCCL's watchdog, may go on calling CUDA.
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
            yield
    finally:
        if collects:
            gc.enable()


def _repair(graph: CUDAGraph, pool: Any) -> None:
    """End what a failed capture leaves open in torch 2.9. Where it is ended already, torch raises."""
    with suppress(RuntimeError):
        graph.reset()
    # Until then the allocator gives no memory back. There is no public way.
    with suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
    # The generator refuses to draw until some capture ends well (pytorch#171263). Giving it a new state
    # would cut it off from the graphs that live.
    with suppress(RuntimeError), _recording(torch.cuda.CUDAGraph()):
        torch.zeros(1, device=torch.cuda.current_stream().device)
