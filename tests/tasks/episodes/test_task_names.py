"""A task is known by its name, and never by its place among the names."""

import json
from pathlib import Path

import numpy as np
import pytest

import dingen
from tests.support.files import stored_result
from tests.support.logs import csv_text
from tests.support.toy import Toy, toy_config


def write_log(name, labels, episodes=2):
    """The action in each task is its goal, as in the toy family's task of that place."""
    rows = [
        (label, number, step / 4, 0.0, Toy.tasks[task] + 0.01 * number, -task)
        for task, label in labels.items()
        for number in range(episodes)
        for step in range(4)
    ]
    header = "task", "episode", "obs_0", "obs_1", "action_0", "reward"
    Path(name).write_text(csv_text(dict(zip(header, zip(*rows, strict=True), strict=True))))
    return name


def on_logs(path, **env):
    return {
        "env": {"type": "logs", **env},
        "dataset": {"path": path},
        "policy": {"type": "bc"},
        "pipeline": {"train_iter": 2},
    }


def evaluated(cli, path):
    assert cli("-m", "eval", "--run-dir", "run", "-o", f"dataset.path={path}").exit_code == 0
    result = json.loads(Path("run/eval.jsonl").read_text().splitlines()[-1])
    return [row.get("name", row.get("task")) for row in result["table"]], result["scored_on"]


@dingen.ENV_REGISTRY.register("named_toy")
class NamedToy(Toy):
    task_names = tuple("jihgfedcba")


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        ([f"Task {task:0{task % 2 + 1}}" for task in range(10)], {}),
        (list("jihgfedcba"), {"env.type": "named_toy"}),
        (list("jihgfedcba"), {"dataset.task_ids": {name: task for task, name in enumerate("jihgfedcba")}}),
        (list("abcdefghij"), {"dataset.task_ids": "sorted"}),
    ],
)
def test_names_score_as_numbers_do(labels, settings, train):
    short = {"pipeline.train_iter": 2}
    numbered = train("numbered", short | {"dataset.path": write_log("a.csv", {n: n for n in range(10)})})
    named = train("named", short | settings | {"dataset.path": write_log("b.csv", dict(enumerate(labels)))})
    assert named.per_task == numbered.per_task
    rows = [(row["task"], row["name"], row["demonstrations"]) for row in named.table]
    assert rows == [(2, labels[2], -8), (7, labels[7], -28)]
    assert stored_result(named.run_dir)["task_names"]["7"] == labels[7]


@pytest.mark.parametrize("labels", [list("abcdefghij"), np.linspace(0.05, 0.95, 10), range(-1, 9)])
def test_names_that_the_family_does_not_know_are_refused(labels):
    config = toy_config() | {"dataset": {"path": write_log("log.csv", dict(enumerate(labels)))}}
    with pytest.raises(dingen.UserError, match=r"has no such tasks.*dataset\.task_ids"):
        dingen.serial_pipeline(config)


def test_a_split_is_chosen_by_name(train):
    path = write_log("log.csv", dict(enumerate(["a", "007", "c", "d", "e"])))
    assert dingen.serial_pipeline(on_logs(path, test_tasks=["d"])).table[0]["name"] == "d"
    assert list(train("named", {"env.type": "named_toy", "env.test_tasks": ["a", 0]}).per_task) == [0, 9]
    with pytest.raises(dingen.UserError, match=r"env.test_tasks is \['z'\].* the names 007, a, c, d, e"):
        dingen.serial_pipeline(on_logs(path, test_tasks=["z"]))


def test_a_name_is_printed_as_it_is_written(cli):
    Path("c.json").write_text(
        json.dumps(on_logs(write_log("log.csv", {0: "a", 1: "1e3"}), test_tasks=["1e3"]))
    )
    assert " 1e3 " in cli("-m", "serial_pipeline", "-c", "c.json").stdout


@pytest.mark.parametrize("names", ["abcdef", range(6)])
def test_other_logs_never_turn_a_trained_task_into_a_held_out_one(names, cli):
    labels = dict(enumerate(names))
    first = write_log("first.csv", {task: labels[task] for task in range(1, 6)})
    assert list(dingen.serial_pipeline(on_logs(first), run_dir="run").per_task) == [2 + (names != "abcdef")]
    held_out, new = labels[3], labels[0]
    assert set(evaluated(cli, write_log("more.csv", labels))[0]) == {held_out, new}
    assert evaluated(cli, "more.csv")[1] == "held-out tasks"
    assert evaluated(cli, write_log("new.csv", {0: new})) == ([new], "held-out tasks")
    assert evaluated(cli, write_log("old.csv", {1: labels[1], 2: labels[2]}))[1] == "seen tasks"


def test_fine_tuning_on_other_logs_keeps_the_held_out_tasks_out():
    dingen.serial_pipeline(on_logs(write_log("first.csv", dict(enumerate("bcdef")))), run_dir="run")
    config = on_logs(write_log("more.csv", dict(enumerate("abcdef"))))
    tuned = dingen.serial_pipeline(config, overrides={"policy.init_from": "run"})
    assert ([row["name"] for row in tuned.table], tuned.scored_on) == (["d"], "held-out tasks")


def test_where_only_ranks_are_known_changed_logs_are_not_called_held_out(cli):
    dingen.serial_pipeline(on_logs(write_log("log.csv", {0: 0}, episodes=10)), run_dir="run")
    assert evaluated(cli, "log.csv")[1] == "held-out episodes"
    lines = Path("log.csv").read_text().splitlines(keepends=True)
    Path("cut.csv").write_text("".join([lines[0], *lines[5:], *lines[1:5]]))
    assert evaluated(cli, "cut.csv")[1] == "episodes of other data, which may have been seen"
