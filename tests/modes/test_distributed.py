"""`-m distributed_pipeline`, with real processes on Gloo."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import dingen
from dingen.cluster.joining import refuse_shared_gpus
from dingen.cluster.place import find_place, first_host
from dingen.cluster.world import World
from dingen.errors import reason_of
from tests.support.files import metrics, stored_result, untimed_metrics
from tests.support.online import SMALL_DIFFUSION
from tests.support.processes import children_of, is_running, wait_for
from tests.support.toy import toy_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
MODE = "-m", "dingen", "-m", "distributed_pipeline"
ENDLESS = "--train-iter", "1e7", "-o", "pipeline.peer_timeout=4"
# An odd batch does not divide, and Prompt-DT's windows have different numbers of real steps.
LEARN = {"batch_size": 15, "max_grad_norm": 1.0, "ema_decay": 0.8}
POLICIES = {
    "prompt_dt": toy_config()["policy"] | {"return_noise": 0.1, "learn": LEARN | {"micro_batch_size": 6}},
    "metadiffuser": {
        "type": "metadiffuser",
        "model": {"width": 16},
        "diffusion": {"condition_dropout": 0.3},
        "learn": LEARN,
    },
    "iql": {"type": "iql", "learn": LEARN},
    "sac": {"type": "sac", "learn": LEARN},
}


def config_of(name="iql", **sections):
    config = toy_config() | {"policy": POLICIES[name], **sections}
    config["pipeline"] |= {"threads": 1}
    Path("config.json").write_text(
        json.dumps(config | ({"collector": {"random_steps": 40}} if name == "sac" else {}))
    )
    return "-c", "config.json", "--run-dir", "many"


def telling_weights(run):
    """Softmax ignores the keys' biases, so their gradient is mere rounding, which Adam scales up."""
    weights = dingen.load_policy(run).state_dict()
    return {
        name: own.chunk(2)[1] if name.endswith("key_value.bias") else own for name, own in weights.items()
    }


def assert_as_one_process(train_iter=12):
    one = dingen.serial_pipeline("config.json", run_dir="one", train_iter=train_iter)
    torch.testing.assert_close(telling_weights("many"), telling_weights("one"), rtol=1e-3, atol=1e-4)
    for ours, theirs in zip(untimed_metrics(Path("many")), untimed_metrics(one.run_dir), strict=True):
        assert ours.pop("stage", None) == theirs.pop("stage", None)
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert stored_result(Path("many"))["per_task"] == pytest.approx(
        {str(k): v for k, v in one.per_task.items()}, rel=1e-3
    )


def ranks_of(pid):
    children = children_of(pid)
    environments = {child: Path(f"/proc/{child}/environ").read_bytes().split(b"\0") for child in children}
    return [child for rank in (0, 1) for child in children if f"RANK={rank}".encode() in environments[child]]


@contextmanager
def under_way(launcher):
    """Yield the ranks' process ids once the run has saved, and leave no process behind."""
    ranks = []
    try:
        wait_for(lambda: any(Path("many/ckpt").glob("iter_*")) or launcher.poll() is not None)
        assert launcher.poll() is None, launcher.communicate()[1]
        ranks = ranks_of(launcher.pid)
        yield ranks
    finally:
        launcher.kill()
        for pid in filter(is_running, ranks):
            os.kill(pid, signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    "name",
    ["prompt_dt", *(pytest.param(name, marks=pytest.mark.slow) for name in ("metadiffuser", "sac", "iql"))],
)
def test_two_processes_give_the_losses_weights_and_scores_of_one(name, python, tmp_path, monkeypatch):
    monkeypatch.setenv("DINGEN_CACHE", str(tmp_path / "empty"))
    outcome = python(*MODE, "--nproc", 2, *config_of(name))
    assert outcome.returncode == 0, outcome.stderr
    assert (outcome.stdout.count("Score on"), outcome.stderr.count("Making expert toy data")) == (
        1,
        name != "sac",
    )
    assert len(list(Path("many/tb").iterdir())) == 1
    assert_as_one_process()


