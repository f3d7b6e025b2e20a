"""The settings of the GPU path, as far as they can be tried on a CPU."""

import gc
import sys
import weakref
from dataclasses import replace

import pytest
import torch

import dingen
from dingen.cluster.world import ALONE, World
from dingen.modes.launch import plan
from dingen.sources.dataset import data_fits
from dingen.train.execution import Execution, choose_execution
from dingen.train.learner import Learner
from dingen.utils.system import graphs
from tests.support.files import metrics
from tests.support.graphs import rerun
from tests.support.policies import small_config
from tests.support.toy import build_policy

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("dingen.train.execution.find_spec", lambda _: object())

    def run(policy, device=GPU, world=ALONE, train_iter=3000, is_online=False, **settings):
        chosen = choose_execution(dingen.Pipeline.Config(**settings), policy, device, world, is_online)
        return replace(chosen.for_stage(train_iter), compile_from=0)

    return run


@pytest.fixture
def policies():
    return build_policy("dt"), build_policy("iql")


def test_what_auto_chooses(policies, choose):
    dt, iql = policies
    assert choose(dt, CPU, compile=False) == Execution()
    everything = Execution(bf16=True, tf32=True, compile=True, graph_updates=True, graph_plans=True)
    assert choose(dt, train_iter=10**6) == everything
    assert (choose(dt).compile, choose(iql).bf16, choose(iql, precision="bf16").bf16) == (False, False, True)
    assert not choose(dt, world=World(0, 2)).graph_updates
    off = dict.fromkeys(("tf32", "fused_optimiser", "compile", "cuda_graphs"), False)
    assert choose(dt, precision="fp32", train_iter=10**6, **off) == Execution(fused_optimiser=False)


def test_a_gpu_compiles_only_where_that_works_and_repays(choose, monkeypatch):
    small = build_policy("iql", model={"hidden_sizes": [256, 256]}, learn={"batch_size": 256})
    large = build_policy("dt", model={"width": 128, "layers": 3}, learn={"batch_size": 560})
    assert [choose(policy, train_iter=50_000).compile for policy in (small, large)] == [False, True]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert not choose(large, train_iter=10**6).compile


def test_a_cpu_compiles_whole_steps_of_long_runs_where_it_can(policies, choose, monkeypatch):
    def chosen(policy=policies[1], **settings):
        execution = choose(policy, CPU, **{"train_iter": 20_000} | settings)
        return "steps" if execution.compile_steps else "losses" if execution.compile else None

    monkeypatch.setenv("CXX", sys.executable)
    assert (chosen(), chosen(train_iter=19_999), chosen(train_iter=9, compile=True)) == (
        "steps",
        None,
        "steps",
    )
    assert (
        choose(policies[1], CPU).plain_iterations,
        choose(policies[1], CPU, compile=True).plain_iterations,
    ) == (1000, 0)
    foreign = type("Annealed", (type(policies[1]),), {})(policies[1].config, policies[1].spec)
    for case in (
        {"policy": foreign},
        {"world": World(0, 2)},
        {"policy": build_policy("bc", learn={"micro_batch_size": 8})},
    ):
        assert (chosen(**case), chosen(**case, compile=True)) == (None, "losses")
    monkeypatch.setenv("CXX", "/nonexistent/g++")
    assert chosen() is None


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_takes_bf16_only_if_it_has_it_and_for_a_large_update(has_bf16, choose, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16}, raising=False)
    large = {"learn": {"batch_size": 20_000}}
    policies = build_policy("dt", **large), build_policy("dt"), build_policy("iql", **large)
    assert [choose(policy, CPU).bf16 for policy in policies] == [has_bf16, False, False]


def test_tf32_holds_in_updates_alone_and_not_where_a_policy_learns_online(policies, choose):
    policy, seen = policies[1], []
    assert (choose(policy, is_online=True).tf32, choose(policy, is_online=True, tf32=True).tf32) == (
        False,
        True,
    )

    def loss(_):
        seen.append((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        return dingen.Loss.mean(policy.log_std)

    stage = dingen.Stage("only", [dingen.Update("only", loss, [policy.log_std])])
    Learner(policy, stage, 1, Execution(tf32=True)).step({"x": torch.zeros(1)}, 0)
    loss(None)
    assert seen == [(True, True), (False, False)]


def test_the_papers_micro_batches_are_for_a_cpu():
    learn = plan("serial_pipeline", "cheetah_vel_prompt_dt_paper", [], {}, None, False)[0].config.policy.learn
    assert (learn.micro_batch_on(CPU), learn.micro_batch_on(GPU)) == (40, None)
    learn.micro_batch_size = 70
    assert (learn.micro_batch_on(CPU), learn.micro_batch_on(GPU)) == (70, 70)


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
def test_a_run_with_compiled_losses_follows_the_usual_one(train, caplog):
    compiled = train("compiled", {"pipeline.compile": True, "pipeline.fused_optimiser": False})
    assert losses(compiled) == pytest.approx(losses(train()), rel=1e-3)
    assert "goes on without" not in caplog.text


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


@pytest.mark.parametrize(("name", "graph_count"), [("td3bc", 2), ("metadiffuser", 3)])
def test_a_graph_of_the_update_is_proved_and_changes_no_loss(name, graph_count, monkeypatch, caplog):
    """One has targets and a delayed update, and the other two stages, a rarer update and an EMA."""
    captures = []
    monkeypatch.setattr(graphs, "capture", lambda work: captures.append(None) or rerun()(work))
    usual = losses(dingen.serial_pipeline(small_config(name), train_iter=24))
    monkeypatch.setattr("dingen.modes.assembly.choose_execution", lambda *_: Execution(graph_updates=True))
    assert losses(dingen.serial_pipeline(small_config(name), train_iter=24)) == pytest.approx(usual, rel=1e-4)
    assert (len(captures), "without CUDA graphs" in caplog.text) == (graph_count, False)


def test_a_learner_and_its_graphs_die_without_the_collector(policies):
    # The first optimiser of a process imports modules, whose frames hold it.
    Learner(policies[1], *policies[1].stages(), 1)
    learner = Learner(policies[1], *policies[1].stages(), 1, Execution(graph_updates=True))
    alive = weakref.ref(learner)
    gc.disable()
    try:
        del learner
        assert alive() is None
    finally:
        gc.enable()


def test_after_one_failure_a_policy_acts_without_graphs(policies, monkeypatch, caplog):
    policies[0].uses_cuda_graphs = True
    monkeypatch.setattr(graphs, "capture", rerun(after=torch.Tensor.zero_))
    for _evaluation in range(2):
        plan_of = graphs.graphed_for(policies[0], torch.exp, "Planning")
        assert [plan_of(torch.zeros(1)).item() for _ in range(6)] == [1] * 6
    assert caplog.text.count("Planning runs without CUDA graphs") == 1
