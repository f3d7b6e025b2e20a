"""Environments in subprocesses, when things go wrong."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support.files import stored_result
from tests.support.online import counting_config
from tests.support.processes import children_of, is_running, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
RUN = "-m", "serial_pipeline", "-c", "config.json", "--run-dir", "run", "-o", "collector.workers=1"
OWN_ENV = """
import gymnasium, dingen

class Own(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    def reset(self, **_):
        return self.action_space.low, {}
    def step(self, action):
        print("noise on stdout")
        return action, 1.0, False, False, {}

gymnasium.register("Own-v0", Own, max_episode_steps=3)
main_config = dict(
    env=dict(type="gym", id="Own-v0"),
    policy=dict(type="ppo"),
    collector=dict(env_num=1, rollout_length=4, workers=1),
    pipeline=dict(train_iter=1),
)
if __name__ == "__main__":
    dingen.serial_pipeline(main_config, run_dir="run")
"""


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("raise", "Env worker 0 failed: RuntimeError: the simulator broke ("),
        ("kill", "Env worker 0 was ended by SIGKILL"),
        ("hang", "has not answered for 2 s. If it is only slow, raise collector.worker_timeout"),
    ],
)
def test_a_worker_that_fails_ends_the_run_with_its_error_and_a_checkpoint(mishap, message, cli):
    Path("config.json").write_text(json.dumps(counting_config(mishap=mishap, after=20)))
    before = children_of(os.getpid())
    outcome = cli(*RUN, "-o", f"collector.worker_timeout={2 if mishap == 'hang' else 60}")
    assert (outcome.exit_code, message in outcome.stderr, "Traceback" in outcome.stderr) == (1, True, False)
    assert (stored_result(Path("run"))["status"], os.listdir("run/ckpt")) == ("failed", ["iter_000000002"])
    assert set(children_of(os.getpid())) <= set(before)


def test_a_hung_worker_does_not_outlive_a_killed_run(python):
    Path("config.json").write_text(json.dumps(counting_config(mishap="hang", after=20, marker="hung")))
    with python("-m", "dingen", *RUN, wait=False) as run:
        try:
            wait_for(Path("hung").exists)
            (worker,) = children_of(run.pid)
            assert is_running(worker)
        finally:
            run.send_signal(signal.SIGKILL)
    wait_for(lambda: not is_running(worker), 10)


@pytest.mark.parametrize("as_script", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_env_from_a_config_file_or_a_script_reaches_the_workers(as_script, python):
    Path("own.py").write_text(OWN_ENV)
    command = "-m", "dingen", "-m", "serial_pipeline", "--run-dir", "run", "-c"
    outcome = python(*() if as_script else command, "own.py")
    assert outcome.returncode == 0, outcome.stderr
    assert stored_result(Path("run"))["score"] == 3
