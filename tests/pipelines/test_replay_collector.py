import numpy as np
import pytest
import safetensors.torch
import torch

import dingen
from dingen.pipelines.replay_collector import ReplayCollector
from tests.support.files import metrics
from tests.support.toy import build_policy, toy_family


def collected(tasks=(0, 9), wall=1e9, return_steps=1, **settings):
    family = toy_family(wall=wall)
    policy = build_policy("sac", return_steps=return_steps, learn={"batch_size": 4000})
    config = ReplayCollector.Config(random_steps=1000, **settings)
    collector = ReplayCollector(config, family, tasks, policy, seed=0)
    collector.next_batch(0)
    return collector.next_batch(1)


def test_transitions_hold_the_true_next_observation_and_only_true_terminals():
    batch = collected(wall=0.5)
    following = batch["next_observations"][:, 0]
    torch.testing.assert_close(following, batch["observations"][:, 0] + 0.2 * batch["actions"][:, 0])
    assert batch["terminated"].any()
    assert torch.equal(batch["terminated"], following > 0.5)
    assert not collected()["terminated"].any()


def test_relabelling_changes_the_task_and_pays_that_tasks_reward():
    own, relabelled = collected(), collected(relabel=0.6)
    for batch in (own, relabelled):
        assert batch["task_parameters"].unique().tolist() == [-1, 1]
        distance = (batch["next_observations"][:, 0] - batch["task_parameters"][:, 0]).abs()
        torch.testing.assert_close(batch["rewards"][:, 0], -distance)
    # Half of the redrawn tasks are the transition's own.
    assert np.mean((own["task_parameters"] != relabelled["task_parameters"]).numpy()) == pytest.approx(
        0.3, abs=0.03
    )


@pytest.mark.parametrize("relabel", [0, 0.5])
def test_a_longer_transition_follows_one_environment_and_stops_with_its_episode(relabel):
    batch = collected(wall=0.5, return_steps=3, relabel=relabel, capacity=700)
    steps, following = batch["steps"], batch["next_observations"][:, 0]
    assert steps.unique().tolist() == [1, 2, 3]
    assert torch.equal(batch["rewards"] != 0, torch.arange(3) < steps[:, None])
    last_rewards = batch["rewards"].gather(1, steps[:, None] - 1)[:, 0]
    torch.testing.assert_close(last_rewards, -(following - batch["task_parameters"][:, 0]).abs())
    assert torch.equal(batch["terminated"], following > 0.5)
    # One step moves the point by 0.4 at most, which a reset or another environment would exceed.
    jumps = batch["rewards"].diff().abs()[batch["rewards"][:, 1:] != 0]
    assert 0.39 < jumps.max() <= 0.4 + 1e-6


def test_an_online_run_resumes_with_its_buffer_and_keeps_to_its_tasks():
    config = {
        "env": {"type": "toy"},
        "policy": {"type": "sac", "model": {"hidden_sizes": [8]}},
        "collector": {"random_steps": 400},
    }

    def buffer(result):
        return safetensors.torch.load_file(max((result.run_dir / "ckpt").iterdir()) / "source.safetensors")

    first = buffer(dingen.serial_pipeline(config, run_dir="run", env_step=488))
    result = dingen.serial_pipeline(config, run_dir="run", env_step=640, resume=True)
    assert (result.env_step, len(buffer(result)["actions"])) == (640, 640)
    assert torch.equal(buffer(result)["actions"][:488], first["actions"])
    assert buffer(result)["tasks"].unique().tolist() == [0, 1, 3, 4, 5, 6, 8, 9]
    assert not first["ended"][480:].any() and buffer(result)["ended"][480:488].all()
    assert metrics(result.run_dir)[0]["train_return"] < 0

    everything = dingen.serial_pipeline(config, overrides={"collector.all_tasks": True}, train_iter=2)
    assert everything.scored_on == "seen tasks"
