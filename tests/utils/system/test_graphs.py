"""CUDA graphs, with stand-ins for what needs a GPU."""

import gc
import itertools
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from dingen.utils.system import capture, graphs
from dingen.utils.system.graphs import WARM_UP_CALLS, Graphed, weakly
from dingen.utils.system.snapshots import Snapshot
from tests.support.graphs import rerun

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CALLS = WARM_UP_CALLS + 4


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        self.adam = torch.optim.Adam(self.network.parameters())
        self.graphed = Graphed(weakly(self.step), "It", weakly(self.state))

    def step(self, rows):
        self.adam.zero_grad()
        loss = self.network(rows).square().mean()
        loss.backward()
        self.adam.step()
        return loss.detach()

    def state(self):
        moments = [value for state in self.adam.state.values() for value in state.values()]
        return [*self.network.parameters(), *moments]

    def history(self, step):
        losses = [step(torch.randn(4, 3)).item() for _ in range(CALLS)]
        return losses, [tensor.tolist() for tensor in self.state()], torch.rand(1).item()


def plain_history():
    trainer = Trainer()
    return trainer.history(trainer.step)


def test_a_proved_graph_is_replayed_and_the_proof_leaves_no_trace(monkeypatch, caplog):
    replays = []
    monkeypatch.setattr(graphs, "capture", rerun(lambda _: replays.append(1)))
    trainer = Trainer()
    assert trainer.history(trainer.graphed) == plain_history()
    assert (len(replays), caplog.text) == (CALLS - WARM_UP_CALLS, "")


def crash(*_):
    raise RuntimeError("launch failed\nand much more")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda _, loss: loss.mul_(1.1), "it gave other results"),
        (lambda *_: torch.rand(1), "it drew other random numbers"),
        (lambda trainer, _: trainer.network[0].weight.data.add_(1e-3), "it left other weights"),
        (lambda trainer, _: trainer.state()[-1].fill_(torch.nan), "it left other weights"),
        (lambda trainer, _: trainer.state()[4].sub_(1), "it left other weights"),
        (crash, "(launch failed)"),
    ],
)
def test_a_faulty_graph_costs_one_warning_and_changes_no_bit(fault, words, monkeypatch, caplog):
    trainer = Trainer()
    monkeypatch.setattr(graphs, "capture", rerun(lambda outputs: fault(trainer, outputs)))
    assert trainer.history(trainer.graphed) == plain_history()
    assert len(caplog.messages) == 1
    assert words in caplog.text


def test_state_that_is_replaced_is_never_captured(monkeypatch, caplog):
    held = [torch.zeros(1)]

    def add(amount):
        held[0] = held[0] + amount

    monkeypatch.setattr(graphs, "capture", crash)
    graphed = Graphed(add, "It", lambda: held)
    for _ in range(CALLS):
        graphed(torch.ones(1))
    assert held[0].item() == CALLS
    assert "in place" in caplog.text


@pytest.mark.parametrize(("flipped", "agrees"), [(0, True), (1, False)])
def test_only_a_small_tensor_may_step_by_chance(flipped, agrees):
    def snapshot(*values):
        return Snapshot(
            [torch.full((size,), value) for size, value in zip((8, 800), values, strict=True)], CPU
        )

    steps = [-1e-3 if index == flipped else 1.01e-3 for index in range(2)]
    assert snapshot(*steps).moved_like(snapshot(1e-3, 1e-3), snapshot(0.0, 0.0)) is agrees


def test_the_warm_up_and_the_capture_see_the_same_contiguous_tensors(monkeypatch):
    seen = set()

    def same(rows):
        seen.add((rows.data_ptr(), rows.stride()))
        return rows

    monkeypatch.setattr(graphs, "capture", rerun())
    graphed = Graphed(same, "It")
    views = [torch.randn(4, 5, 3)[:, 0].T for _ in range(CALLS)]
    assert all(map(torch.equal, [graphed(view) for view in views], views))
    assert [strides for _, strides in seen] == [(4, 1)]


