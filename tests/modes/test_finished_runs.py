"""A finished run keeps its result, and its own settings rule when it is scored or resumed."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dingen
from dingen.run.folder import RunFolder
from tests.support.files import metrics, snapshot, stored_result, untimed_metrics
from tests.support.logs import episodes, flat, write
from tests.support.toy import toy_config

WITH_CODE = """
import os, dingen
from tests.support.toy import toy_config

@dingen.POLICY_REGISTRY.register("mine")
class Mine(dingen.POLICY_REGISTRY.get("bc")):
    def decide(self, observations):
        if os.environ.get("CRASH") and self.updated:
            os._exit(9)
        return super().decide(observations)

    updated = False

    def loss(self, batch):
        self.updated = True
        print("a line for the reader")
        return super().loss(batch)

main_config = toy_config() | {"policy": {"type": "mine"}}
"""
TRAIN = "-m", "serial_pipeline", "-c", "mine.py", "--run-dir", "run"
LOGS = {"env": {"type": "logs"}, "dataset": {"path": "log.npz"}, "policy": {"type": "bc"}}


@pytest.fixture(autouse=True)
def config_with_code():
    Path("mine.py").write_text(WITH_CODE)


@pytest.mark.parametrize("column", ["observations", "actions", "terminals"])
def test_a_run_is_not_resumed_on_other_steps_with_equal_rewards(column):
    arrays = flat(episodes([4] * 10, [True] * 10), "next_observations")
    write("log.npz", arrays)
    dingen.serial_pipeline(LOGS, run_dir="run", train_iter=2)
    swapped = {"terminals": arrays["timeouts"], "timeouts": arrays["terminals"]}
    write("log.npz", arrays | (swapped if column == "terminals" else {column: arrays[column][::-1]}))
    with pytest.raises(dingen.UserError, match="The training data is not what"):
        dingen.serial_pipeline(run_dir="run", resume=True, train_iter=4)


def test_a_finished_run_refuses_what_it_would_ignore_and_is_never_overwritten(train, cli):
    score = train().score
    resume = "-m", "serial_pipeline", "--resume", "--run-dir", "run"
    for has_checkpoints in (True, False):
        before = snapshot(Path("run"))
        refused = cli(*resume, "-o", "evaluator.episodes_per_task=3")
        assert (refused.exit_code, "episodes_per_task was 2 and is now 3" in refused.stderr) == (2, True)
        assert f"{score:.2f}" in cli(*resume, "-o", "pipeline.threads=1").stdout
        if not has_checkpoints:
            assert "Its checkpoints are gone" in cli(*resume, "--train-iter", 20).stderr
        assert snapshot(Path("run")) == before
        shutil.rmtree("run/ckpt", ignore_errors=True)


def test_the_config_only_supplies_code_to_a_run_that_had_overrides(cli):
    cli(*TRAIN, "-o", "policy.model.hidden_sizes=[7]", "-o", "evaluator.episodes_per_task=1")
    again = cli("-m", "eval", *TRAIN[2:])
    assert (again.exit_code, again.stderr) == (0, "")
    assert json.loads(Path("run/eval.jsonl").read_text())["score"] == stored_result(Path("run"))["score"]
    assert cli(*TRAIN, "--resume", "--train-iter", 14).exit_code == 0
    assert RunFolder(Path("run")).read_config()["evaluator"]["episodes_per_task"] == 1
    Path("mine.py").write_text(WITH_CODE + 'main_config["env"]["wall"] = 5')
    assert "To take its env.wall, pass them with -o" in cli("-m", "eval", *TRAIN[2:]).stderr


def test_a_crash_in_the_last_evaluation_costs_no_training(python, cli, monkeypatch):
    never_saving = "-o", "pipeline.save_freq=0"
    with monkeypatch.context() as patch:
        patch.setenv("CRASH", "1")
        assert python("-m", "dingen", *TRAIN, *never_saving).returncode == 9
    resumed = cli(*TRAIN, "--resume")
    assert ("Resuming from iteration 12" in resumed.stderr, "a line for" in resumed.stdout) == (True, False)
    cli(*TRAIN[:-1], "whole", *never_saving)
    assert untimed_metrics(Path("run")) == untimed_metrics(Path("whole"))


def test_a_reader_that_leaves_stops_no_seed():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "dingen", *TRAIN, "-s", "0", "-s", "1"]
    assert subprocess.run(command, stdout=writing, stderr=writing, check=False).returncode == 0
    os.close(writing)
    assert [stored_result(Path(f"run/seed{seed}"))["status"] for seed in (0, 1)] == ["finished"] * 2


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_hang_up_saves_the_run(train):
    @dingen.HOOK_REGISTRY.register("hang_up")
    class HangUp(dingen.Hook):
        def after_step(self, training):
            if training.train_iter == 5:
                signal.raise_signal(signal.SIGHUP)

    earlier = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(KeyboardInterrupt, match="Stopped at iteration 5, and saved"):
            train(overrides={"hooks.hang_up": {}})
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert train("under nohup", {"hooks.hang_up": {}}).status == "finished"
    finally:
        signal.signal(signal.SIGHUP, earlier)


@pytest.mark.slow
def test_the_cell_of_a_killed_grid_saves_and_stops(python):
    Path("toy.json").write_text(json.dumps(toy_config()))
    Path("grid.json").write_text(json.dumps({"configs": ["toy.json"]}))
    words = "-m", "benchmark", "-c", "grid.json", "--run-dir", "grid", "--train-iter", "1e6"
    with python("-m", "dingen", *words, wait=False) as grid:
        try:
            wait_for(lambda: any(Path("grid").rglob("iter_*")))
        finally:
            grid.kill()
    wait_for(lambda: any(Path("grid").rglob("result.json")))
    cell = RunFolder(next(Path("grid").rglob("result.json")).parent)
    cell.wait_until_unclaimed(30)
    with cell.claimed():
        assert (stored_result(cell.path)["status"], bool(metrics(cell.path))) == ("interrupted", True)
