"""Meta-DT: what its world model reads, which prompt it takes, and what it learns."""

import numpy as np
import pytest
import torch

import dingen
from dingen.models.context.recurrent_context import RecurrentContext
from tests.support.adapting import adapting_config
from tests.support.toy import build_policy, marked_store


def steps(length=6):
    torch.manual_seed(0)
    mask = torch.ones(1, length, dtype=torch.bool)
    return [torch.randn(1, length, 2), torch.randn(1, length, 1), torch.randn(1, length), mask]


def policy_and_batch(**settings):
    torch.manual_seed(0)
    policy = build_policy("meta_dt", hide_task_marks=False, prompt_dropout=0.0, **settings)
    data = dingen.TrainingData.of(marked_store(), tuple(range(10)))
    policy.fit_to_logs(data, is_new=True)
    return policy, policy.sampler(data)(8)


def test_z_is_read_from_the_h_steps_before_and_no_others():
    model, inputs = RecurrentContext(RecurrentContext.Config(steps=2), 2, 1), steps()
    before = model(*inputs)
    inputs[2][0, 1] += 1
    assert (model(*inputs) != before).any(2).tolist() == [[False, False, True, True, False, False]]


def test_the_error_is_that_of_the_reward_plus_the_mean_one_of_the_change_of_state():
    model = RecurrentContext(RecurrentContext.Config(), 2, 1)
    for parameter in model.decoder.parameters():
        torch.nn.init.zeros_(parameter)
    states = torch.tensor([[[9.0, 9.0], [0.0, 0.0], [1.0, 3.0]]])
    rewards, mask = torch.tensor([[9.0, 2.0, 9.0]]), torch.tensor([[False, True, True]])
    assert model.errors(states, torch.zeros(1, 3, 1), rewards, mask).tolist() == [[0, 4 + (1 + 9) / 2]]


def test_the_world_model_sees_the_logged_rewards():
    policy, batch = policy_and_batch()
    *_, rewards, mask = policy.world_inputs(batch, "logged_", 6)
    raw = policy.context_reward_scaler.restore(rewards)
    torch.testing.assert_close(raw[:, :-1][mask[:, :-1]], batch["logged_rewards"][:, :-1][mask[:, :-1]])


@pytest.mark.parametrize("odd", [0, 2])
def test_the_prompt_is_the_segment_that_the_world_model_cannot_explain(odd):
    policy, batch = policy_and_batch(prompt_length=3, prompt_segments=3)
    batch["prompt_returns_to_go"][:, 3 * odd] += 1000
    assert policy.prompt(batch).timesteps.equal(batch["prompt_timesteps"][:, 3 * odd : 3 * odd + 3])


def test_an_ignored_column_does_not_reach_the_policy_through_z():
    policy, batch = policy_and_batch(ignore_columns=[1])
    before = policy.eval().features(batch)
    for key in ("observations", "prompt_observations"):
        batch[key][..., 1] += 5
    assert policy.features(batch).equal(before)


def test_the_second_stage_leaves_the_world_model_alone():
    policy, batch = policy_and_batch()
    policy.stages()[1].updates[0].loss(batch).total.backward()
    assert all(parameter.grad is None for parameter in policy.world_model.parameters())


def test_it_passes_mixed_logs_on_new_goals():
    config = adapting_config("meta_dt") | {"evaluator": {"type": "meta", "episodes_per_task": 3}}
    run = dingen.serial_pipeline(config, overrides={"env.test_tasks": [1, 6]}, train_iter=600)
    assert run.score > np.mean([row["logs"] for row in run.table])
    # Standing still earns -6.7, and any one place no more.
    assert run.score > -3
