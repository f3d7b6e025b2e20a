import csv
import runpy
import statistics
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.files import snapshot, stored_result

SHORT = ["-o", "pipeline.train_iter=2", "-o", "evaluator.episodes_per_task=1"]


@pytest.fixture
def script(repository):
    """Return the script's names, with one method and one baseline left in its list."""
    names = runpy.run_path(str(repository / "entry" / "comparison_table.py"))
    for method in set(names["_METHODS"]) - {"prompt_dt", "mt_bc"}:
        names["_METHODS"].pop(method)
    names["_PUBLISHED"]["point_robot"] = {"prompt_dt": -4.5}
    return names


def run(script, *words):
    return CliRunner().invoke(script["main"], ["point_robot", "--out", "out", *words], catch_exceptions=False)


@pytest.mark.slow
def test_it_writes_both_tables_skips_finished_runs_and_refuses_other_settings(script):
    assert run(script, *SHORT, "-s", "0", "--jobs", "2").exit_code == 0
    first = snapshot(Path("out/point_robot_prompt_dt/seed0"))
    outcome = run(script, *SHORT, "-s", "0", "-s", "1", "--jobs", "2")
    assert "2 of 4 runs have finished already" in outcome.output
    assert snapshot(Path("out/point_robot_prompt_dt/seed0")) == first

    rows = {row["method"]: row for row in csv.DictReader(Path("out/table.csv").read_text().splitlines())}
    scores = [stored_result(Path(f"out/point_robot_mt_bc/seed{seed}"))["score"] for seed in (0, 1)]
    mean, spread = statistics.mean(scores), statistics.stdev(scores)
    assert list(rows) == ["prompt_dt", "mt_bc", "behaviour", "random"]
    assert [float(rows["mt_bc"][key]) for key in ("mean", "std", "seeds")] == pytest.approx([mean, spread, 2])
    assert f"{mean:.2f} ± {spread:.2f}" in Path("out/table.md").read_text(encoding="utf-8")

    refused = run(script, "-o", "pipeline.train_iter=3")
    assert refused.exit_code == 2
    assert "other settings" in refused.stderr


@pytest.mark.slow
def test_a_failed_run_is_named_and_gives_no_cell(script):
    outcome = run(script, "-s", "0", "-o", "env.test_tasks=[99]", "--jobs", "2")
    assert outcome.exit_code == 2
    assert "env.test_tasks is [99]" in outcome.output
    assert not Path("out/table.md").exists()


def test_the_gap_is_closed_by_the_better_main_method_and_by_no_baseline(script):
    means = {"prompt_dt": -6.0, "metadiffuser": -5.0, "mt_bc": -1.0, "behaviour": -4.0, "random": -14.0}
    rows = [
        {"family": "point_robot", "method": name, "mean": mean, "success": None}
        for name, mean in means.items()
    ]
    assert "| 90% " in script["as_markdown"](rows)
