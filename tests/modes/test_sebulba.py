"""`-m sebulba_pipeline`, with real actor processes."""

import json
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import dingen
from dingen.utils.system.shared_tensors import Slot
from tests.support.files import metrics, same_weights, stored_result
from tests.support.online import SMALL_DIFFUSION, counting_config
from tests.support.processes import children_of, is_running, wait_for
from tests.support.team import relay_config
from tests.support.toy import toy_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes and memory through /proc")
RUN = "-m", "sebulba_pipeline", "-c", "config.json", "--run-dir", "run"


def write(config, **sebulba):
    config["pipeline"]["sebulba"] = sebulba
    Path("config.json").write_text(json.dumps(config))


def slots_of(pid):
    links = (link for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists())
    return [link for link in links if "dingen-slot" in os.readlink(link)]


@pytest.fixture
def sebulba(cli):
    """Run the mode in this process, and see that it leaves no actor and no shared memory."""

    def run(*words):
        before = children_of(os.getpid())
        outcome = cli(*RUN, *words)
        assert (set(children_of(os.getpid())) - set(before), slots_of("self")) == (set(), [])
        return outcome

    return run


def test_a_slot_passes_tensors_of_any_type_and_grows():
    writer, small = Slot(), {"flags": torch.tensor([True, False, True]), "none": torch.zeros(2, 0)}
    reader = Slot(os.dup(writer.descriptor))
    first = reader.read(writer.write(small))
    large = {"count": torch.tensor(3.0).double(), "rows": torch.arange(9000).view(90, 100).T}
    torch.testing.assert_close((reader.read(writer.write(large)), first), (large, small))
    writer.close()
    reader.close()


def test_lock_step_with_one_actor_is_the_serial_run(sebulba):
    write(relay_config({"memory": True}), actors=1, max_lag=0)
    assert sebulba().exit_code == 0
    assert same_weights("run", dingen.serial_pipeline("config.json").run_dir)


def test_it_learns_from_stale_rollouts_and_logs_the_lag_and_the_waits(sebulba):
    write(relay_config())
    assert sebulba("--train-iter", 20).exit_code == 0
    lines = metrics(Path("run"))
    assert [line["policy_lag"] for line in lines] == [0, 1, *[2] * 18]
    assert {"seconds/actor_wait", "seconds/learner_wait", "steps_per_second"} <= lines[0].keys()
    assert (lines[-1]["env_step"], lines[-1]["score"] > 3.5) == (20 * 128, True)


def test_dppo_runs_by_a_change_of_mode_and_the_run_resumes_in_another(sebulba):
    start = dingen.serial_pipeline(toy_config() | {"policy": {"type": "diffusion_bc", **SMALL_DIFFUSION}})
    policy = {"type": "dppo", "init_from": str(start.run_dir), "loss_form": "pairs", **SMALL_DIFFUSION}
    write(toy_config() | {"policy": policy, "collector": {"env_num": 2, "rollout_length": 4}}, actors=1)
    assert sebulba().exit_code == 0
    assert dingen.serial_pipeline(run_dir="run", resume=True, train_iter=13).env_step == 13 * 32


@pytest.mark.slow
def test_two_learners_equal_one_on_the_joined_batch(python, cli):
    config = relay_config({"memory": True, "learn": {"batch_size": 16}})
    write(config | {"collector": {"env_num": 5, "rollout_length": 8}}, actors=1)
    two = python("-m", "dingen", *RUN, "-o", "pipeline.sebulba.learner_devices=[cpu, cpu]")
    assert (two.returncode, "on 2 processes" in two.stderr) == (0, True), two.stderr
    assert cli(*RUN[:-1], "one").exit_code == 0
    for key in ("loss", "grad_norm", "train_return"):
        ours, expected = ([line[key] for line in metrics(Path(run))] for run in ("run", "one"))
        assert ours == pytest.approx(expected, rel=1e-2, abs=1e-4)
    torch.testing.assert_close(
        *(dingen.load_policy(run).state_dict() for run in ("run", "one")), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("raise", "Actor 0 failed: RuntimeError: the simulator broke"),
        ("kill", "Actor 0 was ended by SIGKILL"),
        ("hang", "has not answered for 1 s. If it is only slow, raise pipeline.sebulba.actor_timeout"),
    ],
)
def test_an_actor_that_fails_is_named_and_ends_the_run_with_a_checkpoint(mishap, message, sebulba):
    write(counting_config(mishap=mishap, after=20), actors=1, actor_timeout=1 if mishap == "hang" else 60)
    outcome = sebulba()
    assert (outcome.exit_code, message in outcome.stderr, "Traceback" in outcome.stderr) == (1, True, False)
    assert (stored_result(Path("run"))["status"], os.listdir("run/ckpt")) == ("failed", ["iter_000000002"])


