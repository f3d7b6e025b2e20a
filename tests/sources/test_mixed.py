"""Learning from logs, and going on in the env."""

import numpy as np
import pytest
import torch

import dingen
from dingen.modes.assembly import assemble
from dingen.modes.launch import plan
from tests.support.files import metrics
from tests.support.toy import toy_config


def config(name, quality="random", **collector):
    policy = {"type": name, "model": {"hidden_sizes": [32, 32]}, "learn": {"batch_size": 64}}
    return toy_config() | {
        "policy": policy,
        "dataset": {"quality": quality, "episodes_per_task": 2},
        "collector": {"type": "mixed", "env_num": 2, **collector},
    }


def source_of(values):
    (job,) = plan("serial_pipeline", values, [], {}, None, False)
    assembly = assemble(job.config, to_train=True)
    return assembly.feed(fit_statistics=True).source, assembly.task.run_episodes.training.episodes


def logged_rows(batch, logs):
    return np.isin(batch["actions"][:, 0].numpy(), logs.actions[:, 0]).tolist()


def test_batches_are_all_logged_at_first_and_then_have_the_share_that_is_asked_for():
    source, logs = source_of(config("iql", offline_iter=2, dataset_share=0.25, random_steps=8))
    assert all(logged_rows(source.next_batch(1), logs))
    assert source.env_step == 0
    assert logged_rows(source.next_batch(2), logs) == [True] * 16 + [False] * 48
    assert source.env_step == 10
    assert source.iterations_for(12) == 2 + 4
    np.testing.assert_allclose(source.policy.observation_scaler.mean, logs.observations.mean(0), atol=1e-6)


def test_a_logged_step_comes_with_the_parameters_of_its_training_task():
    source, logs = source_of(config("sac"))
    batch, task_of_step = source.next_batch(0), np.repeat(logs.task_ids, logs.lengths)
    steps = [logs.actions[:, 0].tolist().index(action) for action in batch["actions"][:32, 0].tolist()]
    np.testing.assert_allclose(
        batch["task_parameters"][:32], source.family.parameters[task_of_step[steps]], 1e-6
    )
    assert set(source.tasks).isdisjoint(source.family.test_tasks)


@pytest.mark.parametrize(("noise", "std"), [({}, 0.1), ({"action_noise": 0.0}, 0.0)])
def test_td3bc_explores_with_noise(noise, std):
    source, _ = source_of(config("td3bc", env_num=400, **noise))
    source.next_batch(0)
    steps = {name: torch.from_numpy(rows) for name, rows in source.buffer.oldest_first().items()}
    offsets = steps["actions"] - source.policy.decide(steps["observations"]).detach()
    assert float((offsets / source.policy.action_scaler.radius).std()) == pytest.approx(std, abs=0.015)


@pytest.mark.slow
def test_sac_learns_from_both():
    run = dingen.serial_pipeline(config("sac", offline_iter=100), train_iter=800)
    # Standing still earns -6.7.
    assert run.score > -3
    assert run.env_step == 700


@pytest.mark.parametrize("name", ["iql", "td3bc", "rebrac", "fql"])
def test_an_offline_run_goes_on_in_the_env_and_that_resumes(name):
    first = dingen.serial_pipeline(config(name) | {"collector": None}, train_iter=10)
    start = {"policy.init_from": str(first.run_dir)}
    second = dingen.serial_pipeline(config(name), overrides=start, train_iter=10)
    assert (first.env_step, second.env_step, second.initial_score) == (0, 10, first.score)
    resumed = dingen.serial_pipeline(run_dir=second.run_dir, resume=True, train_iter=40)
    assert resumed.env_step == 40
    assert "train_return" in {key for line in metrics(resumed.run_dir) for key in line}
    with pytest.raises(dingen.UserError, match=r"collector\.type was 'dataset' and is now 'mixed'"):
        dingen.serial_pipeline(config(name), run_dir=first.run_dir, resume=True, train_iter=20)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"policy.type": "bc"}, "'bc' learns from 'dataset'"),
        ({"collector.type": None}, "Remove it, or set collector.type to mixed"),
        ({"collector.action_repeat": 2}, "collector.action_repeat"),
    ],
)
def test_what_cannot_be_mixed_is_refused(change, words):
    with pytest.raises(dingen.UserError, match=words):
        dingen.serial_pipeline(config("iql"), overrides=change)
