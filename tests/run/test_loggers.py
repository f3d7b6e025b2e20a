"""Loggers, and what is printed where there is no terminal."""

import io
import struct
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

import dingen
from dingen.utils.progress import _FewLines
from tests.support.files import metrics


@pytest.fixture
def calls():
    seen = []

    @dingen.LOGGER_REGISTRY.register("tracker")
    class Tracker(dingen.Logger):
        class Config(dingen.Logger.Config):
            fails_at: int = 0

        def open(self, run_dir, run_config, train_iter):
            seen.append((run_dir.name, run_config["exp_name"], train_iter))

        def write(self, line):
            if line["train_iter"] == self.config.fails_at:
                raise ConnectionError("the server is down")
            seen.append(line)

        def close(self):
            seen.append("closed")

    return seen


def test_a_plugins_tracker_gets_every_line_and_hears_of_a_resume(calls, train):
    overrides = {"loggers": {"tracker": {}, "tensorboard": {"enabled": False}}}
    train(overrides=overrides)
    run_dir = train(overrides=overrides, train_iter=16, resume=True).run_dir
    *first, last = metrics(run_dir)
    assert calls == [("run", "toy", 0), *first, "closed", ("run", "toy", 12), last, "closed"]
    assert not (run_dir / "tb").exists()


def test_a_tracker_that_fails_costs_a_warning_and_not_the_run(calls, train, caplog):
    result = train(overrides={"loggers.tracker.fails_at": 8})
    assert (result.status, len(metrics(result.run_dir)), calls[2:]) == ("finished", 3, ["closed"])
    assert caplog.text.count("The logger 'tracker' failed (ConnectionError: the server is down)") == 1


def test_a_misspelt_logger_is_named(train):
    with pytest.raises(dingen.UserError, match="Did you mean 'tensorboard'"):
        train(overrides={"loggers.tensorbord": {}})


def test_tensorboards_events_hold_the_losses(train):
    run_dir = train().run_dir
    (content,), losses = [file.read_bytes() for file in (run_dir / "tb").glob("events.out.tfevents.*")], {}
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        losses.update((event.step, own.simple_value) for own in event.summary.value if own.tag == "loss")
    assert losses == pytest.approx({line["train_iter"]: line["loss"] for line in metrics(run_dir)})


def test_with_no_terminal_the_output_is_plain(cli, toy_file):
    errors = cli("-m", "serial_pipeline", "-c", toy_file, "--run-dir", Path("run")).stderr
    assert errors.replace("\n", "").isprintable()
    assert "|" not in errors
    assert errors.splitlines()[-1].startswith("Training: 100% (12/12)")


def test_a_week_of_progress_takes_a_few_hundred_lines(monkeypatch):
    now, stream = [0], io.StringIO()
    monkeypatch.setattr("dingen.utils.progress.time.monotonic", lambda: now[0])
    lines = _FewLines(stream)
    for now[0] in range(0, 7 * 24 * 3600, 5):
        lines.write(f"\r{now[0]}")
    assert stream.getvalue().split()[:3] == ["15", "30", "45"]
    assert 300 < stream.getvalue().count("\n") < 400
