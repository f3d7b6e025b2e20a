"""The settings that give critics and the temperature rates of their own, and that rescale logs."""

import numpy as np
import pytest
import torch

import dingen
from dingen.data.training import TrainingData
from dingen.train.learner import Learner
from tests.support.toy import build_policy

LINEAR = {"hidden_sizes": []}


def logs(*rewards, action=0.5):
    """One episode of two steps for each reward. The toy's actions span -2 to 2."""
    episodes = (
        dingen.Episode(np.eye(2), np.full((2, 1), action), np.full(2, float(reward)), terminated=True)
        for reward in rewards
    )
    store = dingen.EpisodeStore.from_episodes(episodes)
    return TrainingData(store, store)


def moves(name, **settings):
    """Adam's first step moves each weight by its learning rate."""
    policy = build_policy(name, model=LINEAR, learn={"learning_rate": 0.01}, **settings)
    batch = {key: torch.rand(4, 2) for key in ("observations", "next_observations")}
    batch |= {"actions": torch.rand(4, 1), "rewards": torch.ones(4), "terminated": torch.ones(4).bool()}
    batch["task_parameters"] = torch.ones(4, policy.spec.task_size)
    before = {key: value.clone() for key, value in policy.named_parameters()}
    Learner(policy, policy.stages()[0], 10).step(batch, 1)
    return {
        key.partition(".")[0]: round((value - before[key]).abs().max().item(), 4)
        for key, value in policy.named_parameters()
        if not key.startswith("target")
    }


@pytest.mark.parametrize(
    ("name", "settings", "others"),
    [
        ("td3bc", {}, {}),
        ("iql", {}, {"value_network": 0.1, "log_std": 0.01}),
        ("sac", {}, {"log_temperature": 0.01}),
        ("sac", {"temperature_learning_rate": 0.5}, {"log_temperature": 0.5}),
        ("sac", {"temperature_learning_rate": 0.5, "learn_temperature": False}, {"log_temperature": 0}),
    ],
)
def test_each_network_moves_at_its_own_rate(name, settings, others):
    assert moves(name, critic_learning_rate=0.1, **settings) == {
        "actor_network": 0.01,
        "critics": 0.1,
        **others,
    }


@pytest.mark.parametrize("name", ["td3bc", "iql", "sac"])
def test_the_critics_may_have_their_own_network(name):
    policy = build_policy(name, model=LINEAR, critic_model={"hidden_sizes": [7]})
    assert policy.critics[0].layers[0].weight.shape[0] == 7
    assert len(list(policy.actor_network.parameters())) == 2


def test_return_range_scales_rewards_before_the_shift():
    policy = build_policy("iql", return_range=1000, reward_shift=-1)
    policy.fit_to_logs(logs(1, 3, 6), is_new=True)
    batch = {"rewards": torch.tensor([3.0]), "terminated": torch.tensor([True])}
    assert policy.critic_targets(batch, torch.zeros(1)).item() == 3 * 1000 / (12 - 2) - 1
    with pytest.raises(dingen.UserError, match="all logged returns are equal"):
        policy.fit_to_logs(logs(1, 1), is_new=True)


@pytest.mark.parametrize("name", ["bc", "td3bc"])
def test_unit_actions_are_stretched_to_the_bounds(name):
    policy, data = build_policy(name, unit_actions=True), logs(1, 2)
    policy.fit_to_logs(data, is_new=True)
    assert policy.sampler(data)(3)["actions"].tolist() == [[1.0]] * 3
    with pytest.raises(dingen.UserError, match=r"logged actions reach 1\.5"):
        policy.fit_to_logs(logs(1, action=1.5), is_new=True)


def test_the_absolute_error():
    policy = build_policy("bc", model=LINEAR, error="absolute")
    for parameter in policy.parameters():
        parameter.data.zero_()
    loss = policy.loss({"observations": torch.ones(2, 2), "actions": torch.tensor([[1.0], [-0.5]])})
    assert loss.total.item() == 0.5 + 0.25


def test_a_guide_in_the_rewards_units_weighs_by_their_deviation():
    plans = []
    for guide in ({"weight": 0.4}, {"weight": 0.1, "standardised": False}, {"weight": 0.1}):
        torch.manual_seed(0)
        policy = build_policy("diffuser", model={"width": 8}, diffusion={"sampling_steps": 2}, guide=guide)
        policy.value_scaler.std.fill_(4)
        plans.append(policy.plan(torch.ones(1, 2), torch.randn(3, 1, 1, *policy.plan_shape))[1])
    assert torch.allclose(plans[0], plans[1])
    assert not torch.allclose(plans[0], plans[2])


def test_iql_logs_each_term_once_whatever_the_critics_rate():
    policy = build_policy("iql", model=LINEAR, critic_learning_rate=0.1)
    policy.fit_to_logs(data := logs(1, 3), is_new=True)
    batch = policy.sampler(data)(4)
    whole = policy.loss(batch)
    logged = Learner(policy, policy.stages()[0], 10).step(batch, 1)
    assert logged["loss"].item() == pytest.approx(whole.total.item() / whole.count)
