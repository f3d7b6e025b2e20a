"""PPO, its distributions, and the controls that every actor-critic has."""

import math

import pytest
import torch

import dingen
from dingen.models.distributions import Categorical, Gaussian
from dingen.train.learner import Learner
from tests.support.online import collector_for
from tests.support.single import reach_config
from tests.support.toy import build_policy


def test_the_gaussian_agrees_with_torchs():
    outputs, noise, ours = torch.randn(4, 3), torch.randn(4, 3), Gaussian(3, 0.5)
    theirs, drawn = torch.distributions.Normal(outputs.tanh(), 0.5), ours.draw(outputs, noise)
    torch.testing.assert_close(drawn, outputs.tanh() + 0.5 * noise)
    torch.testing.assert_close(ours.log_prob(outputs, drawn), theirs.log_prob(drawn).sum(-1))
    torch.testing.assert_close(ours.entropy(outputs), theirs.entropy().sum(-1))


def test_the_categorical_draws_by_its_probabilities_and_without_noise_the_likeliest():
    logits, ours = torch.tensor([0.1, 0.6, 0.3]).log() + 2, Categorical()
    drawn = ours.draw(logits.expand(20_000, 3), torch.randn(20_000, 3))
    assert drawn.mean(0).tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.01)
    assert ours.draw(logits, torch.zeros(3)).tolist() == [0, 1, 0]
    assert ours.log_prob(logits, torch.tensor([0.0, 0, 1])).item() == pytest.approx(math.log(0.3))
    assert ours.entropy(logits).item() == pytest.approx(0.897946)


def test_the_losses_by_hand():
    policy = build_policy("ppo", initial_std=1.0, entropy_weight=0.1)
    for network in (policy.network, policy.critic):
        for parameter in network.layers[-1].parameters():
            parameter.data.zero_()
    batch = {
        "observations": torch.zeros(2, 2),
        "drawn": torch.zeros(2, 1),
        "log_probs": -0.918939 - torch.tensor([1.5, 0.9]).log(),
        "advantages": torch.tensor([1.0, -2.0]),
        "values": torch.zeros(2),
        "returns": torch.tensor([1.0, 3.0]),
    }
    actor, critic = policy.actor_loss(batch), policy.critic_loss(batch)
    assert (actor.total / actor.count).item() == pytest.approx((-1.2 + 1.8) / 2 - 0.1418939, abs=1e-5)
    assert (critic.total / critic.count).item() == pytest.approx(2.5)


def learn(policy, iterations, length=10):
    """Return each iteration's metrics, and the number of minibatches that it took."""
    collector, learner = (
        collector_for(policy, env_num=4, rollout_length=8),
        Learner(policy, *policy.stages(), length),
    )
    records = []
    for done in range(iterations):
        batches = iter(everything := list(collector.batches(done)))
        records.append((learner.learn(batches, done), len(everything) - len(list(batches))))
        collector.after_updates()
    return records


def test_in_the_critics_warm_up_the_actor_and_its_schedule_stand_still():
    policy = build_policy("ppo", critic_warmup_iter=2, learn={"schedule": "linear", "learning_rate": 1.0})
    before = {name: value.clone() for name, value in policy.named_parameters()}
    learn(policy, 2)
    moved = {name for name, value in policy.named_parameters() if not torch.equal(value, before[name])}
    assert moved == {name for name in before if name.startswith("critic.")}
    assert [metrics["learning_rate"] for metrics, _ in learn(policy, 4, length=6)] == [0, 0, 1, 0.75]


@pytest.mark.parametrize(("target", "taken"), [(None, 16), (10.0, 16), (1e-9, 2)])
def test_the_target_kl_ends_an_iteration_after_the_first_minibatch_above_it(target, taken):
    policy = build_policy("ppo", target_kl=target, learn={"batch_size": 8, "learning_rate": 1e-3})
    assert [count for _, count in learn(policy, 2)] == [taken, taken]


def test_running_statistics_move_between_rollouts_so_the_first_ratio_is_one():
    policy = build_policy("ppo")
    collector = collector_for(policy, env_num=4, rollout_length=8)
    for done in range(2):
        assert policy.actor_loss(next(collector.batches(done))).metrics["kl"] < 1e-10
        collector.after_updates()
    assert policy.observation_scaler.std[0] != 1


@pytest.mark.parametrize("discrete", [False, True])
def test_it_learns_from_scratch(discrete):
    config = reach_config("random", "ppo", {"advantage": {"discount": 0.8}}, discrete)
    result = dingen.serial_pipeline(
        config | {"collector": {"env_num": 16, "rollout_length": 30}}, train_iter=20
    )
    assert result.initial_score < -4 < -1.8 < result.score


def test_it_starts_where_behaviour_cloning_has_ended():
    cloned = dingen.serial_pipeline(reach_config("medium", "bc", {}), train_iter=50)
    config = reach_config("medium", "ppo", {"init_from": cloned.run_dir})
    tuned = dingen.serial_pipeline(config | {"collector": {"env_num": 2, "rollout_length": 4}}, train_iter=1)
    assert tuned.initial_score == pytest.approx(cloned.score)
    torch.testing.assert_close(
        *(dingen.load_policy(r.run_dir).observation_scaler.std for r in (cloned, tuned))
    )


def test_a_users_loop_gets_the_mean_unless_it_asks_to_explore():
    policy, actions = build_policy("ppo"), {}
    for explore in (False, True):
        policy.reset(explore=explore)
        actions[explore] = {policy.act([0.0, 0.0]).item() for _ in range(3)}
    assert (len(actions[False]), len(actions[True])) == (1, 3)
