"""`-m benchmark`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import dingen
from dingen.cluster.workers import RayCluster
from dingen.modes.benchmark import Benchmark
from tests.support.files import snapshot, stored_result

CONFIG = """
import os, dingen

@dingen.HOOK_REGISTRY.register("crash")
class Crash(dingen.Hook):
    def after_step(self, training):
        if training.config.seed == 1 and training.train_iter == 3 and os.path.exists("crash"):
            os.kill(os.getpid(), 9)

main_config = dict(
    env=dict(type="gym_pendulum"), policy=dict(type="bc"), dataset=dict(episodes_per_task=2),
    hooks=dict(crash={}),
    evaluator=dict(episodes_per_task=1), pipeline=dict(train_iter=4, save_freq=2),
)
"""


def grid(text):
    Path("mine.py").write_text(CONFIG)
    Path("grid.yaml").write_text(text)
    return "-m", "benchmark", "-c", "grid.yaml"


def test_the_grid_has_a_cell_for_each_combination():
    grid(
        "configs: {cloning: mine.py, '../IQL': pendulum_iql}\n"
        "datasets: [random, hopper-medium-v2, {dataset: {quality: expert}}]\n"
        "overrides: [{policy.learn: {learning_rate: 1e-3, batch_size: 8}}, "
        "{policy.learn.learning_rate: 0.1, policy.learn.batch_size: 8}]\n"
        "seeds: [0, 1, 2]\n"
    )
    benchmark = Benchmark("grid.yaml", [5, 6], {"workers": 3, "pipeline.train_iter": 7}, None)
    cells = benchmark.cells
    assert (len({cell.folder for cell in cells}), benchmark.grid.workers) == (2 * 3 * 2 * 2, 3)
    assert {cell.folder.resolve().parents[2] for cell in cells} == {Path("runs/grid").resolve()}
    assert {cell.dataset for cell in cells} == {
        "Pendulum-v1 random",
        "hopper-medium-v2",
        "Pendulum-v1 expert",
    }
    assert [(cell.method, cell.seed) for cell in cells[1:3]] == [
        ("cloning (learn.learning_rate=0.001)", 6),
        ("cloning (learn.learning_rate=0.1)", 5),
    ]
    assert {(cell.config.pipeline.train_iter, cell.config.policy.learn.batch_size) for cell in cells} == {
        (7, 8)
    }


def test_an_empty_section_among_the_overrides_turns_its_component_on():
    grid("configs: [pendulum_bc]\noverrides: {loggers: {tensorboard: {}}}\n")
    (cell,) = Benchmark("grid.yaml", [], {}, None).cells
    assert list(cell.config.loggers) == ["tensorboard"]


def test_a_finished_cell_is_known_by_its_epochs_and_by_its_optional_parts(caplog):
    Path("iql.yaml").write_text(
        "env: {type: gym_pendulum}\ndataset: {episodes_per_task: 2}\nevaluator: {episodes_per_task: 1}\n"
        "policy: {type: iql, epochs: 1, learn: {batch_size: 200}, model: {hidden_sizes: []}}\n"
    )
    grid("configs: [iql.yaml]\n")
    (cell,) = Benchmark("grid.yaml", [], {}, None).cells
    assert dingen.serial_pipeline("iql.yaml", run_dir=cell.folder).train_iter == 2
    assert cell.has_finished() and "policy.epochs" not in caplog.text
    for key, value in {"policy.epochs": 2, "policy.critic_model": {"hidden_sizes": [4]}}.items():
        with pytest.raises(dingen.UserError, match=f"other settings: {key} was"):
            cell.with_overrides({key: value}).has_finished()
    assert dingen.serial_pipeline("iql.yaml", train_iter=1).train_iter == 1
    assert "policy.epochs=1 would be 2 iterations" in caplog.text


def test_a_sweep_prints_the_translation_of_a_di_engine_config_once(caplog):
    Path("theirs.yaml").write_text(
        "env: {type: pendulum}\nenv_manager: {type: base}\npolicy: {type: sac, cuda: false}\n"
    )
    grid("configs: [theirs.yaml]\nsweep: {space: {policy.learn.learning_rate_q: [1e-3, 1e-4]}}\n")
    with caplog.at_level("INFO", "dingen"):
        Benchmark("grid.yaml", [], {}, None)
    assert caplog.text.count("This is a DI-engine config") == 1


def test_a_killed_cell_costs_only_itself_and_a_rerun_does_only_that_one(cli):
    words = grid("configs: [mine.py, no_such_config]\nseeds: [0, 1]\nworkers: 2\n")
    Path("crash").touch()
    outcome = cli(*words)
    assert outcome.exit_code == 1
    for expected in (
        "3 of 4 cells failed",
        "seed 1 failed: It was ended by signal 9",
        "no config file or zoo",
    ):
        assert expected in outcome.stderr
    first, second = sorted(Path("runs/grid").glob("*/mine/seed?"))
    assert f"{stored_result(first)['score']:.2f}" in outcome.stdout
    assert "have not finished" in Path("runs/grid/results.html").read_text()
    before = snapshot(first), first.with_suffix(".log").read_text()
    Path("crash").unlink()
    outcome = cli(*words, "-o", "configs=[mine.py]")
    assert outcome.exit_code == 0, outcome.output
    assert (snapshot(first), first.with_suffix(".log").read_text()) == before
    assert "Resuming from iteration 2" in second.with_suffix(".log").read_text()
    assert "Pendulum-v1,mine,score,2," in Path("runs/grid/results.csv").read_text()
    outcome = cli(*words, "--train-iter", 5)
    assert (outcome.exit_code, "pipeline.train_iter was 4 and is now 5" in outcome.stderr) == (2, True)


@pytest.mark.slow
def test_cells_run_side_by_side_and_a_signal_saves_them_all(python):
    process = python(
        "-m",
        "dingen",
        *grid("configs: [mine.py]\nseeds: [0, 2, 3]\nworkers: 2\n"),
        "--train-iter",
        "1e7",
        wait=False,
    )
    try:
        deadline = time.monotonic() + 120
        while (
            len(list(Path().glob("runs/grid/*/*/*/ckpt"))) < 2
            and process.poll() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
    finally:
        process.send_signal(signal.SIGTERM)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, "same command" in errors) == (143, True)
    assert [stored_result(path)["status"] for path in Path().glob("runs/grid/*/*/seed?")] == [
        "interrupted"
    ] * 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("config: [mine.py]", "Did you mean 'configs'"),
        ("seeds: [0]", "configs: is required"),
        ("configs: [mine.py]\nseeds: 3", "seeds: should be a valid list"),
        ("configs: [mine.py, mine.py]", "Two cells would be"),
        ("configs: [mine.py]\noverrides: {policy.widht: 3}", "policy.widht: unknown key"),
        ("policy: {type: bc}", "the config of one run"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_any_work(text, words, cli):
    outcome = cli(*grid(text))
    assert (outcome.exit_code, words in outcome.stderr, Path("runs").exists()) == (2, True, False), (
        outcome.output
    )


@pytest.mark.slow
def test_cells_run_on_a_ray_cluster(repository):
    # A Ray head asks cloud providers' metadata addresses where it is, so this one gets loopback alone.
    isolated = ["unshare", "--net", "--map-root-user"]
    if (
        sys.platform != "linux"
        or subprocess.run([*isolated, "true"], capture_output=True, check=False).returncode
    ):
        pytest.skip("needs a network namespace of its own")
    words = grid("configs: [mine.py]\nseeds: [0, 1]\n")
    Path("crash").touch()
    command = [*isolated, sys.executable, repository / "tests" / "modes" / "with_ray.py", *words]
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    outcome = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240, check=False)
    assert "1 of 2 cells failed" in outcome.stderr, outcome.stderr
    assert json.loads(outcome.stdout.splitlines()[-1]) == {"status": 1, "jobs": 2}
    assert [stored_result(path.parent)["seed"] for path in Path().glob("runs/grid/*/*/*/result.json")] == [0]


@pytest.fixture
def ray_stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray := MagicMock())
    return ray


def test_a_ray_cell_looks_for_data_where_the_benchmark_does(ray_stand_in, monkeypatch):
    names = ["D4RL_DATASET_DIR", "DINGEN_D4RL_URL", "UNRELATED"]
    for name in names:
        monkeypatch.setenv(name, "set")
    code = f"import os; print(*map(os.environ.get, {names}))"
    RayCluster("auto", 1, 0).start([sys.executable, "-c", code], Path("log"))
    for name in names:
        monkeypatch.delenv(name)
    decorator = ray_stand_in.remote.return_value
    assert decorator.call_args.args[0](*decorator.return_value.remote.call_args.args) == 0
    assert Path("log").read_text().split() == ["set", "set", "None"]


def test_a_fraction_of_several_gpus_is_refused(ray_stand_in):
    with pytest.raises(dingen.UserError, match="give a whole number"):
        RayCluster("auto", 1, 1.5)
