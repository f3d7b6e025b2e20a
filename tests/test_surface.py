"""What a release promises: its names, and that what users have stored still opens."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dingen
from entry.config_reference import PAGE, page
from tests.support.files import stored_result
from tests.support.policies import weights_of
from tests.support.surface import LIST, documented, surface
from tests.support.toy import toy_config

STORED = Path(__file__).parent / "fixtures" / "version_1"


def test_the_docs_list_every_public_name_and_no_other():
    assert sorted(documented()[0]) == dingen.__all__


def test_the_surface_is_the_listed_one():
    """Only ever add to the list: see docs/contributing.md."""
    assert surface() == LIST.read_text().splitlines()


def test_the_config_reference_is_current_and_explains_every_key():
    assert page() == PAGE.read_text(encoding="utf-8"), "Run: python entry/config_reference.py"
    assert "|  |" not in page()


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
    assert weights_of(name) == json.loads((STORED / "weights.json").read_text())[name]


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
