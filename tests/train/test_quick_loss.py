"""bf16 and compilation must prove themselves, and cannot cost a run."""

import pytest
import torch
from torch import nn

import dingen
from dingen.train.execution import Execution
from dingen.train.gradients import Gradients
from tests.support.files import metrics
from tests.support.toy import toy_family

# A divided batch has its losses compiled, and not its whole step.
DIVIDED = {"policy.learn.micro_batch_size": 16}
COMPILED = DIVIDED | {"pipeline.compile": True}


def losses(result):
    return [line["loss"] for line in metrics(result.run_dir)]


def raising(after=0):
    def compiler(loss, **_):
        calls = iter(range(after))

        def compiled(batch):
            if next(calls, None) is None:
                raise RuntimeError("InvalidCxxCompiler: No working C++ compiler found\n\nSet TORCH_LOGS")
            return loss(batch)

        return compiled

    return compiler


def scaling(factor):
    def compiler(loss, **_):
        return lambda batch: dingen.Loss(factor * (found := loss(batch)).total, found.count, found.metrics)

    return compiler


def unsupported(*_, **__):
    raise RuntimeError("torch.compile is not supported on this Python")


@pytest.mark.parametrize(
    ("compiler", "words"),
    [
        (raising(), "(InvalidCxxCompiler: No working C++ compiler found)"),
        (unsupported, "not supported on this Python"),
        (scaling(float("nan")), "is not that of the plain path"),
        (scaling(10.0), "is 900% off that of the plain path"),
    ],
)
def test_faulty_compilation_costs_one_warning_and_changes_no_loss(
    compiler, words, train, monkeypatch, caplog
):
    usual = losses(train(overrides=DIVIDED))
    monkeypatch.setattr(torch, "compile", compiler)
    assert losses(train("compiled", COMPILED)) == usual
    assert caplog.text.count("goes on without compilation") == 1
    assert words in caplog.text


def test_a_failure_after_the_proof_costs_one_warning(train, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", raising(after=8))
    assert train(overrides=COMPILED).train_iter == 12
    assert caplog.text.count("goes on without compilation") == 1


def test_the_proof_leaves_no_trace(train, monkeypatch, caplog):
    usual = losses(train(overrides=DIVIDED))
    monkeypatch.setattr(torch, "compile", scaling(1.0))
    assert losses(train("compiled", COMPILED)) == usual
    assert "goes on without" not in caplog.text


class Line(dingen.Policy):
    """Its loss is `measure` of a linear layer's output, after a batch norm that counts its batches."""

    def __init__(self, measure):
        super().__init__(dingen.Policy.Config(), toy_family().spec)
        self.norm, self.layer, self.measure = nn.BatchNorm1d(8), nn.Linear(8, 8), measure
        self.register_buffer("calls", torch.tensor(0))
        self.batch = {"x": torch.randn(32, 8)}

    def loss(self, batch):
        self.calls = self.calls + 1
        return dingen.Loss.mean(self.measure(self.layer(self.norm(batch["x"]))).float())

    def gradient(self, execution):
        Gradients(self, *self.updates(), execution)(self.batch)
        return self.layer.weight.grad


def test_bf16_that_rounds_the_signal_away_is_dropped_for_every_update(caplog):
    policy, execution = Line(lambda outputs: ((outputs + 1000) - 1000).square()), Execution(bf16=True)
    plain = policy.gradient(Execution())
    assert all(torch.equal(policy.gradient(execution), plain) for _ in range(2))
    assert caplog.text.count("goes on without bf16") == 1
    assert policy.norm.num_batches_tracked == policy.calls == 3


def test_bf16_that_only_draws_other_noise_is_kept():
    def noisy(outputs):
        if outputs.dtype == torch.bfloat16:
            torch.rand(3)
        return (outputs - 5 * torch.randn(outputs.shape)).square()

    Line(noisy).gradient(execution := Execution(bf16=True))
    assert not execution.dropped


def test_a_batch_that_fits_only_under_bf16_keeps_it():
    def large(outputs):
        if outputs.dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return outputs.square()

    assert Line(large).gradient(execution := Execution(bf16=True)).any()
    assert not execution.dropped


def test_a_fault_of_the_loss_is_not_blamed_on_a_setting(caplog):
    with pytest.raises(ZeroDivisionError):
        Line(lambda _: 1 / 0).gradient(execution := Execution(bf16=True))
    assert (execution.dropped, caplog.text) == (set(), "")


@pytest.mark.slow
def test_a_run_with_no_compiler_finishes(python, toy_file, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/nonexistent/g++")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    outcome = python("-m", "dingen", "-m", "serial_pipeline", "-c", toy_file, "-o", "pipeline.compile=true")
    assert (outcome.returncode, outcome.stderr.count("goes on without compilation")) == (0, 1), outcome.stderr
    assert "Traceback" not in outcome.stderr
