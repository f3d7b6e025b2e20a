"""ReBRAC and FQL, against worked values."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import dingen
from dingen.train.learner import Learner
from tests.support.by_hand import BATCH, LINEAR, fix, fix_critics, mean
from tests.support.toy import build_policy

PLANE = dingen.Spec((2,), (-2.0, -2.0), (2.0, 2.0), 12)
# Two entries tell a sum over the action from a mean. The first scales to 0 and the last to ±0.5.
PLANE_BATCH = BATCH | {"actions": torch.tensor([[0.0, 1.0], [0.0, -1.0]])}


def slope(loss, network):
    return torch.autograd.grad(loss.total / loss.count, network.layers[0].bias)[0].tolist()


@pytest.fixture
def rebrac():
    settings = {"discount": 0.1, "actor_penalty": 0.5, "critic_penalty": 2.0, "target_noise": 0.0}
    policy = fix_critics(build_policy("rebrac", PLANE, model=LINEAR, **settings))
    fix(policy.actor_network, [math.atanh(0.5), math.atanh(0.25)])
    fix(policy.target_actor, [math.atanh(0.5), math.atanh(0.75)])
    return policy


@pytest.mark.parametrize(
    ("truncated", "penalty"), [(False, 2 * (1.0**2 + 0.5**2)), (True, 0.0), (None, 0.0)], ids=str
)
def test_rebracs_critic_loss_by_hand(truncated, penalty, rebrac):
    logged = {
        "next_actions": torch.tensor([[-1.0, 0.5]] * 2),
        "truncated": torch.tensor([bool(truncated), False]),
    }
    target = 1 + 0.1 * (10 + 4 * 0.75 - penalty)
    expected = ((5 - target) ** 2 + (7 - target) ** 2 + (1 - 2) ** 2 + (3 - 2) ** 2) / 2
    assert mean(rebrac.critic_loss(PLANE_BATCH | ({} if truncated is None else logged))) == pytest.approx(
        expected
    )


def test_rebracs_actor_loss_and_its_gradient_by_hand(rebrac):
    fix(rebrac.critics[0], [9.0], last_weight=-1.0)
    loss = rebrac.actor_loss(PLANE_BATCH)
    assert mean(loss) == pytest.approx(0.5 * (0.5**2 + (0.25**2 + 0.75**2) / 2) - 1)
    # The lower critic is now the second, at 6 with a slope of 4.
    expected = [0.5 * 2 * 0.5 * (1 - 0.5**2), (0.5 * 2 * 0.25 - 4 / 6) * (1 - 0.25**2)]
    assert slope(loss, rebrac.actor_network) == pytest.approx(expected)


@pytest.mark.parametrize(("unit_actions", "factor"), [(False, 1), (True, 2)])
def test_rebrac_draws_the_action_that_followed_in_the_same_episode(unit_actions, factor):
    actions = [[0.125], [0.25], [0.375]], [[0.5], [0.625]]
    store = dingen.EpisodeStore.from_episodes(
        dingen.Episode(np.ones((len(rows), 2)), rows, np.ones(len(rows)), terminated=True) for rows in actions
    )
    batch = build_policy("rebrac", unit_actions=unit_actions).sampler(dingen.TrainingData(store, store))(200)
    pairs = torch.cat([batch["actions"], batch["next_actions"]], 1)[~batch["terminated"]] / factor
    assert pairs.unique(dim=0).tolist() == [[0.125, 0.25], [0.25, 0.375], [0.5, 0.625]]


@pytest.mark.parametrize("name", ["rebrac", "fql"])
def test_only_the_critics_have_layer_norm_unless_their_network_is_given(name):
    def has_norm(network):
        return any(isinstance(module, nn.LayerNorm) for module in network.modules())

    policy = build_policy(name)
    assert (has_norm(policy.critics), has_norm(policy.actor_network)) == (True, False)
    assert not has_norm(build_policy(name, critic_model={"hidden_sizes": [4]}).critics)


def fql(monkeypatch, **settings):
    """Its noise is always 0.5, and its one-step policy gives 0.25 plus the last entry's noise."""
    policy = fix_critics(build_policy("fql", PLANE, model=LINEAR, discount=0.1, **settings))
    fix(policy.actor_network, [0.25, 0.25], last_weight=1.0)
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.5))
    return policy


@pytest.mark.parametrize(("joined", "value"), [("mean", 15), ("min", 10)])
def test_fqls_critic_loss_by_hand(joined, value, monkeypatch):
    target = 1 + 0.1 * (value + 4 * 0.75)
    expected = ((5 - target) ** 2 + (7 - target) ** 2 + (1 - 2) ** 2 + (3 - 2) ** 2) / 4
    assert mean(fql(monkeypatch, target_value=joined).critic_loss(PLANE_BATCH)) == pytest.approx(expected)


def test_fqls_flow_loss_by_hand(monkeypatch):
    policy = fql(monkeypatch)
    fix(policy.velocity_network, [0.0, 0.0], last_weight=2.0)
    monkeypatch.setattr(policy.flow.process, "draw_times", lambda *_: torch.tensor([0.25, 0.25]))
    # The noised last entries are 0.5 and -0.25, so the network gives 1 and -0.5, for noise - action.
    expected = ((1 - 0.5) ** 2 + (1 - 0) ** 2 + (-0.5 - 0.5) ** 2 + (-0.5 - 1) ** 2) / 4
    assert mean(policy.flow_loss(PLANE_BATCH)) == pytest.approx(expected)


@pytest.mark.parametrize(("normalise_q", "size"), [(False, 1), (True, 7)])
def test_fqls_actor_loss_and_its_gradient_by_hand(normalise_q, size, monkeypatch):
    policy = fql(monkeypatch, alpha=3.0, flow_steps=2, normalise_q=normalise_q)
    fix(policy.velocity_network, [4.0, 0.0], last_weight=1.0)
    # Each Euler step halves the last entry, to 0.125. The first goes to -3.875, and is clipped to -1.
    loss = policy.actor_loss(PLANE_BATCH)
    assert mean(loss) == pytest.approx(3 * (1.75**2 + 0.625**2) / 2 - (4 + 4 * 0.75) / size)
    assert slope(loss, policy.actor_network) == pytest.approx([3 * 1.75, 3 * 0.625 - 4 / size])


def test_fql_keeps_both_modes_of_its_data_and_draws_by_its_seeds():
    torch.manual_seed(0)
    settings = {"model": {"hidden_sizes": [32, 32]}, "learn": {"learning_rate": 0.02, "schedule": "cosine"}}
    policy = build_policy("fql", alpha=100.0, flow_steps=5, normalise_q=False, **settings)
    learner, batch = (
        Learner(policy, *policy.stages(), 300),
        {key: torch.cat([BATCH[key]] * 64) for key in BATCH},
    )
    for done in range(300):
        learner.step(batch, done)

    def actions(seeds):
        actor = policy.actor(dingen.Briefing([0] * len(seeds), seeds))
        return actor(np.ones((len(seeds), 2)), np.zeros(len(seeds)))[:, 0]

    drawn = actions(range(300))
    # The best Gaussian would put 0.15 near each.
    assert min((abs(drawn - mode) < 0.3).mean() for mode in (-1, 1)) > 0.25
    assert actions([7]) == pytest.approx(drawn[7:8], abs=1e-5)
