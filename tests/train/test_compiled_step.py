"""Whole steps as one function. The quick tests run the trace as it is, and the slow ones compile it."""

import copy

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import dingen
from dingen.models.layers import Dropout
from dingen.modes.assembly import assemble
from dingen.modes.launch import plan
from dingen.train.execution import Execution
from dingen.train.learner import Learner
from dingen.utils.system import onednn
from dingen.utils.system.compiled import Compiled
from tests.support.files import metrics, same_weights
from tests.support.policies import small_config
from tests.support.toy import build_policy, toy_config

COMPILED = {"pipeline.compile": True}
TRACEABLE = [name for name in dingen.POLICY_REGISTRY.names() if name != "grpo"]
QUICK = "td3bc", "prompt_dt"
INDUCTOR = "torch._inductor.standalone_compile"


def losses(result):
    return [line["loss"] for line in metrics(result.run_dir)]


@pytest.fixture
def traces(monkeypatch):
    """How often each trace has been run."""
    counts = {}

    def uncompiled(trace, *_, **__):
        def run(*arguments):
            counts[trace] = counts.get(trace, 0) + 1
            return trace(*arguments)

        return run

    monkeypatch.setattr(INDUCTOR, uncompiled)
    return counts


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TRACEABLE]
)
def test_a_trace_of_the_step_changes_no_loss(name, traces, caplog):
    usual = losses(dingen.serial_pipeline(small_config(name)))
    assert not traces
    assert losses(dingen.serial_pipeline(small_config(name), overrides=COMPILED)) == pytest.approx(
        usual, rel=2e-3, abs=1e-4
    )
    assert max(traces.values()) > 1
    assert "goes on without" not in caplog.text


