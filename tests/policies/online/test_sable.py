"""Sable, and independent PPO on a team."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import dingen
from dingen.models.distributions import SquashedGaussian
from dingen.train.learner import Learner
from tests.support.online import collector_for
from tests.support.team import relay_config, relay_family
from tests.support.toy import build_policy

both_variants = pytest.mark.parametrize("memory", [False, True], ids=["feed-forward", "memory"])
both_actions = pytest.mark.parametrize("continuous", [False, True], ids=["discrete", "continuous"])


def enlarged(family, model=None, **settings):
    """Weights near their start give logits near zero, which would hide mistakes."""
    policy = build_policy("sable", family.spec, model={"width": 8, "heads": 2} | (model or {}), **settings)
    for parameter in policy.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return policy


def second_rollout(policy, family, **settings):
    """Return the minibatches of a rollout that begins within episodes, and so with a memory."""
    collector = collector_for(policy, family, **{"env_num": 4, "rollout_length": 6} | settings)
    collector.batches(0)
    return list(collector.batches(1))


@both_variants
@both_actions
@pytest.mark.parametrize("chunk_size", [2, 7, 64])
def test_training_gives_the_log_probs_and_values_of_acting_in_every_epoch(memory, continuous, chunk_size):
    family = relay_family(continuous=continuous, hazard=0.2)
    settings = {
        "memory": memory,
        "chunk_size": chunk_size,
        "use_step_count": True,
        "learn": {"batch_size": 12},
    }
    policy = enlarged(family, {"layers": 2}, **settings)
    batches = second_rollout(policy, family, epochs=2)
    assert len(batches) == 4
    for batch in batches:
        expected = {name: batch[name] for name in ("log_probs", "values")}
        torch.testing.assert_close(policy.rescore(batch), expected, rtol=1e-3, atol=1e-3)
    assert not memory or any(batch["memory"].any() for batch in batches)


@both_variants
@both_actions
def test_an_agents_action_depends_on_the_earlier_agents_only(memory, continuous):
    family = relay_family(continuous=continuous, agents=4)
    policy = enlarged(family, memory=memory, chunk_size=3)
    batch = second_rollout(policy, family, rollout_length=1)[0]
    places = batch["order"].argsort(-1)
    for place in range(4):
        drawn = torch.where((places == place)[..., None], batch["drawn"].roll(1, -1), batch["drawn"])
        changes = (policy.replay(batch | {"drawn": drawn})[0] - policy.replay(batch)[0]).abs().amax(-1)
        assert torch.equal(changes > 1e-6, places > place)


def test_nothing_crosses_an_episodes_end():
    family = relay_family()
    policy = enlarged(family, memory=True, chunk_size=6)
    batch = second_rollout(policy, family)[0]
    assert batch["starts"][0].tolist() == [False, False, True, False, False, False]
    other = {key: batch[key].clone() for key in ("observations", "drawn", "memory")}
    for rows in (other["observations"][:, 1], other["drawn"][:, 1], other["memory"]):
        rows += 1
    changes = (policy.replay(batch | other)[1] - policy.replay(batch)[1]).abs().amax((0, 2))
    assert (changes > 0).tolist() == [True, True, False, False, False, False]


@pytest.mark.parametrize("name", ["sable", "ppo"])
def test_a_masked_action_is_never_taken_and_leaves_the_gradient_finite(name):
    family = relay_family()
    policy = build_policy(name, family.spec, entropy_weight=0.1, learn={"batch_size": 256})
    (policy.network.action_head if name == "sable" else policy.network.layers)[-1].bias.data[2] = 50.0
    (batch,) = collector_for(policy, family, env_num=16, rollout_length=8, epochs=1).batches(0)
    is_legal = policy.team.step_counts(batch["observations"]) % 2 == 1
    assert torch.equal(batch["drawn"][..., 2].bool(), is_legal[:, None].expand(-1, 3))
    Learner(policy, *policy.stages(), 1).step(batch, 0)
    assert all(parameter.isfinite().all() for parameter in policy.parameters())


def test_without_ids_the_encoder_treats_all_agents_alike_at_any_chunk_size():
    family = relay_family(agents=5, continuous=True)
    policy = enlarged(family, {"agent_ids": False}, chunk_size=2)
    batch, order = second_rollout(policy, family)[0], torch.randperm(5)
    seen = batch["observations"].clone()
    policy.team.features(seen).copy_(policy.team.features(batch["observations"])[:, order])
    values = policy.replay(batch | {"observations": seen})[1]
    torch.testing.assert_close(values, policy.replay(batch)[1][:, order], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("way", "orders", "is_exact"), [("rollout", 6, True), ("fixed", 1, True), ("minibatch", 1, False)]
)
def test_the_order_of_agents_holds_for_a_rollout(way, orders, is_exact):
    family = relay_family()
    policy = enlarged(family, agent_order=way)
    played = collector_for(policy, family, env_num=40, rollout_length=3).play(0).columns["order"]
    assert (torch.equal(played[:, 0], played[:, 2]), len(played[:, 0].unique(dim=0))) == (True, orders)
    assert (
        all(policy.loss(batch).metrics["kl"] < 1e-7 for batch in second_rollout(policy, family)) == is_exact
    )


@both_variants
@both_actions
def test_every_parameter_has_moved_after_three_updates(memory, continuous):
    family = relay_family(continuous=continuous)
    policy = build_policy("sable", family.spec, memory=memory, model={"width": 8})
    before = {name: own.clone() for name, own in policy.named_parameters()}
    Learner(policy, *policy.stages(), 1).learn(second_rollout(policy, family, epochs=3), 0)
    assert [name for name, own in policy.named_parameters() if torch.equal(own, before[name])] == []


@both_variants
def test_saved_activations_grow_linearly_with_the_agents(memory):
    def saved_bytes(agents):
        family = relay_family(agents=agents)
        policy, sizes = enlarged(family, memory=memory, chunk_size=4), []
        batch = second_rollout(policy, family, env_num=1, rollout_length=2)[0]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda own: sizes.append(own.nbytes) or own, lambda own: own
        ):
            policy.loss(batch)
        return sum(sizes)

    small, middle, large = map(saved_bytes, (8, 16, 32))
    assert large - middle == 2 * (middle - small) > 0


def test_the_squashed_gaussian_agrees_with_torchs_and_survives_saturation():
    ours, means = SquashedGaussian(2), torch.randn(5, 2)
    theirs = TransformedDistribution(Normal(means, math.log(2) + 0.001), TanhTransform())
    drawn = ours.draw(means, torch.randn(5, 2))
    torch.testing.assert_close(
        ours.log_prob(means, drawn), theirs.log_prob(drawn.tanh()).sum(-1), atol=1e-3, rtol=0
    )
    assert ours.log_prob(means + 30, drawn + 30).isfinite().all()
    entropy = -theirs.log_prob(theirs.sample((20_000,))).sum(-1).mean(0)
    torch.testing.assert_close(ours.entropy(means.expand(20_000, 5, 2)).mean(0), entropy, atol=0.05, rtol=0)


def test_the_loss_by_hand():
    policy = build_policy("sable", relay_family(agents=2).spec)
    policy.replay = lambda batch: (torch.tensor([[[0.0, 0, -1e9]] * 2]), torch.tensor([[0.9, 0.1]]))
    batch = {
        "drawn": torch.eye(3)[None, :2],
        "log_probs": (0.5 / torch.tensor([[1.5, 0.9]])).log(),
        "advantages": torch.tensor([[1.0, -2.0]]),
        "values": torch.zeros(1, 2),
        "returns": torch.ones(1, 2),
    }
    loss = policy.loss(batch)
    expected = (-1.2 + 1.8) / 2 + 0.5 * (0.32 + 0.405) / 2 - 0.01 * math.log(2)
    assert (loss.total / loss.count).item() == pytest.approx(expected, abs=1e-6)


@both_actions
def test_it_learns_to_pass_on_what_one_agent_sees(continuous):
    assert dingen.serial_pipeline(relay_config(continuous=continuous), train_iter=40).score > 3.5


def test_independent_ppo_learns_what_each_agent_can_see_alone():
    config = relay_config({"type": "ppo", "model": {}})
    assert 0.8 < dingen.serial_pipeline(config, train_iter=10).score < 2


def test_memory_keeps_a_sign_that_is_shown_once_and_acts_in_a_users_loop():
    # At width 16, about two seeds in five settle on ignoring the sign.
    config = relay_config({"memory": True, "model": {"width": 32}}, once=True)
    run = dingen.serial_pipeline(config, train_iter=45)
    assert dingen.serial_pipeline(relay_config(once=True), train_iter=15).score < 2 < 3.5 < run.score
    policy, env, rewards = dingen.load_policy(run.run_dir), relay_family(once=True).make_env(()), []
    for seed in range(6):
        policy.reset()
        observation, _ = env.reset(seed=seed)
        for _ in range(4):
            observation, reward, *_ = env.step(policy.act(observation))
            rewards.append(reward)
    assert np.mean(rewards) > 0.85
