"""What users have stored with a release still opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dingen
from tests.support.files import stored_result
from tests.support.policies import weights_of
from tests.support.spot import drawn
from tests.support.toy import toy_config

STORED = Path(__file__).parent / "fixtures" / "version_1"
RELEASE_2 = STORED.with_name("release_2")
SCORES_OF_RELEASE_2 = json.loads((RELEASE_2 / "expected.json").read_text())


@pytest.fixture
def stored():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_dataset_of_version_1_opens_whole(stored):
    data = dingen.load_dataset("dataset")
    for name, values in stored["dataset"].items():
        assert getattr(data, name).tolist() == values


@pytest.mark.parametrize("path", ["run", "run/ckpt/iter_000000020"])
def test_a_checkpoint_of_version_1_acts_as_it_did(path, stored):
    policy = dingen.load_policy(path)
    policy.reset(dingen.load_dataset("dataset").demonstrations(0))
    actions = [policy.act(np.array([0.1, step / 10]), -1.0) for step in range(3)]
    np.testing.assert_allclose(actions, stored["actions"], atol=1e-5)


@pytest.mark.parametrize("name", json.loads((STORED / "weights.json").read_text()))
def test_a_policys_weights_have_the_names_and_shapes_of_version_1(name):
    stored = json.loads((STORED / "weights.json").read_text())[name].split()
    # Only a policy that acts has scalers. The others' are dropped on loading.
    acts = issubclass(dingen.POLICY_REGISTRY.get(name), dingen.Policy)
    assert weights_of(name).split() == [key for key in stored if acts or "_scaler." not in key]


def test_a_run_folder_of_version_1_is_reported_scored_and_resumed(stored, cli):
    score = stored_result(Path("run"))["score"]
    assert f"{score:.1f}" in cli("report", "run").stdout
    assert cli("-m", "eval", "--run-dir", "run").exit_code == 0
    assert json.loads(Path("run/eval.jsonl").read_text())["score"] == pytest.approx(score, abs=1e-3)
    resumed = dingen.serial_pipeline(run_dir="run", resume=True, train_iter=25)
    assert resumed.score == pytest.approx(stored["score_after_25"], abs=1e-2)


@pytest.mark.parametrize("config", [[], ["-c", "metadiffuser_run/config.json"]])
def test_a_metadiffuser_run_of_release_1_keeps_its_settings(config, stored, cli):
    """Its logs have no prompt set, and all of their episodes were its demonstrations."""
    assert cli("-m", "eval", "--run-dir", "metadiffuser_run", *config).exit_code == 0
    assert json.loads(Path("metadiffuser_run/eval.jsonl").read_text())["score"] == pytest.approx(
        -8.3386, abs=1e-3
    )
    resumed = dingen.serial_pipeline(run_dir="metadiffuser_run", resume=True, train_iter=16)
    assert resumed.score == pytest.approx(-8.0633, abs=1e-2)


def test_the_config_that_made_a_run_of_release_1_still_resumes_it_and_starts_from_it(stored):
    policy = {
        "type": "metadiffuser",
        "model": {"width": 8, "layers": 1},
        "context_model": {"size": 2, "width": 4},
    }
    dataset = {"episodes_per_task": 6, "prompt_episodes_per_task": 0}
    config = toy_config() | {"policy": policy, "dataset": dataset}
    start = {"policy.init_from": "metadiffuser_run", "dataset.best_episodes": 1.0}
    assert dingen.serial_pipeline(config, overrides=start).initial_score == pytest.approx(-8.3386, abs=1e-3)
    resumed = dingen.serial_pipeline(config, run_dir="metadiffuser_run", resume=True, train_iter=16)
    assert resumed.score == pytest.approx(-8.0633, abs=1e-2)


@pytest.fixture
def generative(tmp_path):
    """Runs of release 1 on text and images. Their configs hold the place where they were made."""
    shutil.copytree(STORED.with_name("version_1_generative"), ".", dirs_exist_ok=True)
    for file in tmp_path.rglob("*.json"):
        file.write_text(file.read_text().replace('"/stored/', f'"{tmp_path}/'))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("run", ["text_run", "image_run", "flow_run"])
def test_a_text_or_image_run_of_release_1_generates_is_scored_and_resumes(run, generative, cli):
    expected, policy = generative[run], dingen.load_policy(run)
    if run == "text_run":
        assert policy.answer("ab1") == expected["output"]
    else:
        np.testing.assert_allclose(np.asarray(policy.sample("tall")[0], int), expected["output"], atol=1)
    assert cli("report", run).exit_code == cli("-m", "eval", "--run-dir", run).exit_code == 0
    assert json.loads(Path(run, "eval.jsonl").read_text())["score"] == pytest.approx(
        expected["score"], abs=1e-3
    )
    resumed = dingen.serial_pipeline(run_dir=run, resume=True, train_iter=7)
    assert resumed.score == pytest.approx(expected["score_after_7"], abs=1e-3)
    trained = (weight for weight in dingen.load_policy(run).parameters() if weight.requires_grad)
    total = sum(weight.detach().double().abs().sum() for weight in trained)
    assert float(total) == pytest.approx(expected["weights_after_7"], abs=0.005)


def test_a_dataset_of_version_2_opens_whole_and_a_run_on_its_camera_acts_as_it_did(cli):
    shutil.copytree(STORED.with_name("version_2"), ".", dirs_exist_ok=True)
    expected, data = json.loads(Path("expected.json").read_text()), dingen.load_dataset("dataset")
    np.testing.assert_allclose(data.observations.sum(1), expected["row_sums"], atol=0.01)
    np.testing.assert_allclose(data.final_observations.sum(1), expected["final_sums"], atol=0.01)
    policy = dingen.load_policy("run")
    actions = [policy.act({"arm": [5.0], "eye": drawn(place, 16), "mode": 1})[0] for place in (0, 7)]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    assert cli("-m", "eval", "--run-dir", "run", "-o", "dataset.path=dataset").exit_code == 0
    assert json.loads(Path("run/eval.jsonl").read_text())["score"] == pytest.approx(
        expected["score"], abs=1e-5
    )


@pytest.mark.parametrize("name", SCORES_OF_RELEASE_2)
def test_a_run_of_release_2_scores_as_it_did_and_resumes_with_its_own_settings(name, cli):
    expected, run = SCORES_OF_RELEASE_2[name], shutil.copytree(RELEASE_2 / name, Path("run"))
    assert cli("-m", "eval", "--run-dir", run).exit_code == 0
    assert json.loads((run / "eval.jsonl").read_text())["score"] == pytest.approx(expected["score"], abs=1e-3)
    resumed = dingen.serial_pipeline(run_dir=run, resume=True, train_iter=16)
    assert resumed.score == pytest.approx(expected["score_after_16"], abs=5e-3)


def test_a_sweep_of_release_2_keeps_its_winner_and_runs_nothing_again(cli, monkeypatch):
    shutil.copytree(RELEASE_2, ".", dirs_exist_ok=True)
    monkeypatch.setattr("dingen.modes.grids.pool.start_process", lambda *_: pytest.fail("It ran a cell."))
    outcome = cli("-m", "benchmark", "-c", "grid.yaml", "--run-dir", "sweep")
    assert outcome.exit_code == 0, outcome.output
    assert "policy.learn.learning_rate=0.03" in outcome.stdout
    assert "-6.26" in Path("sweep/results.md").read_text()