@pytest.fixture
def onednn_shapes(monkeypatch):
    """Those of the products that traces give to oneDNN, on any processor."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    shapes, product = [], onednn.product
    monkeypatch.setattr(onednn, "beats_blas", lambda: True)
    monkeypatch.setattr(
        onednn, "product", lambda left, right: shapes.append(left.shape) or product(left, right)
    )
    return shapes


LAYOUTS = {
    "rows": torch.clone,
    "columns": lambda matrix: matrix.T.contiguous().T,
    "gaps": lambda matrix: matrix.repeat_interleave(2, 1)[:, ::2],
    "one row": lambda matrix: matrix[:1].expand_as(matrix),
}


@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize("right_layout", LAYOUTS)
def test_onednn_multiplies_any_layout(left_layout, right_layout, onednn_shapes):
    left, right = LAYOUTS[left_layout](torch.randn(30, 70)), LAYOUTS[right_layout](torch.randn(70, 50))
    wanted = left.double().numpy() @ right.double().numpy()
    np.testing.assert_allclose(onednn.product(left, right), wanted, atol=1e-4)


def test_a_gradient_penalty_keeps_its_gradient_through_onednn(traces, onednn_shapes):
    weight = (torch.randn(256, 256) / 16).requires_grad_()

    @torch.enable_grad()
    def gradient(inputs):
        inputs = inputs.detach().requires_grad_()
        (slope,) = torch.autograd.grad((inputs @ weight).square().sum() / 2, inputs, create_graph=True)
        return torch.autograd.grad(slope.sum(), weight)[0]

    inputs, ones = torch.randn(128, 256), torch.ones(128, 256)
    found = Compiled(gradient, pytest.fail, None)(inputs)
    # The slope is x W Wᵀ.
    torch.testing.assert_close(found, (inputs.T @ ones + ones.T @ inputs) @ weight, atol=1e-3, rtol=1e-4)
    assert len(onednn_shapes) == 5


def stepped(execution, steps=6):
    torch.manual_seed(0)
    policy = build_policy("bc", learn={"weight_decay": 0.5, "learning_rate": 0.01, "schedule": "linear"})
    learner = Learner(policy, *policy.stages(), 10, execution)
    for done in range(steps):
        learner.step({"observations": torch.randn(8, 2), "actions": torch.randn(8, 1)}, done)
    return policy, learner


def test_its_adamw_is_torchs_and_hooks_still_see_gradients(traces):
    (policy, learner), (plain, plain_learner) = stepped(Execution(compile_steps=True)), stepped(Execution())
    assert list(traces.values()) == [5]
    torch.testing.assert_close(policy.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(learner.state_dict(), plain_learner.state_dict())
    torch.testing.assert_close([p.grad for p in policy.parameters()], [p.grad for p in plain.parameters()])


def test_dropout_draws_in_a_trace_what_it_draws_outside(traces):
    dropout, failures = Dropout(0.5), []
    compiled = Compiled(lambda inputs: dropout(inputs), failures.append, None)
    for seed in range(2):
        torch.manual_seed(seed)
        found = compiled(torch.ones(64))
        torch.manual_seed(seed)
        assert torch.equal(found, dropout(torch.ones(64)))
    assert (failures, list(traces.values())) == ([], [2])


def test_a_copy_computes_with_its_own_weights(traces):
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.quickly = Compiled(layer.forward, pytest.fail, None)
    layer.quickly(torch.ones(1))
    other = copy.deepcopy(layer)
    other.weight.fill_(3.0)
    assert other.quickly(torch.ones(1)).item() == 3.0


@pytest.mark.slow
def test_other_weights_find_the_code_in_the_cache():
    for weight in (2.0, 3.0):
        counters.clear()
        held = torch.full((4,), weight)
        assert Compiled(held.mul, pytest.fail, None)(torch.ones(4)).tolist() == [weight] * 4
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize("name", ["metadiffuser", pytest.param("diffuser", marks=pytest.mark.slow)])
def test_a_compiled_planner_acts_as_the_plain_one_on_each_new_task(name, traces, caplog):
    config = small_config(name, diffusion={"sampling_steps": 2})
    plain, compiled = map(dingen.load_policy, [dingen.serial_pipeline(config).run_dir] * 2)
    compiled.compile()
    for seed in range(2):
        for policy in (plain, compiled):
            policy.reset([], seed=seed)
        for step in range(3):
            seen = np.array([0.1 * step, 0.0]), -0.5 * seed
            assert compiled.act(*seen) == pytest.approx(plain.act(*seen), abs=1e-4)
    assert (list(traces.values()), "without compilation" in caplog.text) == ([6], False)


def test_the_first_iterations_can_be_left_plain(traces):
    stepped(Execution(compile_steps=True, plain_iterations=4))
    assert list(traces.values()) == [2]


def twice(trace, *_, **__):
    return lambda *arguments: (trace(*arguments), trace(*arguments))[0]


def failing(trace, *_, **__):
    def run(*arguments):
        trace(*arguments)
        raise RuntimeError("No working C++ compiler found")

    return run


@pytest.mark.parametrize(("compiler", "words"), [(twice, "left other weights"), (failing, "C++ compiler")])
def test_a_faulty_compiler_costs_one_warning_and_leaves_the_plain_weights(
    compiler, words, monkeypatch, caplog
):
    monkeypatch.setattr(INDUCTOR, compiler)
    found, wanted = (stepped(Execution(compile_steps=on))[0].state_dict() for on in (True, False))
    torch.testing.assert_close(found, wanted)
    assert (caplog.text.count("goes on without compilation"), words in caplog.text) == (1, True)


def test_a_wrong_gradient_is_found_though_momentum_hides_it_from_the_weights(monkeypatch, caplog):
    def skewed(trace, *_, **__):
        def run(*arguments):
            *others, gradient = trace(*arguments)
            return [*others, 1.1 * gradient]

        return run

    monkeypatch.setattr(INDUCTOR, skewed)
    stepped(Execution(compile_steps=True))
    assert "gave other results" in caplog.text


def test_a_hook_that_changes_the_config_is_obeyed(traces, caplog):
    policy, learner = stepped(Execution(compile_steps=True))
    policy.config.learn.learning_rate, before = 1e-12, [p.clone() for p in policy.parameters()]
    learner.step({"observations": torch.randn(8, 2), "actions": torch.randn(8, 1)}, 6)
    torch.testing.assert_close(list(policy.parameters()), before)
    assert "config has been changed" in caplog.text


def test_a_hook_that_may_change_the_policy_rules_a_trace_out():
    def execution(hook):
        job = plan("serial_pipeline", toy_config(), [], COMPILED | {f"hooks.{hook}": {}}, None, False)[0]
        return assemble(job.config, to_train=True).execution

    assert [execution(hook).compile_steps for hook in ("counter", "mishap", "evaluate")] == [
        False,
        True,
        True,
    ]


def test_batches_of_ever_new_sizes_are_not_each_compiled(traces, caplog):
    _, learner = stepped(Execution(compile_steps=True), steps=1)
    for size in range(1, 11):
        learner.step({"observations": torch.randn(size, 2), "actions": torch.randn(size, 1)}, 1)
    assert (len(traces), caplog.text.count("keep changing shape")) == (8, 1)


@pytest.mark.slow
def test_a_compiled_run_follows_the_usual_one_and_resumes_to_the_same_bits(train, caplog):
    """The whole run has bursts, and the hook leaves the cut one single steps."""
    settings = COMPILED | {"pipeline.threads": 2, "policy.learn.batch_size": 700, "policy.model.dropout": 0.1}
    whole = train("whole", settings)
    assert losses(whole) == pytest.approx(
        losses(train("usual", settings | {"pipeline.compile": False})), rel=1e-3
    )
    with pytest.raises(KeyboardInterrupt):
        train("cut", settings | {"hooks": {"mishap": {"at": 7}}})
    assert same_weights(whole.run_dir, train("cut", settings | {"hooks": None}, resume=True).run_dir)
    assert "goes on without" not in caplog.text


@pytest.mark.slow
def test_a_run_through_onednn_resumes_to_the_same_bits(train, onednn_shapes, caplog):
    wide = {"policy.learn.batch_size": 700, "policy.model.width": 64}
    settings = COMPILED | wide | {"pipeline.threads": 2}
    whole = train("whole", settings)
    with pytest.raises(KeyboardInterrupt):
        train("cut", settings | {"hooks": {"mishap": {"at": 7}}})
    assert same_weights(whole.run_dir, train("cut", settings | {"hooks": None}, resume=True).run_dir)
    assert onednn_shapes
    assert "goes on without" not in caplog.text


@pytest.mark.slow
def test_the_main_job_compiles_to_the_right_gradients(caplog):
    """Its shapes meet a fault in torch's fusion of loops."""
    few = {"dataset.episodes_per_task": 1, "evaluator.episodes_per_task": 1, "pipeline.train_iter": 3}
    with caplog.at_level("INFO", "dingen"):
        dingen.serial_pipeline("cheetah_vel_prompt_dt", overrides=COMPILED | few)
    assert "Compiling" in caplog.text
    assert "goes on without" not in caplog.text
