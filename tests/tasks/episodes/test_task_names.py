"""A task is known by its name, and never by its place among the names."""

import gzip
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


@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        (["01", "02", "03", "04", "05"], None, "new"),
        ([1, 2, 3, 4, 5], None, 0.5),
        ([1, 2, 3, 4, 5.5], [1.0, 2.0, 3.0, 4.0, "5.50"], "new"),
        (["1.10", "1.2", "1.3", "1.4", "1.5"], None, "1.1"),
    ],
)
def test_a_task_keeps_its_name_beside_other_labels(before, after, new, cli):
    dingen.serial_pipeline(on_logs(write_log("first.csv", dict(enumerate(before)))), run_dir="run")
    names, scored_on = evaluated(cli, write_log("more.csv", dict(enumerate([*(after or before), new]))))
    assert (len(names), str(new) in map(str, names), scored_on) == (2, True, "held-out tasks")


def write_folder(name, stems, suffix=""):
    Path(name).mkdir()
    for stem in stems:
        text = Path(write_log("one.csv", {0: 0})).read_bytes()
        Path(name, f"{stem}.csv{suffix}").write_bytes(gzip.compress(text) if suffix else text)
    return name


@pytest.mark.parametrize("stems", ["bcdef", [f"goal{number}" for number in range(1, 6)]])
def test_a_files_task_keeps_its_name_when_packed_or_beside_other_files(stems, cli):
    dingen.serial_pipeline(on_logs(write_folder("plain", stems)), run_dir="run")
    names, scored_on = evaluated(cli, write_folder("packed", [*stems, "a"], ".gz"))
    assert (len(names), "a" in names, scored_on) == (2, True, "held-out tasks")
    assert evaluated(cli, f"plain/{stems[0]}.csv")[1] == "seen tasks"


@pytest.mark.parametrize("name", ["b", "b.csv"])
def test_a_file_is_held_out_by_its_name(name):
    config = on_logs(write_folder("logs", "abcde"), test_tasks=[name])
    assert dingen.serial_pipeline(config).table[0]["name"] == "b"


NUMBERED = [f"task_{number}" for number in (1, 2, 3, 10, 11)]


@pytest.mark.parametrize(
    ("labels", "given", "task_ids", "meant"),
    [
        (NUMBERED, 2, None, "task_2"),
        (NUMBERED, "task_10", None, "task_10"),
        (NUMBERED, 2, "sorted", "task_11"),
        (NUMBERED, 4, None, None),
        (NUMBERED, "task_4", None, None),
        (range(-2, 3), 3, None, None),
        (range(-2, 3), 1, None, "1"),
        ("abcde", 1, None, "b"),
        ("abcde", "task_1", None, None),
        ([0.1, 0.2, 0.3, 0.4, 1.5], 1, None, "0.2"),
    ],
)
def test_a_number_means_the_task_of_that_name_before_a_rank(labels, given, task_ids, meant):
    config = on_logs(write_log("log.csv", dict(enumerate(labels))), test_tasks=[given])
    config["dataset"]["task_ids"] = task_ids
    if meant is None:
        with pytest.raises(dingen.UserError, match=r"env\.test_tasks is .* the names "):
            dingen.serial_pipeline(config)
    else:
        assert dingen.serial_pipeline(config).table[0]["name"] == meant
