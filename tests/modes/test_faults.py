"""Hard kills, a disk that is really full, and long runs."""

import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import dingen
from dingen.run.metrics import Meter
from tests.support.files import metrics, same_weights
from tests.support.toy import toy_config

COMMAND = "-m", "dingen", "-m", "serial_pipeline", "-c", "config.json", "--run-dir"


def steps_logged():
    path = Path("killed/metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def freeze_during_a_save(process):
    while process.poll() is None:
        if any(Path("killed/ckpt").glob(".partial-*")):
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if any(Path("killed/ckpt").glob(".partial-*")):
                return
            process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_at_random_moments_change_no_weight_and_no_line(kills, python):
    config = toy_config() | {
        "policy": {"type": "metadiffuser", "learn": {"ema_decay": 0.9, "schedule": "cosine"}}
    }
    config["pipeline"] |= {
        "train_iter": 60 * kills + 60,
        "save_freq": 7,
        "log_freq": 3,
        "eval_freq": 50,
        "threads": 1,
    }
    Path("config.json").write_text(json.dumps(config))
    rng, during_a_save = random.Random(0), 0
    for number in range(kills):
        goal = steps_logged() + rng.randint(1, 12)
        process = python(*COMMAND, "killed", "--resume", wait=False)
        while process.poll() is None and steps_logged() < goal:
            time.sleep(0.002)
        if number % 2 == 0:
            freeze_during_a_save(process)
        time.sleep(number % 2 * rng.uniform(0, 0.05))
        process.kill()
        assert process.wait() == -9, process.communicate()[1]
        during_a_save += any(Path("killed/ckpt").glob(".partial-*"))
    assert during_a_save >= kills / 2
    assert python(*COMMAND, "killed", "--resume").returncode == 0
    whole = dingen.serial_pipeline("config.json")
    assert same_weights("killed", whole.run_dir)
    assert metrics(Path("killed")) == metrics(whole.run_dir)
    assert list(Path("killed").rglob(".partial-*")) == []


def test_a_disk_that_fills_during_a_save():
    isolated = ["unshare", "--mount", "--map-root-user"]
    if (
        sys.platform != "linux"
        or subprocess.run([*isolated, "true"], capture_output=True, check=False).returncode
    ):
        pytest.skip("needs a mount namespace of its own")
    Path("config.json").write_text(json.dumps(toy_config() | {"policy": {"type": "bc"}}))
    Path("small").mkdir()
    # One checkpoint takes about 220 kB.
    steps = 'mount -t tmpfs -o size=380k none small && "$@" small/run; s=$?; cp -r small/run copy; exit $s'
    command = [*isolated, "bash", "-c", steps, "--", sys.executable, *COMMAND]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (outcome.returncode, "Traceback" in outcome.stderr) == (1, False), outcome.stderr
    assert re.search(
        r"Cannot write the checkpoint .*iter_0+12: .*No space left.* iter_0+6 is intact", outcome.stderr
    )
    resumed = dingen.serial_pipeline(run_dir="copy", resume=True)
    assert same_weights(resumed.run_dir, dingen.serial_pipeline("config.json").run_dir)


def test_the_first_loss_to_fail_is_named_with_its_step():
    meter = Meter()
    for train_iter, critic, actor in ((7, 1.0, 2.0), (8, torch.inf, torch.nan), (9, torch.nan, torch.nan)):
        for name, value in {"loss": critic + actor, "critic/loss": critic, "actor/loss": actor}.items():
            meter.add(train_iter, name, torch.tensor(value))
    with pytest.raises(dingen.TrainingError, match="The critic loss became inf at iteration 8"):
        meter.take_means()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "usual"), [("pendulum_bc", 2000), ("point_robot_prompt_dt", 3000)])
def test_ten_times_the_usual_updates_take_no_more_memory_or_checkpoints(name, usual):
    resident = []

    @dingen.HOOK_REGISTRY.register("weigh")
    class Weigh(dingen.Hook):
        def after_step(self, training):
            if training.due(usual):
                resident.append(
                    int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6
                )

    result = dingen.serial_pipeline(name, overrides={"hooks.weigh": {}}, train_iter=10 * usual)
    print(name, "MB:", [round(size) for size in resident])
    assert max(resident) < resident[0] + 20
    assert len(list((result.run_dir / "ckpt").iterdir())) == 3
