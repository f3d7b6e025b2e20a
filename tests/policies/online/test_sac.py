import math

import numpy as np
import pytest
import torch

import dingen
from tests.support.toy import build_policy

LOG_DENSITY_AT_ZERO = -0.5 * math.log(2 * math.pi)


@pytest.fixture
def constant_sac(monkeypatch):
    """Critics give 3 and 5, their targets 20 and 10, and the actor always draws 0 from a unit Gaussian."""
    policy = build_policy("sac", discount=0.1, initial_temperature=2.0, model={"hidden_sizes": []})
    networks = [*policy.critics, *policy.target_critics, policy.actor_network.network]
    for network, value in zip(networks, (3, 5, 20, 10, 0), strict=True):
        network.layers[0].weight.data.zero_()
        network.layers[0].bias.data.fill_(value)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    batch = {name: torch.ones(2, 2) for name in ("observations", "next_observations")}
    batch |= {"actions": torch.ones(2, 1), "task_parameters": torch.ones(2, 1)}
    return policy, batch | {"rewards": torch.tensor([1.0, 2.0]), "terminated": torch.tensor([False, True])}


def test_task_scale_shrinks_the_tasks_inputs_alone():
    policy = build_policy("sac", task_scale=0.25)
    steps = {"observations": torch.tensor([[1.0, 0], [5, 2]]), "task_parameters": torch.tensor([[3.0], [9]])}
    policy.fit_first_steps(steps)
    assert policy.actor_network.inputs(**steps).tolist() == [[-1, -1, -0.25], [1, 1, 0.25]]


def test_the_critics_loss_by_hand(constant_sac):
    policy, batch = constant_sac
    going_on = 1 + 0.1 * (10 - 2 * LOG_DENSITY_AT_ZERO)
    expected = ((3 - going_on) ** 2 + (5 - going_on) ** 2) / 2 + ((3 - 2) ** 2 + (5 - 2) ** 2) / 2
    assert policy.critic_loss(batch).total.item() == pytest.approx(expected)


def test_the_actors_loss_by_hand(constant_sac):
    policy, batch = constant_sac
    loss = policy.actor_loss(batch)
    excess = -LOG_DENSITY_AT_ZERO + 1
    assert (loss.total / loss.count).item() == pytest.approx(
        2 * LOG_DENSITY_AT_ZERO - 3 + math.log(2) * excess
    )
    # Entropy is above its aim of -1, so descent lowers the temperature.
    assert torch.autograd.grad(loss.total / loss.count, policy.log_temperature)[0].item() == pytest.approx(
        excess
    )


def test_it_sees_the_task_but_not_ignored_columns():
    policy = build_policy("sac", ignore_columns=[1])

    def action(observation, task):
        policy.reset(task=task)
        return policy.act(observation)

    assert action([0.3, 0], 1.0) == action([0.3, 50], 1.0) != action([0.3, 0], -1.0)
    with pytest.raises(dingen.UserError, match=r"policy\.reset\(task="):
        policy.reset()
    with pytest.raises(dingen.UserError, match=r"policy\.ignore_columns.*0 to 1"):
        build_policy("sac", ignore_columns=[2])


def test_it_samples_only_when_exploring():
    policy = build_policy("sac")
    for explore, distinct in ((False, 1), (True, 5)):
        actor = policy.actor(dingen.Briefing([0], [0], task_parameters=np.ones((1, 1)), explore=explore))
        assert len({actor(np.ones((1, 2)), np.zeros(1)).item() for _ in range(5)}) == distinct


def test_it_learns_all_tasks_at_once_and_generalises():
    config = {
        "env": {"type": "toy"},
        "policy": {
            "type": "sac",
            "discount": 0.8,
            "model": {"hidden_sizes": [32, 32]},
            "learn": {"learning_rate": 5e-3},
        },
        "collector": {"random_steps": 400, "relabel": 0.5},
        "pipeline": {"eval_freq": 0},
    }
    result = dingen.serial_pipeline(config, env_step=3600)
    assert (result.env_step, result.train_iter, result.scored_on) == (3600, 800, "held-out tasks")
    assert result.initial_score < -5
    assert result.score > -1.5
