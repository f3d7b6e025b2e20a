"""`-m benchmark` with a sweep."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import dingen
from dingen.report.runs import find_runs
from tests.support.files import stored_result
from tests.support.processes import wait_for
from tests.support.toy import toy_config

# The score is known: validation tasks favour x=2, and test tasks x=3.
CONFIG = """
import dingen
from tests.support.toy import toy_config

@dingen.POLICY_REGISTRY.register("dial")
class Dial(dingen.POLICY_REGISTRY.get("bc")):
    class Config(dingen.POLICY_REGISTRY.get("bc").Config):
        x: float = 0
        n: int = 0

@dingen.EVALUATOR_REGISTRY.register("known")
class Known(dingen.Evaluator):
    def evaluate(self, policy, seed):
        x = policy.config.x
        if x == 8:
            raise OSError("no room")
        best = 3 if self.tasks == [2, 7] else 2
        score = float("nan") if x == 9 else policy.config.n - (x - best) ** 2
        return dingen.Evaluation(score, dict.fromkeys(self.tasks, score))

main_config = toy_config() | dict(
    exp_name="dial", evaluator=dict(type="known"), pipeline=dict(train_iter=1),
    policy=dict(type="dial", model=dict(hidden_sizes=[4]), learn=dict(batch_size=4)),
    loggers=dict(tensorboard=dict(enabled=False)),
)
"""
HOME = Path("runs/grid/toy/dial")


def grid(sweep, configs="[dial.py]", more=""):
    Path("dial.py").write_text(CONFIG)
    Path("grid.yaml").write_text(f"configs: {configs}\nsweep: {{{sweep}}}\n{more}")
    return "-m", "benchmark", "-c", "grid.yaml"


def record(folder=HOME):
    return json.loads((folder / "sweep.json").read_text())


def scores(folder=HOME):
    return [trial["scores"] for trial in record(folder)["trials"]]


@pytest.fixture
def cells(cli, monkeypatch):
    """Runs each cell's command in this process, which spares it the import of torch."""
    seen = SimpleNamespace(started=[], before=lambda folder: None)

    def start(command, log, threads):
        folder = Path(command[command.index("--run-dir") + 1]).relative_to(Path.cwd())
        seen.started.append("/".join(folder.parts[3:]))
        if (status := seen.before(folder)) is None:
            outcome = cli(*command[3:])
            log.write_text(outcome.output)
            status = outcome.exit_code
        return SimpleNamespace(poll=lambda: status, terminate=lambda: None)

    monkeypatch.setattr("dingen.modes.grids.pool.start_process", start)
    monkeypatch.setattr("dingen.modes.grids.pool._POLL_SECONDS", 0)
    return seen


def test_each_config_has_a_winner_by_validation_and_only_that_is_tested(cli, cells):
    words = grid(
        "space: {policy.x: [3, 2]}, by_config: {other: {policy: {x: [4, 5], n: [10]}}}",
        "{dial: dial.py, other: dial.py}",
    )
    outcome = cli(*words)
    assert outcome.exit_code == 0, outcome.output
    assert (scores(), scores(HOME.with_name("other"))) == ([{"10": -1}, {"10": 0}], [{"10": 6}, {"10": 1}])
    trial = stored_result(HOME / "trials/0/seed10")
    assert (trial["scored_on"], list(trial["per_task"])) == ("validation tasks", ["3", "8"])
    assert cells.started[4:] == ["dial/seed0", "other/seed0"]
    # x=3 would have scored 0 on the test tasks.
    tested = [(run.method, run.result.score, run.result.scored_on) for run in find_runs(["runs"])]
    assert tested == [("Dial", -1, "held-out tasks"), ("other", 9, "held-out tasks")]
    assert "trial" not in Path("runs/grid/results.csv").read_text()
    for text in (outcome.stdout, Path("runs/grid/sweep.md").read_text()):
        assert "each method had 2 trials of a grid search, each on seed 10" in text
        assert "policy.x=4, policy.n=10" in text

    # Neither the trials nor the finished seeds are needed again.
    shutil.rmtree(HOME / "trials")
    assert cli(*words, "-s", 0, "-s", 1, "-o", "loggers.tensorboard.enabled=true").exit_code == 0
    assert cells.started[6:] == ["dial/seed1", "other/seed1"]
    for change, message in (
        ("sweep.space={policy.x: [3, 1]}", "policy.x: [3, 2]' and is now 'policy.x: [3, 1]"),
        ("sweep.seeds=[11]", "sweep.seeds was [10] and is now [11]"),
        ("policy.learn.batch_size=8", "policy.learn.batch_size was 4 and is now 8"),
        ("sweep=null", "has finished with other settings"),
    ):
        outcome = cli(*words, "-o", change)
        assert (outcome.exit_code, message in outcome.stderr) == (2, True), outcome.output
    (HOME / "sweep.json").write_text("{")
    assert "sweep.json is damaged" in cli(*words).stderr
    (HOME / "sweep.json").unlink()
    assert "holds runs that this sweep did not choose" in cli(*words).stderr