def test_columns_in_another_order_are_not_mixed_up(monkeypatch):
    monkeypatch.setattr(graphs, "capture", rerun())
    graphed = Graphed(lambda batch: batch["a"], "It")
    for _ in range(CALLS):
        graphed({"a": torch.ones(1), "b": torch.zeros(1)})
    assert graphed({"b": torch.zeros(1), "a": torch.ones(1)}).item() == 1


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_graphs_die_at_a_known_moment(ending, monkeypatch):
    made = []

    def watched(work):
        replay, outputs = rerun()(work)
        made.append(weakref.ref(replay))
        return replay, outputs

    monkeypatch.setattr(graphs, "capture", watched)
    trainer = Trainer()
    trainer.history(trainer.graphed)
    assert made[0]() is not None
    if ending == "close":
        trainer.graphed.close()
        trainer.history(trainer.graphed)
    else:
        del trainer
    assert [reference() for reference in made] == [None]


def test_no_two_get_one_stream_of_torchs_pool(monkeypatch):
    pool = itertools.cycle(range(32))
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: next(pool))
    assert capture.free_stream(GPU, [None, 0, 1, 3]) == 2
    with pytest.raises(RuntimeError, match="every stream"):
        capture.free_stream(GPU, range(32))


def test_each_warms_up_and_captures_on_its_own_stream(monkeypatch):
    current, used = [], {"one": set(), "other": set()}

    @contextmanager
    def working_on(stream):
        current.append(stream)
        yield
        current.pop()

    def noting(name):
        return Graphed(lambda rows: used[name].add(current[-1]) or rows, name)

    monkeypatch.setattr(graphs, "capture", rerun())
    monkeypatch.setattr(graphs, "working_on", working_on)
    monkeypatch.setattr(graphs, "free_stream", lambda _, taken: min({1, 2} - set(taken)))
    both = [noting(name) for name in used]
    for graphed, size, _ in itertools.product(both, (1, 2), range(WARM_UP_CALLS + 1)):
        graphed(torch.ones(size))
    assert used == {"one": {1}, "other": {2}}


@pytest.fixture
def torch_2_9(monkeypatch):
    """Like torch 2.9, it ends neither the generator's part nor the allocator's in a capture that fails."""
    cuda = SimpleNamespace(generator_is_stuck=False, open_pools=set())

    @contextmanager
    def graph(_, pool, stream, capture_error_mode):
        cuda.generator_is_stuck = True
        cuda.open_pools.add(pool)
        try:
            yield
        except RuntimeError:
            raise RuntimeError("operation failed due to a previous error during capture") from None
        cuda.generator_is_stuck = False
        cuda.open_pools.remove(pool)

    for name, stand_in in {
        "graph": graph,
        "CUDAGraph": lambda: SimpleNamespace(replay=None, reset=lambda: None),
        "graph_pool_handle": object,
        "current_stream": lambda: SimpleNamespace(device=CPU),
        "current_device": lambda: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(
        torch._C, "_cuda_endAllocateToPool", lambda _, pool: cuda.open_pools.remove(pool), raising=False
    )
    monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda *_: None, raising=False)
    return cuda


@pytest.mark.usefixtures("torch_2_9")
def test_nothing_is_collected_during_a_capture():
    assert (capture.capture(gc.isenabled)[1], gc.isenabled()) == (False, True)


def test_a_failed_capture_is_ended_and_its_first_cause_told(torch_2_9, caplog):
    graphed = Graphed(lambda rows: crash() if torch_2_9.generator_is_stuck else rows + 1, "It")
    assert [graphed(torch.ones(1)).item() for _ in range(CALLS)] == [2] * CALLS
    assert (torch_2_9.open_pools, gc.isenabled()) == (set(), True)
    assert "(launch failed)" in caplog.text