@pytest.mark.slow
def test_a_signal_to_any_rank_saves_and_the_run_resumes_with_other_numbers_of_processes(python, cli):
    launcher = python(*MODE, "--nproc", 2, *config_of(), *ENDLESS, wait=False)
    with under_way(launcher) as ranks:
        os.kill(ranks[1], signal.SIGTERM)
        errors = launcher.communicate(timeout=60)[1]
    assert (launcher.returncode, errors.count("Stopped"), "--nproc 2 --resume" in errors) == (143, 1, True), (
        errors
    )
    end = stored_result(Path("many"))["train_iter"] // 4 * 4 + 12
    # Three ranks for two tasks also leave one with nothing to evaluate.
    outcome = python(*MODE, "--nproc", 3, "--resume", *config_of(), "--train-iter", end)
    assert outcome.returncode == 0, outcome.stderr
    assert (
        cli("-m", "serial_pipeline", "--resume", "--run-dir", "many", "--train-iter", end + 4).exit_code == 0
    )
    one = dingen.serial_pipeline("config.json", train_iter=end + 4)
    assert [line["loss"] for line in metrics(Path("many"))] == pytest.approx(
        [line["loss"] for line in metrics(one.run_dir)], rel=1e-2
    )


@pytest.mark.parametrize(
    ("rank", "fault"), [(1, signal.SIGKILL), pytest.param(0, signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_lost_rank_is_named_and_none_is_left_behind(rank, fault, python):
    launcher = python(*MODE, "--nproc", 2, *config_of(), *ENDLESS, wait=False)
    with under_way(launcher) as ranks:
        os.kill(ranks[rank], fault)
        errors = launcher.communicate(timeout=60)[1]
        assert not any(map(is_running, ranks))
    assert (launcher.returncode, "Traceback" in errors) == (1, False)
    assert f"Error: Rank {rank} (process {ranks[rank]} on" in errors
    assert rank == 0 or stored_result(Path("many"))["status"] == "failed"
    assert dingen.load_policy("many").config.type == "iql"


@pytest.mark.slow
def test_the_ranks_do_not_outlive_their_launcher(python):
    launcher = python(*MODE, "--nproc", 2, *config_of(), *ENDLESS, wait=False)
    with under_way(launcher) as ranks:
        launcher.kill()
        assert "The launcher that keeps the job's store has died" in launcher.communicate(timeout=60)[1]
        wait_for(lambda: not any(map(is_running, ranks)), 5)


@pytest.mark.slow
def test_a_rank_that_lives_but_is_stuck_is_named(python):
    hooks = {"mishap": {"at": 3, "what": "hang", "import_names": ["tests.support.hooks"]}}
    outcome = python(*MODE, "--nproc", 2, *config_of(hooks=hooks), "-o", "pipeline.stall_timeout=10")
    assert (outcome.returncode, "Error: Rank 0" in outcome.stderr, "is stuck" in outcome.stderr) == (
        1,
        True,
        True,
    )


@pytest.mark.slow
def test_a_mistake_that_shows_only_in_the_ranks_gets_one_message(python):
    outcome = python(*MODE, "--nproc", 2, *config_of(), "-o", "dataset.path=absent.csv")
    assert (
        outcome.returncode,
        outcome.stderr.count("\n"),
        "absent.csv does not exist" in outcome.stderr,
    ) == (2, 1, True), outcome.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "serial_pipeline", "--nproc", 2], "--nproc is for"),
        (["-m", "distributed_pipeline", "--nproc", 16], "batch_size is 15"),
    ],
)
def test_a_mistake_is_named_before_any_rank_starts(words, message, cli):
    outcome = cli(*words, *config_of())
    assert (outcome.exit_code, message in outcome.stderr, Path("many").exists()) == (2, True, False)


