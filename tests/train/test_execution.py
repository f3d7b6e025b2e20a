"""The settings of the GPU path, as far as they can be tried on a CPU."""

import pytest
import torch

import dingen
from dingen.cluster.world import ALONE, World
from dingen.sources.dataset import data_fits
from dingen.train.execution import Execution, choose_execution
from dingen.utils.system import graphs
from tests.support.files import metrics
from tests.support.toy import build_policy

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: object())

    def run(policy, device=GPU, world=ALONE, **settings):
        return choose_execution(dingen.Pipeline.Config(**settings), policy, device, world)

    return run


@pytest.fixture
def policies():
    return build_policy("dt"), build_policy("iql")


def test_what_auto_chooses(policies, choose):
    dt, iql = policies
    assert choose(dt, CPU, train_iter=10**6) == Execution()
    assert choose(dt, train_iter=10**6) == Execution(ALONE, True, True, True, True, True, True)
    assert (choose(dt).compile, choose(iql).bf16, choose(iql, precision="bf16").bf16) == (False, False, True)
    assert not choose(dt, world=World(0, 2)).graph_updates
    off = dict.fromkeys(("tf32", "fused_optimiser", "compile", "cuda_graphs"), False)
    assert choose(dt, precision="fp32", train_iter=10**6, **off) == Execution(fused_optimiser=False)


def test_an_exemption_turns_auto_off_and_refuses_true(policies, choose):
    policies[0].exemptions = {"meta": "It counts tokens on the host."}
    assert not choose(policies[0]).graph_updates
    with pytest.raises(dingen.UserError, match=r"pipeline\.cuda_graphs .* It counts tokens on the host"):
        choose(policies[0], cuda_graphs=True)


def test_data_stays_on_a_gpu_if_it_takes_half_of_what_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 1000))
    fits = [data_fits(how, size, GPU) for how, size in (("auto", 50), ("auto", 51), (False, 1))]
    assert fits == [True, False, False]


@pytest.mark.parametrize(
    ("value", "words"),
    [("sometimes", "pipeline.cuda_graphs: should be true, false or auto"), (True, "the device is cpu")],
)
def test_a_setting_that_cannot_work_is_named(value, words, train):
    with pytest.raises(dingen.UserError, match=words):
        train(overrides={"pipeline.cuda_graphs": value})


def losses(result):
    return [line["loss"] for line in metrics(result.run_dir)]


def test_bf16_and_the_plain_optimiser_follow_the_usual_run(train):
    usual = losses(train())
    assert losses(train("plain", {"pipeline.fused_optimiser": False})) == pytest.approx(usual, rel=1e-4)
    rounded = losses(train("bf16", {"pipeline.precision": "bf16"}))
    assert rounded != usual
    assert rounded == pytest.approx(usual, rel=0.05)


@pytest.mark.slow
def test_a_compiled_run_follows_the_usual_one(train):
    assert losses(train("compiled", {"pipeline.compile": True})) == pytest.approx(losses(train()), rel=1e-3)


def test_a_graph_is_recorded_once_for_each_shape_and_fed_through_fixed_tensors(monkeypatch):
    recorded = []

    def capture(work):
        recorded.append(outputs := work())
        return lambda: outputs["sum"].copy_(work()["sum"]), outputs

    monkeypatch.setattr(graphs, "capture", capture)
    graphed = graphs.Graphed(lambda batch, times: {"sum": times * batch["x"].sum()}, "It")
    answers = [
        graphed({"x": torch.full((size,), float(n))}, times)
        for n in range(6)
        for size, times in ((1, 1), (2, 1), (2, 5))
    ]
    assert [answer["sum"].item() for answer in answers] == [
        n * factor for n in range(6) for factor in (1, 2, 10)
    ]
    assert len(recorded) == 3


def test_a_capture_that_fails_costs_one_warning_and_changes_no_loss(train, monkeypatch, caplog):
    def capture(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    usual = losses(train())
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr("dingen.modes.assembly.choose_execution", lambda *_: Execution(graph_updates=True))
    assert losses(train("graphs")) == pytest.approx(usual, rel=1e-4)
    assert caplog.text.count("The update runs without CUDA graphs") == 1
