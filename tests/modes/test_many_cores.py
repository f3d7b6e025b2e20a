"""Making data, evaluating and training seeds in several processes gives what one does."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from operator import itemgetter

import cloudpickle
import pytest

import dingen
from dingen.cli.seeds import seeds_at_once
from dingen.cluster import sharing
from dingen.envs.vector import TaskEnvs
from dingen.tasks.control import simulators
from dingen.tasks.episodes.generate import Order, behaviour_data
from dingen.utils.system.threads import take_cores
from tests.support.files import same_weights, stored_result
from tests.support.processes import children_of, wait_for
from tests.support.toy import Toy, ToyEnv, toy_family


@pytest.fixture
def eager_helpers(monkeypatch):
    for name in ("SECONDS_FOR_A_HELPER", "_LEAST_SHARE_SECONDS", "_LEAST_STEPS"):
        monkeypatch.setattr(simulators, name, 1e-9)
    monkeypatch.setattr(sharing, "SECONDS_FOR_A_HELPER", 1e-9)


def until_helped(work, tmp_path):
    """The parent holds its second item back until a helper has begun one."""
    parent, mark = os.getpid(), tmp_path / "helped"

    def held(number):
        if os.getpid() != parent and number:
            mark.touch()
        elif number and not mark.exists():
            time.sleep(0.1)
        return work(number, os.getpid() != parent)

    return held


def test_helpers_take_a_share_and_each_item_is_done_once(eager_helpers, tmp_path):
    done = list(
        sharing.shared_map(until_helped(lambda n, apart: (n * n, apart), tmp_path), 600, 3, itemgetter(0))
    )
    assert sorted((number, square) for number, (square, _) in done) == [(n, n * n) for n in range(600)]
    assert {apart for _, (_, apart) in done} == {False, True}


def test_what_a_helper_fails_at_is_done_without_it(eager_helpers, tmp_path):
    work = until_helped(lambda number, apart: os._exit(1) if apart and number else number, tmp_path)
    assert dict(sharing.shared_map(work, 600, cores=2)) == {number: number for number in range(600)}
    assert (tmp_path / "helped").exists()


def test_a_helper_that_finds_another_answer_is_dropped(eager_helpers, tmp_path):
    parent, mark = os.getpid(), tmp_path / "answered"

    def work(number):
        if os.getpid() != parent:
            mark.touch()
        elif number:
            wait_for(mark.exists)
            time.sleep(0.01)
        return os.getpid()

    assert set(dict(sharing.shared_map(work, 50, cores=2)).values()) == {parent}


def test_helpers_that_miss_a_scripts_change_to_the_env_are_dropped(eager_helpers, monkeypatch):
    step = ToyEnv.step
    monkeypatch.setattr(ToyEnv, "step", lambda env, action: step(env, action + 1))
    monkeypatch.setattr(simulators, "cores_taken", lambda: 2)
    with simulators.Simulators(toy_family()).opened([0, 1]) as envs:
        assert type(envs) is TaskEnvs


def test_a_family_stays_in_this_process_unless_it_says_otherwise(eager_helpers, train, monkeypatch, tmp_path):
    monkeypatch.setattr(Toy, "is_self_contained", dingen.TaskFamily.is_self_contained)
    monkeypatch.setattr(sharing, "Child", lambda *_, **__: pytest.fail("A helper was started."))
    monkeypatch.setenv("DINGEN_CACHE", str(tmp_path / "empty"))
    assert train(overrides={"pipeline.threads": 2}, train_iter=1).status == "finished"


@pytest.mark.parametrize("make_lock", [threading.Lock, multiprocessing.Lock])
def test_work_that_cannot_be_sent_stays_here(make_lock, eager_helpers):
    lock = make_lock()
    assert dict(sharing.shared_map(lambda number: lock and number, 4, cores=2)) == {0: 0, 1: 1, 2: 2, 3: 3}


def test_data_is_the_same_whichever_process_plays_which_task(monkeypatch, tmp_path):
    def by_copies(work, count, *_):
        return ((task, cloudpickle.loads(cloudpickle.dumps(work))(task)) for task in reversed(range(count)))

    take_cores(1)
    stores = []
    for name in ("in turn", "apart"):
        monkeypatch.setenv("DINGEN_CACHE", str(tmp_path / name))
        stores.append(behaviour_data(toy_family(), "mixed", Order(4, 0, seed=3)))
        monkeypatch.setattr("dingen.tasks.episodes.generate.shared_map", by_copies)
    for column in ("observations", "actions", "rewards", "task_ids"):
        assert (getattr(stores[0], column) == getattr(stores[1], column)).all()


@pytest.mark.parametrize("evaluator", [{"context": "own", "episodes_per_task": 3}, {"type": "adaptation"}])
def test_an_evaluation_is_the_same_on_any_number_of_cores(evaluator, eager_helpers, train, monkeypatch):
    asked, ask = [], simulators._SpreadEnvs._ask
    monkeypatch.setattr(simulators._SpreadEnvs, "_ask", lambda *given: asked.append(1) or ask(*given))
    found = []
    for cores in (1, 2):
        monkeypatch.setattr(simulators, "cores_taken", lambda cores=cores: cores)
        # Episodes end at the wall, each at its own time.
        overrides = {
            "evaluator": None,
            "env.wall": 0.15,
            **{f"evaluator.{k}": evaluator[k] for k in evaluator},
        }
        found.append((train(str(cores), overrides).run_dir / "evaluation.json").read_text())
        assert bool(asked) == (cores == 2)
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("seeds", "cores", "threads", "together"),
    [(3, 2, 1, 3), (4, 2, 1, 2), (3, 1, 1, 1), (3, 2, 2, 1), (5, 16, 4, 5)],
)
def test_how_many_seeds_run_together(seeds, cores, threads, together):
    assert seeds_at_once(seeds, cores, threads) == together


@pytest.fixture
def two_seeds(cli, toy_file, monkeypatch):
    monkeypatch.setattr("dingen.cli.seeds._LEAST_ITERATIONS", 1)
    monkeypatch.setattr("dingen.cli.seeds.cores_for", lambda _: 2)
    return lambda *words: cli(
        "-m", "serial_pipeline", "-c", toy_file, "-s", 0, "-s", 1, "--run-dir", "seeds", *words
    )


def test_seeds_side_by_side_give_the_runs_that_their_configs_give_alone(two_seeds, train, tmp_path):
    outcome = two_seeds()
    assert outcome.exit_code == 0, outcome.stderr
    assert all(words in outcome.stderr for words in ("2 seeds, 2 at a time", "Seed 1: Training"))
    assert "Mean score over 2 seeds" in outcome.stdout
    assert json.loads((tmp_path / "seeds/seed1/config.json").read_text())["pipeline"]["threads"] == 1
    assert same_weights(tmp_path / "seeds/seed1", train(seed=1, overrides={"pipeline.threads": 1}).run_dir)


def test_a_mistake_that_every_seed_has_is_told_once(two_seeds):
    outcome = two_seeds("-o", "policy.prompt_columns=[9]")
    assert (outcome.exit_code, outcome.stderr.count("Error")) == (2, 1)


@pytest.mark.slow
def test_a_component_that_only_this_process_knows_trains_in_turn(two_seeds):
    dingen.HOOK_REGISTRY.register("only_here")(type("OnlyHere", (dingen.Hook,), {}))
    outcome = two_seeds("-o", "hooks.only_here={}")
    assert (outcome.exit_code, "Error" in outcome.stderr) == (0, False), outcome.stderr
    assert "Mean score over 2 seeds" in outcome.stdout


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_every_seed_and_they_resume(number, toy_file, python, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    words = [
        "-m",
        "dingen",
        "-m",
        "serial_pipeline",
        "--run-dir",
        "seeds",
        "-c",
        toy_file,
        "--train-iter=500",
    ]
    command = [sys.executable, *words, "-s0", "-s1", "-opipeline.save_freq=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for((tmp_path / "seeds/seed1/metrics.jsonl").exists)
        assert children_of(process.pid)
        process.send_signal(number)
        assert "Seed 1: Stopped at iteration" in process.communicate()[1]
    assert process.returncode == 128 + number
    assert python(*words, "--resume").returncode == 0
    assert [stored_result(tmp_path / f"seeds/seed{seed}")["train_iter"] for seed in (0, 1)] == [500, 500]