@pytest.fixture
def script(repository, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    config_of()
    return lambda name: [str(repository / "entry" / name), "config.json", "many"]


@pytest.mark.slow
def test_torchrun_restarts_the_job_from_its_checkpoint(script):
    env = os.environ | {"NPROC": "2", "PORT": str(free_port())}
    launcher = subprocess.Popen(
        [*script("torchrun.sh"), "--train-iter", "200"], env=env, stderr=subprocess.PIPE, text=True
    )
    with under_way(launcher) as ranks:
        os.kill(ranks[1], signal.SIGKILL)
        errors = launcher.communicate(timeout=180)[1]
    assert (launcher.returncode, "Resuming from iteration" in errors) == (0, True), errors
    assert [line["train_iter"] for line in metrics(Path("many"))] == list(range(4, 201, 4))


@pytest.mark.slow
def test_two_nodes_under_torchrun(script, repository):
    isolated = ["unshare", "--net", "--map-root-user"]
    if subprocess.run(
        [*isolated, "ip", "link", "add", "type", "veth"], capture_output=True, check=False
    ).returncode:
        pytest.skip("needs network namespaces and iproute2")
    command = [*isolated, "bash", repository / "tests" / "modes" / "two_nodes.sh", *script("torchrun.sh")]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert outcome.returncode == 0, outcome.stderr
    assert "2 processes" in outcome.stderr
    assert_as_one_process()


@pytest.mark.slow
def test_the_slurm_script_with_a_stand_in_for_srun_and_two_seeds(script, monkeypatch):
    Path("srun").write_text(
        "#!/usr/bin/env bash\nshift\nexport SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST='127.0.0.[1-2]' "
        "SLURM_LOCALID=0\n"
        'SLURM_PROCID=1 "$@" &\nSLURM_PROCID=0 "$@" && wait $!\n'
    )
    Path("srun").chmod(0o755)
    env = os.environ | {
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f".:{os.environ['PATH']}",
    }
    outcome = subprocess.run(
        [*script("slurm.sh"), "-s", "0", "-s", "1"],
        env=env,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert (outcome.returncode, outcome.stdout.count("Mean score over 2 seeds")) == (0, 1), outcome.stderr


def test_shares_cover_everything_once():
    shares = [range(7)[World(rank, 3).share(7)] for rank in range(3)]
    assert [list(share) for share in shares] == [[0, 1, 2], [3, 4], [5, 6]]


def test_the_launchers_variables(monkeypatch):
    assert (first_host("gpu[07-09,12]-ib,login1"), first_host("a,b[1-2]"), find_place()) == (
        "gpu07-ib",
        "a",
        None,
    )
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(dingen.UserError, match="MASTER_ADDR"):
        find_place()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    with pytest.raises(dingen.UserError, match="Use -m distributed_pipeline"):
        dingen.serial_pipeline(toy_config())


@pytest.mark.parametrize(("node", "tasks"), [(0, 4), (1, 4), (2, 3)])
def test_slurm_says_how_many_tasks_share_a_node(node, tasks, monkeypatch):
    step = {"NUM_TASKS": 11, "NODELIST": "gpu[1-3]", "TASKS_PER_NODE": "4(x2),3"}
    variables = {f"STEP_{key}": value for key, value in step.items()}
    for key, value in (variables | {"PROCID": 5, "LOCALID": 1, "NODEID": node, "JOB_ID": 7}).items():
        monkeypatch.setenv(f"SLURM_{key}", str(value))
    assert (find_place().local_size, find_place().is_bound) == (tasks, True)


def test_ranks_that_would_share_a_gpu_are_named():
    refuse_shared_gpus(["a 0", "a 1", "b 0"])
    with pytest.raises(dingen.UserError, match="Ranks 0 and 2 would share a GPU: 4 processes have 2"):
        refuse_shared_gpus(["a 0", "a 1", "a 0", "a 1"])


def test_nccls_reason_is_kept():
    error = RuntimeError(
        "NCCL error in: NCCLUtils.cpp:94, invalid usage\nncclInvalidUsage: Invalid usage.\nLast error:\n"
        "Duplicate GPU detected : rank 2 and rank 0\nException raised from create"
    )
    assert reason_of(error).endswith("invalid usage: Duplicate GPU detected : rank 2 and rank 0")


@pytest.mark.slow
def test_dppo_on_two_processes_with_a_share_of_the_envs_each_equals_one(python):
    start = dingen.serial_pipeline(toy_config() | {"policy": {"type": "diffusion_bc", **SMALL_DIFFUSION}})
    policy = {"type": "dppo", "init_from": str(start.run_dir), "target_kl": 1e-4, "learn": {"batch_size": 5}}
    words = config_of(policy=policy | SMALL_DIFFUSION, collector={"env_num": 3, "rollout_length": 5})
    outcome = python(*MODE, "--nproc", 2, *words, "--train-iter", 3)
    assert outcome.returncode == 0, outcome.stderr
    assert_as_one_process(3)
