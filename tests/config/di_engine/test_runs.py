"""A DI-engine config trains, resumes and is scored like any other."""

import json
from pathlib import Path

import numpy as np
import pytest

import dingen
from tests.config.di_engine.configs import ALGORITHMS, their_config, their_file
from tests.support.files import same_weights

PENDULUM = {"env": {"type": "pendulum", "act_scale": True}, "policy.collect.data_path": "logs.npz"}
NARROW = {"policy.model.actor_head_hidden_size": 8, "policy.model.critic_head_hidden_size": 4}
SHORT = "-o", "env.episode_length=4"


@pytest.fixture(autouse=True)
def logs():
    rng, ends = np.random.default_rng(0), np.arange(40) % 10 == 9
    steps = {"observations": rng.normal(size=(40, 3)), "actions": rng.uniform(-1, 1, (40, 1))}
    np.savez("logs.npz", **steps, rewards=rng.normal(size=40), terminals=ends & False, timeouts=ends)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_trains(name, cli):
    changes, words = {}, SHORT
    if name in ("promptdt", "metadiffuser"):
        words = "-o", "dataset.episodes_per_task=1", "-o", "dataset.prompt_episodes_per_task=1"
    elif name not in ("sac", "ppo"):
        changes = {"env.type": "pendulum", "policy.collect.data_path": "logs.npz"}
        changes |= {"dataset.data_dir_prefix": "logs.npz"} if name == "dt" else {}
    outcome = cli("-m", "serial_pipeline", "-c", their_file(name, changes), "--train-iter", 4, *words)
    assert outcome.exit_code == 0, outcome.output
    assert outcome.stderr.count("This is a DI-engine config") == 1


def test_resume_eval_and_the_stored_config(cli):
    file = their_file("td3_bc", PENDULUM | NARROW)
    train = "-m", "serial_pipeline", "--train-iter"
    ours = "-c", file, "-o", "policy.learn.alpha=1", *SHORT
    for words in [
        (*train, 6, *ours, "--run-dir", "whole"),
        (*train, 2, *ours, "--run-dir", "parts"),
        (*train, 4, "-c", file, "--run-dir", "parts", "--resume"),
        (*train, 6, "--run-dir", "parts", "--resume"),
        (*train, 6, "-c", "whole/config.json", "--run-dir", "stored"),
    ]:
        outcome = cli(*words)
        assert outcome.exit_code == 0, outcome.output
    assert "DI-engine" not in outcome.output
    assert json.loads(Path("parts/config.json").read_text())["policy"]["alpha"] == 1
    assert all(same_weights("whole", run) for run in ("parts", "stored"))
    assert dingen.load_policy("whole", file).config.unit_actions

    outcome = cli("-m", "eval", "--run-dir", "whole", "-c", file, "-o", "env.n_evaluator_episode=3")
    assert (outcome.exit_code, outcome.stderr) == (0, "")
    assert outcome.stdout.split("\n")[3].split()[0] == "3"
    outcome = cli(*train, 8, "-c", file, "--run-dir", "whole", "--resume", "-o", "policy.learn.alpha=2")
    assert "policy.alpha was 1.0 and is now 2.0" in outcome.stderr


def test_epochs_count_passes_over_the_data():
    config = their_config("bc", PENDULUM | {"policy.learn": {"train_epoch": 2, "batch_size": 16}})
    options = {"overrides": {"env.episode_length": 2}, "run_dir": "run"}
    assert dingen.serial_pipeline(config, **options).train_iter == 2 * 3
    assert dingen.serial_pipeline(config, **options, resume=True, train_iter=7).train_iter == 7


def test_stop_value_ends_the_run_at_the_first_evaluation_after_training_begins():
    config = their_config("bc", PENDULUM | {"env.stop_value": -1e6, "policy.eval.evaluator.eval_freq": 3})
    result = dingen.serial_pipeline(config, overrides={"env.episode_length": 2})
    assert (result.status, result.train_iter) == ("finished", 3)


@pytest.mark.slow
def test_several_processes_train_it_and_one_prints_the_translation(python):
    file = their_file("iql", PENDULUM | NARROW)
    outcome = python(
        *("-m", "dingen", "-m", "distributed_pipeline", "--nproc", 2, "-c", file, "--train-iter", 4, *SHORT)
    )
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stderr.count("This is a DI-engine config") == 1
