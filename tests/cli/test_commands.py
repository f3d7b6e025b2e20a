import json
import statistics
from pathlib import Path

import numpy as np
import pytest

import dingen
from tests.support.files import metrics, same_weights, snapshot, stored_result, write_prompt_files


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--help"], 0),
        (["-q", "policy"], 0),
        (["-q", "config"], 0),
        (["-m", "serial_pipeline", "-c", "cheetah_vel_prompt_dt", "-o", "polcy.use_prompt=false"], 2),
        (["-m", "serial_pipeline", "-c", "cheetah_vel_prompt_dt", "-o", "policy.type=promt_dt"], 2),
        (["-m", "serial_pipeline", "-c", "cheetah_vel_prompt_dt", "-o", "evaluator.type=mta"], 2),
        (["-m", "serial_pipeline", "-c", "cheetah_vel_prompt_dt", "-o", "policy.model.type=x"], 2),
    ],
)
def test_quick_answers_import_nothing_heavy(python, words, status):
    outcome = python("-X", "importtime", "-m", "dingen", *words)
    imported = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    assert outcome.returncode == status
    assert "click" in imported
    assert not imported & {"torch", "numpy", "gymnasium", "matplotlib"}


def test_query_lists_a_registry_with_summaries(cli):
    (row,) = [line for line in cli("-q", "env").stdout.splitlines() if line.startswith("cheetah_vel")]
    assert "dizoo" in row
    assert "target speed" in row


def test_query_shows_every_field_with_default_and_meaning(cli):
    rows = {
        line.split()[0]: line for line in cli("-q", "policy", "prompt_dt").stdout.splitlines() if line.strip()
    }
    assert rows["learn.batch_size"].split()[1:3] == ["48", "Samples"]
    assert "prompt_transformer" in rows["model.type"]
    assert {"use_prompt", "model.width", "init_from"} <= rows.keys()


def test_query_of_a_zoo_config_prints_a_config_that_runs(cli):
    resolved = json.loads(cli("-q", "config", "cheetah_vel_prompt_dt_paper").stdout)
    assert resolved["policy"]["learn"]["batch_size"] == 560
    assert resolved["evaluator"]["type"] == "meta"


def test_a_run_leaves_the_whole_folder(cli, toy_file):
    outcome = cli("-m", "serial_pipeline", "-c", toy_file, "--train-iter", "1e1")
    (folder,) = Path("runs").iterdir()
    result = stored_result(folder)
    assert (result["status"], result["train_iter"], list(result["per_task"])) == ("finished", 10, ["2", "7"])
    assert result["score"] == pytest.approx(statistics.mean(result["per_task"].values()))
    assert result["initial_score"] != result["score"]
    assert result["wall_seconds"] > 0
    assert [line["train_iter"] for line in metrics(folder)] == [4, 8, 10]
    assert all(line["loss"] > 0 for line in metrics(folder))
    assert [path.name for path in sorted((folder / "ckpt").iterdir())] == ["iter_000000006", "iter_000000010"]
    assert b"loss" in next((folder / "tb").iterdir()).read_bytes()
    assert (folder / "report.html").is_file()
    assert f"Score on held-out tasks: {result['score']:.2f}" in outcome.stdout
    assert "target position" in outcome.stdout
    assert "left" in outcome.stderr
    assert "\r" not in outcome.stderr


def test_each_run_gets_a_new_folder_under_runs(cli, toy_file):
    for _ in range(2):
        assert cli("-m", "serial_pipeline", "-c", toy_file, "-o", "exp_name=../a b").exit_code == 0
    assert [path.name[:9] for path in Path("runs").iterdir()] == ["a_b-seed0"] * 2


def test_stored_config_repeats_the_run(cli, train):
    first = train("first", {"policy.model.dropout": 0.1}, seed=3)
    assert (
        cli("-m", "serial_pipeline", "-c", first.run_dir / "config.json", "--run-dir", "second").exit_code
        == 0
    )
    assert same_weights(first.run_dir, "second")