def test_a_trial_that_fails_cannot_win_and_one_that_is_killed_gets_another_try(cli, cells):
    # The fourth to start is the last trial.
    cells.before = lambda folder: -9 if len(cells.started) == 4 else None
    outcome = cli(
        *grid("space: {policy.x: [9, 8, 5, 4]}, overrides: {pipeline.train_iter: 2}", more="workers: 1")
    )
    assert outcome.exit_code == 0, outcome.output
    assert (scores(), record()["winner"]) == ([{}, {}, {"10": -9}, {"10": -4}], 3)
    assert [cells.started.count(f"dial/trials/{n}/seed10") for n in range(4)] == [1, 2, 1, 2]
    assert "Trial 0 of dial on toy (policy.x=9) failed on seed 10" in outcome.stderr
    assert "gave the score nan" in Path("runs/grid/sweep.md").read_text()
    assert [stored_result(HOME / run)["train_iter"] for run in ("trials/3/seed10", "seed0")] == [2, 1]


def test_when_every_trial_fails_nothing_is_tested_and_the_search_can_start_again(cli, cells):
    outcome = cli(*grid("space: {policy.x: [9]}"))
    assert (outcome.exit_code, "Every trial failed" in outcome.stderr) == (1, True)
    assert cells.started == ["dial/trials/0/seed10"]
    assert cli(*grid("space: {policy.x: [1]}")).exit_code == 0
    assert stored_result(HOME / "seed0")["score"] == -4


OPTUNA = "space: {policy.x: {low: 0, high: 5}}, search: optuna, trials: 4, round_size: 1"


def test_optuna_finds_the_same_winner_whatever_the_workers_and_the_stops(cli, cells):
    words = grid(OPTUNA)
    assert cli(*words, "--run-dir", "runs/whole", "-o", "workers=3").exit_code == 0

    def die(folder):
        if len(cells.started) % 3 == 0:
            raise KeyboardInterrupt

    cells.started.clear()
    cells.before = die
    assert [cli(*words, "-o", "workers=1").exit_code for _ in range(3)] == [130, 130, 0]
    whole = Path("runs/whole/toy/dial")
    assert (scores(), record()["winner"]) == (scores(whole), record(whole)["winner"])
    best = min((trial["values"]["policy.x"] for trial in record()["trials"]), key=lambda x: abs(x - 2))
    assert stored_result(HOME / "seed0")["score"] == -((best - 3) ** 2)


def test_on_logs_the_least_action_error_wins(cli, cells):
    Path("toy.json").write_text(json.dumps(toy_config()))
    assert cli("-m", "collect", "-c", "toy.json", "-o", "dataset.path=logs").exit_code == 0
    config = {"env": {"type": "logs"}, "dataset": {"path": "logs"}}
    Path("bc.json").write_text(
        json.dumps(config | {"policy": {"type": "bc", "model": {"hidden_sizes": [8]}}})
    )
    words = grid("space: {policy.learn.learning_rate: [1e-9, 1e-2]}", "{bc: bc.json}", "datasets: {d: logs}")
    assert cli(*words, "--train-iter", 10).exit_code == 0
    results = [stored_result(Path(f"runs/grid/d/bc/trials/{n}/seed10")) for n in (0, 1)]
    errors = [sum(row["action error"] for row in result["table"]) for result in results]
    assert errors[0] != errors[1]
    assert record(Path("runs/grid/d/bc"))["winner"] == errors.index(min(errors))


SINGLE = "overrides: {env: null, env.type: gym_pendulum, env.episode_length: 5, dataset.quality: random%s}"


