"""examples/bandit adds a kind of task with no edit to dingen."""

from pathlib import Path

import numpy as np
import pytest
import torch

import dingen
from tests.support.files import stored_result


@pytest.fixture
def bandit(repository):
    """The best of three arms is the one whose column is greatest, and earns 0.846 on average."""
    generator = np.random.default_rng(0)
    contexts, arms = generator.normal(size=(6000, 3)), generator.integers(3, size=6000)
    rows = np.column_stack([contexts, arms, contexts[np.arange(6000), arms]])
    np.savetxt("clicks.csv", rows, delimiter=",", header="a,b,c,arm,reward", comments="")
    return str(repository / "examples" / "bandit" / "bandit.py")


LOGS = {"dataset.path": "clicks.csv", "pipeline.threads": 1}


def test_it_learns_loads_and_keeps_the_contract(bandit):
    run = dingen.serial_pipeline(bandit, overrides=LOGS)
    assert run.initial_score < 0.6 < 0.75 < run.score < 0.95
    assert run.scored_on == "held-out rows"
    assert dingen.load_policy(run.run_dir).choose(torch.eye(3)).tolist() == [0, 1, 2]
    dingen.check_policy(bandit, overrides=LOGS, checks=["update", "split", "load", "resume", "meta"])


def test_two_processes_go_on_from_one_as_one_would(bandit, python):
    whole = dingen.serial_pipeline(bandit, overrides=LOGS, train_iter=40)
    dingen.serial_pipeline(bandit, overrides=LOGS, train_iter=20, run_dir="run")
    words = ["-m", "distributed_pipeline", "--nproc", 2, "-c", bandit, "--run-dir", "run", "--resume"]
    outcome = python("-m", "dingen", *words, "--train-iter", 40)
    assert outcome.returncode == 0, outcome.stderr
    assert stored_result(Path("run"))["train_iter"] == 40
    torch.testing.assert_close(*(dingen.load_policy(path).state_dict() for path in ("run", whole.run_dir)))


@pytest.mark.parametrize("row", ["0,,0,0,1", "0,0,0,,1", "0,0,0,0,high", "0,0,0,-1,1", "0,0,0,0.5,1"])
def test_a_bad_cell_is_refused(bandit, row):
    Path("clicks.csv").write_text(Path("clicks.csv").read_text() + row + "\n")
    with pytest.raises(dingen.UserError, match=r"clicks\.csv has (a cell|an arm) that is"):
        dingen.serial_pipeline(bandit, overrides=LOGS, train_iter=2)


def test_other_data_is_not_resumed_on(bandit):
    dingen.serial_pipeline(bandit, overrides=LOGS, train_iter=2, run_dir="run")
    Path("clicks.csv").write_text(Path("clicks.csv").read_text() + "0,0,0,0,1\n")
    with pytest.raises(dingen.UserError, match="training data is not what"):
        dingen.serial_pipeline(bandit, run_dir="run", resume=True, train_iter=4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"policy.type": "bc"}, "'bc' does not suit the env 'bandit'.* policy.type to greedy"),
        ({"env.type": "point_robot", "dataset": None}, "Set env.type to bandit"),
        ({"evaluator.type": "meta"}, "'meta' scores episodes, and the env has bandit"),
        ({"collector.type": "replay"}, "learns from 'dataset'"),
        ({"dataset.path": "absent.csv"}, "Set dataset.path to a CSV file"),
    ],
)
def test_parts_of_another_kind_are_refused(bandit, change, words):
    with pytest.raises(dingen.UserError, match=words):
        dingen.serial_pipeline(bandit, overrides=LOGS | change)
