"""A table keeps apart the runs whose scores do not compare."""

import csv
import shutil
from pathlib import Path

import pytest

import dingen
from dingen.utils.text import for_latex
from tests.support.logs import episodes, flat, write


def run(name, path, seed=0, **overrides):
    config = {"env": {"type": "logs"}, "dataset": {"path": path}, "policy": {"type": "bc"}, "exp_name": "bc"}
    dingen.serial_pipeline(config, seed, overrides=overrides, run_dir=f"runs/{name}", train_iter=1)


def write_log(path, seed=0):
    return str(
        write(path, flat(episodes([2] * 10, [True] * 10, seed)) | {"task": [n // 4 for n in range(20)]})
    )


@pytest.fixture
def rows(cli):
    def report():
        assert cli("report", "runs", "--out", "table.csv").exit_code == 0
        lines = csv.DictReader(Path("table.csv").read_text().splitlines())
        return sorted((line["dataset"], int(line["runs"])) for line in lines if line["measure"] == "score")

    return report


def test_validation_scores_say_so_and_are_not_pooled(rows, cli):
    run("validation", write_log("log.npz"), **{"evaluator.split": "validation"})
    assert rows() == [("log.npz (action error) (validation tasks)", 1)]
    run("test", "log.npz")
    assert [name.partition(") ")[2] for name, _ in rows()] == ["(held-out tasks)", "(validation tasks)"]
    assert "not pooled with the others" in cli("report", "runs").stdout


def test_two_files_of_one_name_are_two_datasets_and_a_moved_file_is_one(rows):
    run("a", write_log("rigA/log.npz"))
    run("b", write_log("rigB/log.npz", seed=1), seed=1)
    shutil.copytree("rigA", "backup")
    run("c", "backup/log.npz", seed=2)
    assert rows() == [("rigA/log.npz (action error)", 2), ("rigB/log.npz (action error)", 1)]


def test_runs_before_and_after_a_file_was_overwritten_are_not_averaged(rows):
    run("a", write_log("log.npz"))
    run("b", "log.npz", seed=1)
    run("c", write_log("log.npz", seed=1), seed=2)
    assert sorted(count for name, count in rows() if "(content " in name) == [1, 2]


def test_methods_that_were_scored_on_other_tasks_share_no_dataset(rows):
    run("a", write_log("log.npz"))
    run("b", "log.npz", **{"env.test_tasks": [0, 4], "exp_name": "other"})
    assert [name.partition(") ")[2] for name, _ in rows()] == ["(tasks 0, 4)", "(tasks 2)"]


def test_latex_gets_only_ascii():
    assert for_latex("β=0.5 Δλ é ≤ 日") == r"$\beta$=0.5 $\Delta$$\lambda$ \'{e} $\leq$ {[}U+65E5]"


def test_methods_with_other_generated_data_or_another_simulator_share_no_dataset(rows, train):
    train("runs/a")
    train("runs/b", {"exp_name": "b", "env.train_tasks": [0, 1, 3], "evaluator.episodes_per_task": 1})
    train("runs/c", {"exp_name": "c", "dataset.episodes_per_task": 3})
    train("runs/d", {"exp_name": "d", "env.wall": 0.5})
    assert [name for name, _ in rows()] == [
        "toy (env.wall=0.5, dataset.episodes_per_task=6)",
        "toy (env.wall=1000000000.0, dataset.episodes_per_task=3)",
        *["toy (env.wall=1000000000.0, dataset.episodes_per_task=6)"] * 2,
    ]