def test_a_single_task_is_tuned_on_other_seeds_and_the_account_says_so(cli, cells):
    outcome = cli(*grid("space: {policy.x: [2]}, seeds: [10, 11]", more=SINGLE % ""))
    assert outcome.exit_code == 0, outcome.output
    assert cells.started == ["dial/trials/0/seed10", "dial/trials/0/seed11", "dial/seed0"]
    assert "That is tuning with the simulator" in outcome.stdout
    assert len(find_runs(["runs"])) == 1


def test_a_start_that_has_learned_from_the_validation_tasks_is_refused(cli, cells):
    words = grid("space: {policy.x: [1, 2]}", more="workers: 1")
    dingen.serial_pipeline("dial.py", run_dir="start")
    outcome = cli(*words, "-o", "policy.init_from=start")
    assert (outcome.exit_code, "was scored on seen tasks" in outcome.stderr) == (2, True), outcome.output
    assert (len(cells.started), record()["winner"]) == (1, None)


X = "space: {policy.x: [1, 2]}"
TWO = "{a: dial.py, b: dial.py}"


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (["spaces: {}"], "sweep.spaces: unknown key. Did you mean 'space'"),
        ([""], "nothing to tune in dial"),
        (["space: {policy.model.widht: [1]}"], "policy.model.widht: unknown key"),
        (["space: {policy.learn.batch_size: [8, -1]}"], "would give dial policy.learn.batch_size=-1"),
        (["space: {policy.n: {low: 1, high: 9}}, search: random, trials: 2"], "Add `integer: true`"),
        (["space: {policy.x: {low: 1, high: 9}}"], "Give its range `points`"),
        (["space: {seed: [1, 2]}"], "cannot tune seed"),
        (["space: {evaluator: [{split: test}]}"], "cannot tune evaluator.split"),
        (["space: {dataset.quality: [expert, random]}"], "cannot tune dataset.quality"),
        ([f"{X}, overrides: {{evaluator.split: test}}"], "sweep.overrides sets evaluator.split"),
        ([f"{X}, overrides: {{policy.y: 1}}"], "sweep.overrides do not suit dial"),
        ([f"{X}, search: random"], "sweep.trials: is missing"),
        ([f"{X}, search: random, trials: 3"], "only 2 different settings"),
        ([f"{X}, trials: 3"], "tries all 2 combinations, but sweep.trials is 3"),
        ([f"{X}, seeds: [0]"], "sweep.seeds: has [0], and so has `seeds`"),
        ([f"{X}, by_config: {{dail: {{}}}}"], "Did you mean 'dial'"),
        ([f"{X}, by_config: {{b: {{policy.n: [1, 2]}}}}", TWO], "b would get 4 trials and a 2"),
        ([X, TWO, "overrides: {policy.x: 1}"], "tunes policy.x, but an override or a flag sets"),
        ([X, TWO, "overrides: {evaluator.split: validation}"], "a sweep sets it for its trials"),
        ([X, TWO, SINGLE % ", evaluator.type: action_error"], "very episodes that are trained on"),
    ],
)
def test_a_mistake_is_named_before_any_work(parts, words, cli):
    outcome = cli(*grid(*parts))
    assert (outcome.exit_code, words in outcome.stderr, Path("runs").exists()) == (2, True, False), (
        outcome.output
    )


def test_only_optunas_search_needs_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    outcome = cli(*grid(OPTUNA))
    assert (outcome.exit_code, outcome.stderr.endswith("Run: pip install 'dingen[optuna]'\n")) == (2, True)


@pytest.mark.slow
def test_a_sweep_that_is_killed_resumes_to_the_same_winner(cli, cells, python):
    words = grid(OPTUNA.replace("trials: 4", "trials: 3"), more="workers: 1")
    assert cli(*words, "--run-dir", "runs/whole").exit_code == 0
    command = [sys.executable, "-m", "dingen", *words]
    process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL)
    try:
        wait_for((HOME / "trials/1/seed10/config.json").exists, 300)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert record()["winner"] is None
    outcome = python(*command[1:])
    assert outcome.returncode == 0, outcome.stderr
    whole = Path("runs/whole/toy/dial")
    assert (scores(), record()["winner"]) == (scores(whole), record(whole)["winner"])
    assert stored_result(HOME / "seed0")["score"] == stored_result(whole / "seed0")["score"]
