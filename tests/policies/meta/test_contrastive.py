"""FOCAL, CSRO and UNICORN: their losses against worked values, and what they learn."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import dingen
from dingen.policies.meta.contrastive.csro import club_bound
from dingen.policies.meta.contrastive.focal import metric_loss
from dingen.policies.meta.contrastive.unicorn import reconstruction_loss
from tests.support.adapting import adapting_config
from tests.support.toy import build_policy, marked_store

NAMES = ["focal", "csro", "unicorn"]


def policy_and_batch(name, store=None, **settings):
    torch.manual_seed(0)
    policy = build_policy(name, context_length=4, hide_task_marks=False, **settings)
    data = dingen.TrainingData.of(store or marked_store(), tuple(range(10)))
    policy.fit_to_logs(data, is_new=True)
    return policy, policy.sampler(data)(6)


def test_the_metric_loss_pulls_a_task_together_and_pushes_others_apart():
    vectors = torch.tensor([[0.0, 0.0], [0.2, 0.4], [1.0, 1.0]])
    # The mean squared differences are 0.1 within task 7, and 1 and 0.5 to task 3.
    expected = math.sqrt(0.101) + (1 / 1.1 + 1 / 0.6) / 2
    assert metric_loss(vectors, torch.tensor([7, 7, 3])).item() == pytest.approx(expected)
    assert metric_loss(vectors[:2], torch.tensor([7, 7])).item() == pytest.approx(math.sqrt(0.101))
    assert metric_loss(vectors[:2], torch.tensor([7, 3])).item() == pytest.approx(5.0)


def test_the_club_bound_is_the_unpaired_error_less_the_paired_one():
    codes, means, variances = (
        torch.tensor([values])[..., None] for values in ([0.0, 1.0, 9.0], [0.0, 0.5, 9.0], [0.5, 0.25, 9.0])
    )
    # Unpaired: (0 + 1) / 0.5 and (0.25 + 0.25) / 0.25, over 4. Paired: 0 and 0.25 / 0.25, over 2.
    bound = club_bound(codes, means, variances, torch.tensor([[True, True, False]]))
    assert bound.item() == pytest.approx(1.0 - 0.5)


def test_the_reconstruction_counts_the_reward_as_much_as_the_whole_state():
    outcomes, stds = torch.tensor([1.0, 2.0, 0.0]), torch.tensor([1.0, 2.0, 1.0])
    expected = 0.5 + (0.5 + math.log(2) + 0) / 2 + math.log(2 * math.pi)
    assert reconstruction_loss(outcomes, torch.zeros(3), stds).item() == pytest.approx(expected)


@pytest.mark.parametrize(("name", "key"), [("csro", "club_weight"), ("unicorn", "metric_weight")])
def test_a_weight_multiplies_its_own_term(name, key):
    losses = []
    for weight in (0.0, 1.0, 3.0):
        policy, batch = policy_and_batch(name, **{key: weight})
        loss = policy.encoder_loss(batch)
        losses.append(loss.total.item() / loss.count)
    metric = loss.metrics["metric_loss"].item()
    assert losses[2] - losses[0] == pytest.approx(3 * (losses[1] - losses[0]), abs=1e-4)
    assert (losses[0] if name == "csro" else losses[1] - losses[0]) == pytest.approx(metric, rel=1e-4)
    assert losses[1] != losses[0]


@pytest.mark.parametrize("consecutive", [True, False])
def test_each_task_is_drawn_twice_with_a_context_and_steps_of_its_own(consecutive):
    _, batch = policy_and_batch("focal", consecutive_context=consecutive)
    assert batch["tasks"].unique(return_counts=True)[1].tolist() == [2, 2, 2]
    for key in ("observations", "context_observations"):
        assert (batch[key][..., 0] // 100 == batch["tasks"][:, None]).all()


def test_no_gradient_of_the_agent_reaches_the_encoder():
    policy, batch = policy_and_batch("focal")
    for update in policy.stages()[1].updates:
        update.loss(batch).total.backward()
    assert all(parameter.grad is None for parameter in policy.encoder.parameters())
    assert any(parameter.grad.any() for parameter in policy.agent.actor_network.parameters())


def test_rewards_are_not_centred_where_episodes_can_end():
    ending = dingen.EpisodeStore.from_episodes(replace(e, terminated=True) for e in marked_store())
    policy, _ = policy_and_batch("focal", ending)
    assert (policy.reward_scaler(torch.tensor(0.0)) + policy.reward_offset).item() == pytest.approx(0)
    assert policy_and_batch("focal")[0].reward_offset == 0


def test_steps_that_were_played_count_as_they_would_in_a_demonstration():
    policy, _ = policy_and_batch("focal")
    observations, rewards = np.random.default_rng(0).normal(size=(4, 2)), [1.0, 5.0, 2.0]
    policy.reset([])
    actions = [policy.act(seen, reward) for seen, reward in zip(observations, [None, *rewards], strict=True)]
    policy.reset(dingen.Episode(observations, actions, [*rewards, 0.0]))
    np.testing.assert_allclose(policy.act(observations[3]), actions[3], atol=1e-6)
    policy.reset([])
    assert policy.act(observations[3]) != actions[3]


def test_csro_begins_at_random_only_without_a_demonstration():
    policy, _ = policy_and_batch("csro", random_steps=50)
    policy.reset([])
    actions = np.array([policy.act(np.zeros(2), 0.0) for _ in range(70)])
    # A uniform draw from -2 to 2 has a standard deviation of 1.15.
    assert actions[:50].std() > 0.9
    assert actions[50:].std() < 0.1
    policy.reset(marked_store([0])[0])
    assert np.std([policy.act(np.zeros(2), 0.0) for _ in range(20)]) < 0.1


def test_by_default_csro_explores_for_its_first_episode_however_short():
    policy, _ = policy_and_batch("csro")
    policy.reset([])
    first = [policy.act(np.zeros(2), 0.0) for _ in range(5)]
    policy.end_episode(np.zeros(2), 0.0)
    assert np.std([policy.act(np.zeros(2), 0.0) for _ in range(5)]) < 0.1 < np.std(first)


@pytest.mark.parametrize("name", NAMES)
def test_it_passes_mixed_logs_on_new_goals_because_of_its_context(name):
    # So small and so briefly trained a critic cannot bear the default β.
    config = adapting_config(name, inverse_temperature=3.0)
    config["evaluator"] = {"type": "meta", "episodes_per_task": 1}
    run = dingen.serial_pipeline(config, overrides={"env.test_tasks": [1, 6]}, train_iter=500)
    # Standing still earns -6.7, and any one place no more.
    assert run.score > np.mean([row["logs"] for row in run.table])
    assert run.score > -3