def test_several_seeds_print_mean_and_spread(cli, toy_file):
    outcome = cli("-m", "serial_pipeline", "-c", toy_file, "-s", 0, "-s", 5, "--run-dir", "out")
    scores = [stored_result(Path("out", name))["score"] for name in ("seed0", "seed5")]
    summary = f"{sum(scores) / 2:.2f} ± {abs(scores[0] - scores[1]) / 2**0.5:.2f}"
    assert not same_weights("out/seed0", "out/seed5")
    assert summary in outcome.stdout
    assert summary in cli("-m", "eval", "--run-dir", "out").stdout


def test_eval_repeats_the_score_and_changes_only_the_report_of_the_run(cli, train):
    result = train(seed=4)
    before = snapshot(result.run_dir)
    assert cli("-m", "eval", "--run-dir", result.run_dir).exit_code == 0
    after = snapshot(result.run_dir)
    assert json.loads(after.pop(result.run_dir / "eval.jsonl"))["score"] == result.score
    assert after.pop(result.run_dir / "report.html") != before.pop(result.run_dir / "report.html")
    assert after == before


def test_eval_on_tasks_that_were_trained_on_says_so(cli, train):
    run_dir = train().run_dir
    for override in ("evaluator.split=validation", "env.test_tasks=[0]"):
        assert "Score on seen tasks" in cli("-m", "eval", "--run-dir", run_dir, "-o", override).stdout


def test_eval_of_a_single_checkpoint(cli, train, toy_file):
    run_dir = train().run_dir
    checkpoint = run_dir / "ckpt" / "iter_000000006"
    early = cli("-m", "eval", "-c", toy_file, "-o", f"policy.init_from={checkpoint}")
    assert f"{train('short', train_iter=6).score:.2f}" in early.stdout


@pytest.mark.parametrize("place", [["-o", "dataset.path=my data"], ["--run-dir", "my data"]])
def test_collect_writes_the_data_that_training_makes_itself(cli, toy_file, train, place):
    assert cli("-m", "collect", "-c", toy_file, *place).exit_code == 0
    facts = json.loads(cli("data", "info", "my data", "--json").stdout)
    assert (facts["format"], facts["tasks"], facts["episodes"], facts["steps"]) == ("dingen", 10, 80, 960)
    assert same_weights(train("own").run_dir, train("given", {"dataset.path": "my data"}).run_dir)
    again = cli("-m", "collect", "-c", toy_file, *place)
    assert again.exit_code == 2
    assert "already exists" in again.stderr


def test_collect_refuses_a_broken_link_before_it_starts(cli, toy_file):
    Path("data").symlink_to("nowhere")
    outcome = cli("-m", "collect", "-c", toy_file, "-o", "dataset.path=data")
    assert (outcome.exit_code, "already exists" in outcome.stderr) == (2, True), outcome.output


def test_collect_follows_quality_and_seed(cli, toy_file):
    for name, words in {"a": [], "b": ["-s", 1], "c": ["-o", "dataset.quality=random"]}.items():
        cli("-m", "collect", "-c", toy_file, "--run-dir", name, *words)
    expert, reseeded, random = (dingen.load_dataset(name) for name in "abc")
    assert not np.array_equal(expert.actions, reseeded.actions)
    assert random.returns.mean() < 5 * expert.returns.mean() < 0


def test_collect_with_a_trained_policy(cli, toy_file, train):
    run_dir = train(overrides={"policy.use_prompt": False}).run_dir
    words = ["-m", "collect", "-c", toy_file, "-o", f"policy.init_from={run_dir}", "--run-dir", "data"]
    assert cli(*words).exit_code == 0
    episode, policy = dingen.load_dataset("data")[0], dingen.load_policy(run_dir)
    assert policy.act(episode.observations[0]) == pytest.approx(episode.actions[0], abs=1e-5)


def test_data_info_as_text(cli):
    lines = cli("data", "info", write_prompt_files(Path("data"))).stdout.splitlines()
    assert ["episodes", "30"] in [line.split() for line in lines]
    assert "time limit" in lines[-1]
