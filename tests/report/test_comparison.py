"""`dingen report`, on run folders with chosen scores."""

import base64
import csv
import re
from pathlib import Path

import numpy as np
import pytest

from dingen.report.comparison import Summary
from dingen.report.runs import dataset_name
from dingen.utils.statistics import bootstrap_interval, interquartile_mean, share_above
from tests.support.runs import make_run

pytestmark = pytest.mark.draws


@pytest.fixture
def report(cli):
    """Return the rows of the CSV by dataset, method and measure, and what was printed."""

    def run(*further):
        outcome = cli("report", "runs", "--out", "out.csv", *further)
        assert outcome.exit_code == 0, outcome.output
        with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = {(row["dataset"], row["method"], row["measure"]): row for row in csv.DictReader(file)}
        return rows, outcome.stdout

    return run


@pytest.mark.parametrize(
    ("env", "dataset", "name"),
    [
        ("images", {"type": "digits"}, "images digits"),
        ("images", {"type": "fashion_mnist"}, "images fashion_mnist"),
        ("gym_hopper", {"type": "meta_traj", "quality": "medium"}, "gym_hopper medium"),
        ("lbf", {"type": "meta_traj"}, "lbf"),
    ],
)
def test_datasets_of_one_env_are_told_apart(env, dataset, name):
    assert dataset_name({"env": {"type": env}, "dataset": dataset}) == name


def test_the_statistics_by_hand():
    assert interquartile_mean(np.array([100.0, 1, 2, 4, 8, -50, 9, 0])) == (1 + 2 + 4 + 8) / 4
    assert interquartile_mean(np.array([[1.0, 2, 9]])).tolist() == [4]
    assert share_above(np.array([1.0, 2, 2, 5]), np.array([0, 2, 5])).tolist() == [1, 0.25, 0]
    summary = Summary.of([np.array([0.0, 2, 4]), np.array([10.0, 10])])
    assert (summary.runs, summary.mean, summary.std, summary.iqm) == (5, 6, 1, pytest.approx(16 / 3))


def test_the_bootstrap_draws_within_each_dataset():
    assert bootstrap_interval([np.zeros(3), np.full(3, 8.0)], interquartile_mean) == (4, 4)
    scores = np.random.default_rng(0).normal(size=400)
    low, high = bootstrap_interval([scores], lambda draws: draws.mean(-1))
    assert (high - low) / 2 == pytest.approx(1.96 * scores.std() / 20, rel=0.1)


def test_methods_are_pooled_over_envs_by_their_normalised_scores(report):
    for seed, score in enumerate((1.0, 2.0, 6.0)):
        make_run("hopper_iql", "hopper", seed, score, 10 * score)
        make_run("walker_iql", "walker", seed, 100 * score, 50.0)
    make_run("hopper_bc", "hopper", 0, 7.0, 70.0)
    make_run("hopper_bc", "hopper", 1, None, status="failed")
    rows, text = report()
    own = rows["hopper", "iql", "score"]
    assert [float(own[key]) for key in ("runs", "mean", "std", "iqm_low", "iqm_high")] == [3, 3, 7**0.5, 1, 6]
    assert [float(rows["all datasets", "iql", "normalised"][key]) for key in ("mean", "iqm")] == [40, 42.5]
    assert (rows["hopper", "BC", "score"]["std"], ("all datasets", "BC", "normalised") in rows) == ("", False)
    for words in ("3.00 ± 2.65", "failed or have not finished: runs/7", "lack runs on some dataset: BC"):
        assert words in text


def test_without_references_the_scale_is_stated(report):
    for env, scale in (("a", 1), ("b", 3)):
        make_run("good", env, 0, 40.0 * scale - 10)
        make_run("poor", env, 0, 10.0 * scale - 10)
    rows, text = report()
    assert [float(rows["all datasets", name, "normalised"]["mean"]) for name in ("good", "poor")] == [100, 25]
    assert "no reference scores for a, b" in text


def test_other_settings_are_never_averaged_and_a_repeated_seed_counts_once(report):
    make_run("iql", "a", 0, 1.0, expectile=0.7)
    make_run("iql", "a", 1, 2.0, expectile=0.9)
    make_run("iql", "a", 1, 2.0, expectile=0.9)
    rows, text = report("runs/0")
    assert {names[1]: row["runs"] for names, row in rows.items()} == {
        "iql (expectile=0.7)": "1",
        "iql (expectile=0.9)": "1",
    }
    assert "same settings and seed" in text


def test_a_seed_that_was_resumed_with_smaller_micro_batches_is_of_the_same_method(report):
    make_run("iql", "a", 0, 1.0, learn={"micro_batch_size": None})
    make_run("iql", "a", 1, 2.0, learn={"micro_batch_size": 8})
    rows, _ = report()
    assert {names[1]: row["runs"] for names, row in rows.items()} == {"iql": "2"}


def test_names_stay_text_in_every_format(report):
    name = '=1+1,"<script>alert(1)</script>" | $x_1$ 100% \\end{tabular}\n\x1b[2J 奖励'
    make_run(name, "_007", 0, -1.0)
    make_run("1e3", "_007", 0, -2.0)
    rows, text = report("--out", "out.md", "--out", "out.tex", "--out", "out.html")
    assert [names[1][:6] for names in rows] == ["'=1+1,", "1e3"]
    assert [row["mean"] for row in rows.values()] == ["-1.0", "-2.0"]
    markdown, latex, page = (
        Path(f"out.{suffix}").read_text(encoding="utf-8") for suffix in ("md", "tex", "html")
    )
    assert all("\x1b" not in own and "1e3" in own for own in (text, markdown, latex, page))
    assert r"&lt;/script&gt;" + r'" \| \$x_1\$' in markdown
    assert r"\$x\_1\$ 100\% \textbackslash{}end\{tabular\}" in latex
    assert "<script" not in page + markdown
    assert not re.search(r"(src|href)=.(?!data:)", page)
    charts = [base64.b64decode(chart).decode() for chart in re.findall(r"base64,([^\"]+)", page)]
    assert (len(charts), any("<script" in chart for chart in charts)) == (3, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "not a folder"),
        (["empty"], "no run in"),
        (["runs"], "No run has finished"),
        (["runs", "--out", "a.pdf"], ".html, .csv"),
    ],
)
def test_a_mistake_is_named(words, message, cli):
    Path("empty").mkdir()
    make_run("iql", "a", 0, None, status="interrupted")
    outcome = cli("report", *words)
    assert (outcome.exit_code, message in outcome.stderr) == (2, True)
