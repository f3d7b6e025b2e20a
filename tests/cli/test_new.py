from pathlib import Path

import numpy as np
import pytest

from tests.support.files import stored_result


@pytest.fixture
def site(cli, python, tmp_path):
    assert cli("new", "plugins/My-Idea").exit_code == 0
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", "site"]
    installed = python("-m", "pip", "install", *options, "./plugins/My-Idea")
    assert installed.returncode == 0, installed.stderr
    return [tmp_path / "site"]


def test_the_new_package_installs_and_passes_its_own_tests(site, python):
    outcome = python("-m", "pytest", "plugins/My-Idea/tests", path=site)
    assert "2 passed" in outcome.stdout, outcome.stdout
    assert sum(len(own.read_text().splitlines()) for own in (site[0] / "my_idea").glob("*.py")) < 60


@pytest.mark.slow
def test_its_policy_learns_from_a_csv_log_in_every_mode(site, python):
    states = np.random.default_rng(0).uniform(-1, 1, 500)
    rows = (f"{step // 50},{state},{-state},0" for step, state in enumerate(states))
    Path("log.csv").write_text("\n".join(["episode,obs_0,action_0,reward", *rows]))
    Path("grid.yaml").write_text("configs: [my_idea]\nseeds: [0]")
    words = ["-o", "env.type=logs", "-o", "dataset.path=log.csv", "--train-iter", 100]
    for mode in (
        ["serial_pipeline", "-c", "my_idea"],
        ["distributed_pipeline", "-c", "my_idea", "--nproc", 2],
        ["benchmark", "-c", "grid.yaml"],
    ):
        outcome = python("-m", "dingen", "-m", *mode, *words, "--run-dir", mode[0], path=site)
        assert outcome.returncode == 0, outcome.stderr
        assert stored_result(next(Path(mode[0]).rglob("result.json")).parent)["score"] > -0.01


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("2fast", "cannot name"),
        ("class", "cannot name"),
        ("iql", "already a"),
        ("json", "already a"),
        ("here", "exists"),
    ],
)
def test_a_name_that_would_not_work_is_refused(name, message, cli):
    Path("here").mkdir()
    outcome = cli("new", name)
    assert (outcome.exit_code, message in outcome.stderr) == (2, True)
    assert [own.name for own in Path().rglob("*")] == ["here"]
