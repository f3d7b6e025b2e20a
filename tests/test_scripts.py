"""The scripts in entry/ that users run."""

import csv

import pytest
import torch


@pytest.mark.slow
def test_the_meta_rl_table_scores_each_method_in_both_ways(python, repository, tmp_path):
    short = ["overrides={pipeline.train_iter: 6}", "sweep.overrides={pipeline.train_iter: 6}", "seeds=[0]"]
    words = [f"-o{assignment}" for assignment in short]
    outcome = python(
        repository / "entry" / "meta_rl_table.py", "dark_room", "--out", "out", *words, timeout=900
    )
    assert outcome.returncode == 0, outcome.stderr
    with (tmp_path / "out" / "table.csv").open(encoding="utf-8-sig") as file:
        scored = {
            (row["dataset"], row["method"]) for row in csv.DictReader(file) if row["measure"] == "score"
        }
    assert len(scored) == 4 * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU")
def test_the_gpu_check_says_what_to_do_without_one(python, repository):
    outcome = python(repository / "entry" / "gpu_check.py")
    assert (outcome.returncode, "GPU_PYTHON" in outcome.stderr, outcome.stdout) == (1, True, "")


@pytest.mark.slow
def test_the_gpu_check_reports_a_poor_score_and_ends_in_its_time(python, repository):
    outcome = python(repository / "entry" / "gpu_check.py", "--cpu", "--train-iter", 3, "--minutes", 2)
    lines = outcome.stdout.splitlines()
    assert (outcome.returncode, lines[0], lines[-1]) == (1, "```text", "```")
    assert lines[3].startswith("FAILED  cheetah_vel_prompt_dt") and "where -35 passes" in lines[3]
