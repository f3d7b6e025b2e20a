import numpy as np
import pytest
import safetensors.torch
import torch

import dingen
from dingen.sources.replay import ReplayCollector
from tests.support.files import metrics
from tests.support.toy import build_policy, toy_family


def collected(tasks=(0, 9), wall=1e9, **settings):
    family = toy_family(wall=wall)
    policy = build_policy("sac", learn={"batch_size": 4000})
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
        torch.testing.assert_close(batch["rewards"], -distance)
    # Half of the redrawn tasks are the transition's own.
    assert np.mean((own["task_parameters"] != relabelled["task_parameters"]).numpy()) == pytest.approx(
        0.3, abs=0.03
    )


def test_a_held_action_gives_one_transition_with_the_summed_reward():
    batch = collected(wall=0.5, action_repeat=2)
    start, move = batch["observations"][:, 0], 0.2 * batch["actions"][:, 0]
    goals, goes_on = batch["task_parameters"][:, 0], start + move <= 0.5
    assert not goes_on.all()
    torch.testing.assert_close(batch["next_observations"][:, 0], start + move + move * goes_on)
    distances = (start + move - goals).abs() + (start + 2 * move - goals).abs() * goes_on
    torch.testing.assert_close(batch["rewards"], -distances)
    assert torch.equal(batch["terminated"], batch["next_observations"][:, 0] > 0.5)


@pytest.mark.parametrize(("random_steps", "fitted_on"), [(0, 1000), (16, 1000), (1200, 1208)])
def test_states_are_standardised_by_the_first_steps(random_steps, fitted_on):
    policy = build_policy("bc", model={"hidden_sizes": []})
    config = ReplayCollector.Config(random_steps=random_steps, iters_per_step=1)
    collector = ReplayCollector(config, toy_family(), (0, 9), policy, seed=0)
    for done in range(130):
        collector.next_batch(done)
    states = policy.states(torch.from_numpy(collector.buffer.oldest_first()["observations"][:fitted_on]))
    torch.testing.assert_close(states.mean(0), torch.zeros(2))
    torch.testing.assert_close(states.std(0, correction=0), torch.tensor([1.0, 0.0]))


def test_a_pre_trained_policy_keeps_its_statistics():
    policy = build_policy("bc", init_from="run")
    ReplayCollector(ReplayCollector.Config(random_steps=16), toy_family(), (0, 9), policy, 0).next_batch(0)
    assert policy.observation_scaler.std.tolist() == [1, 1]


def test_held_actions_cannot_be_relabelled():
    overrides = {"collector.action_repeat": 2, "collector.relabel": 0.5}
    with pytest.raises(dingen.UserError, match=r"collector\.relabel: cannot be combined with action_repeat"):
        dingen.serial_pipeline({"env": {"type": "toy"}, "policy": {"type": "sac"}}, overrides=overrides)


def test_an_online_run_resumes_with_its_buffer_and_keeps_to_its_tasks():
    config = {
        "env": {"type": "toy"},
        "policy": {"type": "sac", "model": {"hidden_sizes": [8]}},
        "collector": {"random_steps": 400},
    }

    def buffer(result):
        return safetensors.torch.load_file(max((result.run_dir / "ckpt").iterdir()) / "source.safetensors")

    first = buffer(dingen.serial_pipeline(config, run_dir="run", env_step=480))
    result = dingen.serial_pipeline(config, run_dir="run", env_step=640, resume=True)
    assert (result.env_step, len(buffer(result)["actions"])) == (640, 640)
    assert torch.equal(buffer(result)["actions"][:480], first["actions"])
    assert buffer(result)["tasks"].unique().tolist() == [0, 1, 3, 4, 5, 6, 8, 9]
    assert metrics(result.run_dir)[0]["train_return"] < 0

    everything = dingen.serial_pipeline(config, overrides={"collector.all_tasks": True}, train_iter=2)
    assert everything.scored_on == "seen tasks"
