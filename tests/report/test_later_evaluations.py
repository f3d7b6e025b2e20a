"""What `-m eval` adds to a run's page and to comparisons."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import dingen
from dingen.tasks.episodes.generate import Order, behaviour_data
from tests.support.toy import toy_family

SHOWN, ALONE = "toy (with demonstrations)", "toy (no demonstration)"
ADAPTING = "evaluator={type: adaptation, trials_per_task: 2}"


@pytest.fixture
def score(cli):
    """Evaluate a run with these overrides, and return the score."""

    def run(folder, *overrides, seed=()):
        words = [word for override in overrides for word in ("-o", override)]
        outcome = cli("-m", "eval", "--run-dir", folder, *words, *seed)
        assert outcome.exit_code == 0, outcome.output
        return json.loads(Path(folder, "eval.jsonl").read_text().splitlines()[-1])["score"]

    return run


@pytest.fixture
def table(cli):
    """Return the runs and the mean of each dataset and method under one measure, and what was printed."""

    def run(measure="score", folder="runs"):
        outcome = cli("report", folder, "--out", "out.csv", "--out", "out.html")
        assert outcome.exit_code == 0, outcome.output
        lines = csv.DictReader(Path("out.csv").read_text().splitlines())
        rows = {
            (line["dataset"], line["method"]): (int(line["runs"] or 0), pytest.approx(float(line["mean"])))
            for line in lines
            if line["measure"] == measure
        }
        return rows, outcome.stdout

    return run


def test_both_kinds_of_score_have_their_datasets_in_one_order(train, score, table):
    train("runs/0")
    train("runs/1", {"dataset.quality": "medium", "evaluator": None, "evaluator.type": "adaptation"})
    score("runs/0", ADAPTING)
    score("runs/1", "evaluator.type=meta")
    headers = re.findall(r"^method +(toy.*?)  +(toy.*?)(?:  |$)", table()[1], re.MULTILINE)
    assert len(headers) >= 2
    assert len(set(headers)) == 1


def test_another_evaluator_has_rows_and_charts_of_its_own(train, score, table):
    own = [train(f"runs/{seed}", seed=seed).score for seed in (0, 1)]
    later = [score(f"runs/{seed}", ADAPTING) for seed in (0, 1)]
    score("runs/0")
    rows, text = table()
    assert rows == {(SHOWN, "Prompt-DT"): (2, np.mean(own)), (ALONE, "Prompt-DT"): (2, np.mean(later))}
    assert "Left out" not in text and "return of episode 3" in text
    assert re.search(
        "Later evaluations.*Return by episode, with.*Learning curves", Path("out.html").read_text(), re.S
    )
    order = (
        f"Results on.*Later evaluation: no demonstration.*{later[0]:.2f}.*Return by episode.*Learning curves"
    )
    assert re.search(order, Path("runs/0/report.html").read_text(), re.S)


def test_no_score_under_other_conditions_is_averaged_with_the_runs_own(train, score, table):
    expected = {(SHOWN + " (held-out tasks)", "Prompt-DT"): train("runs/0").score}
    for override, dataset in {
        "evaluator.wrong_task=true": "toy (with demonstrations, of another task)",
        "evaluator.context=random": "toy (with random demonstrations)",
        "evaluator.split=validation": SHOWN + " (seen tasks)",
        "dataset.quality=medium": "toy (with demonstrations, dataset.quality=medium)",
        "env.wall=0.5": "toy (with demonstrations, env.wall=0.5)",
        "env.test_tasks=[0]": "toy (with demonstrations, env.test_tasks=[0], seen tasks)",
    }.items():
        expected[dataset, "Prompt-DT"] = score("runs/0", override)
    expected["toy (with demonstrations, evaluation seed 5)", "Prompt-DT"] = score("runs/0", seed=("-s", 5))
    expected[SHOWN + " (held-out tasks)", "Prompt-DT (scored with target_return=-3.0)"] = score(
        "runs/0", "policy.target_return=-3"
    )
    assert table()[0] == {names: (1, value) for names, value in expected.items()}


def test_a_run_scored_on_more_episodes_is_not_pooled_twice(train, score, table):
    own, later = train("runs/0").score, score("runs/0", "evaluator.episodes_per_task=3")
    assert table()[0] == {
        ("toy (with demonstrations, episodes_per_task=2)", "Prompt-DT"): (1, own),
        ("toy (with demonstrations, episodes_per_task=3)", "Prompt-DT"): (1, later),
    }


def test_a_run_that_set_tasks_aside_is_not_averaged_with_one_that_did_not(train, score, table):
    full = train("runs/0").score
    train("runs/1", {"evaluator.split": "validation"}, seed=1)
    tested = score("runs/1", "evaluator.split=test")
    rows = {method: row for (dataset, method), row in table()[0].items() if "held-out" in dataset}
    assert rows == {
        "Prompt-DT (evaluator.split=test)": (1, full),
        "Prompt-DT (evaluator.split=validation)": (1, tested),
    }


def test_a_score_of_earlier_weights_is_left_out_and_a_torn_line_costs_only_itself(train, score, table):
    train("runs/0")
    score("runs/0", ADAPTING)
    final = train("runs/0", resume=True, train_iter=14).score
    rows, text = table()
    assert list(rows.values()) == [(1, final)]
    assert "trained on after them: line 1 of runs/0/eval.jsonl" in text
    assert "no demonstration, at iteration 12" in Path("runs/0/report.html").read_text()
    with Path("runs/0/eval.jsonl").open("a") as file:
        file.write('{"status": "fini')
    again = score("runs/0", ADAPTING)
    assert table()[0][ALONE, "Prompt-DT"] == (1, again)


def test_rows_give_the_logs_the_expert_and_the_random_policy(train, score, table):
    own = train("runs/0").score
    score("runs/0", ADAPTING)
    store = behaviour_data(toy_family(), "expert", Order(6, 2, seed=0))
    logs = store.returns[np.isin(store.task_ids, (2, 7)) & ~store.is_prompt].mean()
    played = toy_family().behaviour_returns([2, 7])
    # The expert covers 0.4 of the 0.56 in its first step, and is then within its noise of the goal.
    assert played["random"] < -6 and -0.5 < played["expert"] < -0.16
    references = {"Logs": logs, "Expert": played["expert"], "Random policy": played["random"]}
    assert table("reference")[0] == {
        (d, row): (0, v) for d in (SHOWN, ALONE) for row, v in references.items()
    }
    share = (own - played["random"]) / (played["expert"] - played["random"])
    assert table("normalised")[0][SHOWN, "Prompt-DT"] == (1, 100 * share)


def test_a_run_of_release_1_reports_with_its_old_and_new_evaluations(repository, score, table):
    shutil.copytree(repository / "tests/fixtures/version_1", ".", dirs_exist_ok=True)
    for folder in ("run", "metadiffuser_run"):
        own = json.loads(Path(folder, "result.json").read_text())
        config = json.loads(Path(folder, "config.json").read_text())
        config["evaluator"]["context"] = "own"
        Path(folder, "eval.jsonl").write_text(json.dumps(own | {"score": -7.0, "config": config}) + "\n")
        score(folder)
        rows = {dataset.partition(" ")[2]: row for (dataset, _), row in table(folder=folder)[0].items()}
        assert rows == {"(with demonstrations)": (1, own["score"]), "(with its own first episode)": (1, -7)}
        assert Path(folder, "report.html").read_text().count("Later evaluation") == 2


def test_a_family_in_a_config_file_has_references_once_its_code_is_given(cli, table):
    Path("mine.py").write_text(
        "import dingen\nfrom tests.support.toy import Toy, toy_config\n"
        "@dingen.ENV_REGISTRY.register('mine')\nclass Mine(Toy): pass\n"
        "main_config = toy_config() | {'env': {'type': 'mine'}}\n"
    )
    dingen.serial_pipeline("mine.py", run_dir="runs/0", train_iter=1)
    del dingen.ENV_REGISTRY._modules["mine"], dingen.ENV_REGISTRY._entries["mine"]
    rows, text = table("reference")
    assert (list(rows), "give the config that defines it with -c" in text) == ([("mine", "Logs")], True)
    assert "Random policy" in cli("report", "runs", "-c", "mine.py").stdout