@pytest.mark.parametrize("mishap", ["kill", "hang"])
def test_an_actor_is_restarted_if_the_setting_allows(mishap, sebulba):
    write(
        counting_config(mishap=mishap, after=20, marker="once"), actors=1, actor_restarts=1, actor_timeout=2
    )
    outcome = sebulba()
    assert (outcome.exit_code, outcome.stderr.count("It is restarted")) == (0, 1)
    assert [line["env_step"] for line in metrics(Path("run"))] == [16, 32, 48, 64, 80]


def test_a_slow_learner_holds_the_actors_back_and_its_error_ends_them(sebulba):
    sizes = []

    @dingen.HOOK_REGISTRY.register("slow")
    class Slow(dingen.Hook):
        def after_step(self, training):
            time.sleep(0.1)
            sizes.append([slot.stat().st_size for slot in slots_of("self")])
            if training.train_iter == 12:
                raise dingen.TrainingError("The learner broke.")

    write(counting_config() | {"hooks": {"slow": {}}}, actors=1, max_lag=2)
    assert "The learner broke." in sebulba("--train-iter", 1000).stderr
    lines = metrics(Path("run"))
    assert (sizes[3:], max(line["policy_lag"] for line in lines)) == ([sizes[-1]] * 9, 2)
    assert lines[-1]["seconds/actor_wait"] > lines[-1]["seconds/learner_wait"]


@contextmanager
def stuck_run(python):
    """Yield a run, in a process group of its own, whose actor has hung after a checkpoint."""
    write(counting_config(mishap="hang", after=20, marker="hung"), actors=1)
    start = "import os, runpy; os.setpgid(0, 0); runpy.run_module('dingen', run_name='__main__')"
    with python("-c", start, *RUN, "-o", "pipeline.save_freq=1", wait=False) as run:
        try:
            wait_for(lambda: Path("hung").exists() and Path("run/ckpt/iter_000000002").exists())
            (actor,) = children_of(run.pid)
            assert slots_of(actor)
            yield run
            wait_for(lambda: not is_running(actor), 20)
        finally:
            run.kill()


@pytest.mark.slow
def test_ctrl_c_saves_even_while_an_actor_hangs_and_leaves_nothing(python):
    with stuck_run(python) as run:
        os.killpg(run.pid, signal.SIGINT)
        error = run.communicate(timeout=60)[1]
        assert (run.returncode, "-m sebulba_pipeline --resume" in error, "Traceback" in error) == (
            130,
            True,
            False,
        )
    assert stored_result(Path("run"))["status"] == "interrupted"


def test_a_killed_learner_leaves_a_checkpoint_and_no_actor(python):
    with stuck_run(python) as run:
        run.kill()
    assert dingen.serial_pipeline(run_dir="run", resume=True).env_step == 80


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("-o", "policy.type=sac", "-o", "collector=null"), "is for on-policy algorithms"),
        (("-o", "pipeline.sebulba.actor_devices=[tpu]"), "pipeline.sebulba.actor_devices is 'tpu'"),
        (("-o", "pipeline.sebulba.learner_devices=[cpu]", "--nproc", 2), "lists 1, but 2 learners run"),
        (("-o", "pipeline.actors=4"), "Did you mean 'sebulba.actors'"),
    ],
)
def test_what_cannot_run_is_refused_before_any_work(words, message, sebulba):
    write(counting_config())
    outcome = sebulba(*words)
    assert (outcome.exit_code, message in outcome.stderr, Path("run").exists()) == (2, True, False)
