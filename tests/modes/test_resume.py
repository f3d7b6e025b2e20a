import json
import os
import signal
import time
from pathlib import Path

import pytest
import safetensors.torch

import dingen
from dingen.run.folder import RunFolder
from dingen.tasks.control.meta import MetaEvaluator
from tests.support.files import metrics, same_weights, snapshot, stored_result, write_prompt_files

STATEFUL = {
    "policy.model.dropout": 0.1,
    "policy.learn": {"schedule": "cosine", "warmup_iter": 3, "ema_decay": 0.9, "max_grad_norm": 1.0},
    "pipeline.eval_freq": 5,
    "hooks.counter": {},
}


def assert_same_run(first, second):
    assert same_weights(first, second)
    assert metrics(first) == metrics(second)
    assert stored_result(first) | {"wall_seconds": 0} == stored_result(second) | {"wall_seconds": 0}


@pytest.mark.parametrize(("at", "what"), [(1, "SIGINT"), (6, "SIGTERM"), (7, "SIGINT"), (8, "SIGINT")])
def test_a_signal_saves_and_the_resumed_run_has_the_same_bits(train, tmp_path, at, what):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt, match=f"iteration {at}, and saved"):
        train("broken", STATEFUL | {"hooks.mishap": {"at": at, "what": what}})
    result = stored_result(tmp_path / "broken")
    assert (result["status"], result["train_iter"], result["score"]) == ("interrupted", at, None)
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = dingen.serial_pipeline(run_dir="broken", resume=True)
    assert_same_run(resumed.run_dir, train("whole", STATEFUL).run_dir)


@pytest.mark.parametrize("evaluation", [0, 1])
def test_a_signal_during_the_first_or_last_evaluation_does_not_wait_for_it(train, monkeypatch, evaluation):
    whole, evaluate, calls = train("whole"), MetaEvaluator.evaluate, []

    def interrupted(self, policy, seed):
        calls.append("began")
        if calls.count("began") == evaluation + 1:
            os.kill(os.getpid(), signal.SIGINT)
            calls.append("went on")
        return evaluate(self, policy, seed)

    monkeypatch.setattr(MetaEvaluator, "evaluate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train("broken")
    assert "went on" not in calls
    resumed = train("broken", resume=True)
    assert (resumed.initial_score, resumed.score) == (whole.initial_score, whole.score)
    assert same_weights(resumed.run_dir, whole.run_dir)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_a_real_process_is_stopped_and_resumed(python, cli, toy_file, number, status):
    words = [
        "-m",
        "serial_pipeline",
        "-c",
        toy_file,
        "-o",
        "policy.model.dropout=0.1",
        "-o",
        "pipeline.log_freq=1",
    ]
    with python("-m", "dingen", *words, "--run-dir", "broken", "--train-iter", "1e6", wait=False) as process:
        try:
            while process.poll() is None and not list(Path("broken").glob("ckpt/iter_*")):
                time.sleep(0.02)
            process.send_signal(number)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == status
    assert "Traceback" not in errors
    assert ("--resume --run-dir broken" in errors) == (number != signal.SIGKILL)
    end = len(Path("broken/metrics.jsonl").read_text().splitlines()) + 8
    assert cli(*words, "--run-dir", "broken", "--train-iter", end, "--resume").exit_code == 0
    assert cli(*words, "--run-dir", "whole", "--train-iter", end).exit_code == 0
    assert_same_run(Path("broken"), Path("whole"))


def test_a_failing_hook_does_not_cost_the_work_done(train, tmp_path):
    with pytest.raises(RuntimeError, match="the hook broke"):
        train("broken", {"hooks.mishap": {"at": 9, "what": "raise"}})
    assert stored_result(tmp_path / "broken")["status"] == "failed"
    assert (tmp_path / "broken" / "ckpt" / "iter_000000009").is_dir()
    assert_same_run(train("broken", resume=True).run_dir, train("whole").run_dir)


@pytest.mark.parametrize("name", ["policy.safetensors", "learner.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, caplog, name):
    run_dir = train("broken", STATEFUL).run_dir
    file = run_dir / "ckpt" / "iter_000000012" / name
    file.write_bytes(file.read_bytes()[:-2] + b"\x01\x02")
    with (run_dir / "metrics.jsonl").open("a") as log:
        log.write('{"train_iter": 13, "lo')
    train("broken", STATEFUL, resume=True)
    assert "iter_000000006 is used instead" in caplog.text
    assert_same_run(run_dir, train("whole", STATEFUL).run_dir)


def test_a_full_disk_keeps_the_earlier_checkpoint(train, cli, monkeypatch):
    run_dir = train().run_dir
    before = snapshot(run_dir / "ckpt")

    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", full)
    outcome = cli("-m", "serial_pipeline", "--run-dir", run_dir, "--resume", "--train-iter", 20)
    assert outcome.exit_code == 1
    assert "No space left" in outcome.stderr
    assert snapshot(run_dir / "ckpt") == before


def test_a_finished_run_stays_as_it_is_unless_it_is_made_longer(train):
    first = train()
    before = snapshot(first.run_dir)
    assert train(resume=True) == first
    assert snapshot(first.run_dir) == before
    assert_same_run(
        train(resume=True, train_iter=20).run_dir,
        train("whole", {"pipeline.eval_freq": 12}, train_iter=20).run_dir,
    )


def test_resume_with_no_folder_takes_the_newest_run_of_that_name_and_seed(cli, toy_file):
    words = ["-m", "serial_pipeline", "-c", toy_file, "--resume"]
    assert "no run to resume" in cli(*words).stderr
    assert "Resuming from iteration 12" in cli(*words, "--train-iter", 14).stderr
    assert len(list(Path("runs").iterdir())) == 1


def test_resume_of_several_seeds_starts_those_that_had_not_begun(cli, train):
    train("out/seed0")
    assert cli("-m", "serial_pipeline", "--run-dir", "out", "-s", 0, "-s", 1, "--resume").exit_code == 0
    assert same_weights("out/seed1", train("alone", seed=1).run_dir)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"policy.model.width": 8}, r"policy\.model\.width was 16 and is now 8"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"evaluator.split": "validation"}, r"evaluator\.split"),
        ({"dataset.path": "other"}, "training data is not what"),
        ({"pipeline.train_iter": 5}, "needs 12 or more"),
    ],
)
def test_resume_as_another_run_is_refused(train, overrides, words):
    write_prompt_files(Path("other"))
    run_dir = train().run_dir
    before = snapshot(run_dir)
    with pytest.raises(dingen.UserError, match=words):
        train(overrides=overrides, resume=True)
    assert snapshot(run_dir) == before


def test_a_folder_in_use_is_refused(train):
    with RunFolder(train().run_dir).claimed(), pytest.raises(dingen.UserError, match="Another process"):
        train(resume=True, train_iter=20)


def test_a_later_format_is_refused(train):
    run_dir = train().run_dir
    path = run_dir / "ckpt" / "iter_000000012" / "manifest.json"
    manifest = json.loads(path.read_text())
    assert {"config", "versions", "spec"} <= manifest.keys()
    path.write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(dingen.UserError, match=r"format version 2.*Upgrade"):
        dingen.load_policy(run_dir)
