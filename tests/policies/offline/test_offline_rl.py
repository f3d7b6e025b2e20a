"""The offline methods for one task: worked values, and small tasks that they learn."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import dingen
from dingen.data.transitions import Transitions
from dingen.train.learner import Learner
from tests.support.by_hand import BATCH, CHOICE, LINEAR, fix, fix_critics, mean
from tests.support.files import same_weights
from tests.support.logs import episodes, without_finals
from tests.support.single import ReachEnv, reach_config
from tests.support.toy import build_policy

CPU = torch.device("cpu")


@pytest.mark.parametrize("knows_finals", [True, False])
def test_transitions_follow_on_within_an_episode_and_only_a_terminal_is_marked(knows_finals):
    known = episodes((3, 1, 2, 1), (True, False, False, True))
    store = dingen.EpisodeStore.from_episodes(known if knows_finals else without_finals(known))
    batch = Transitions(store, CPU)(2000)
    expected = {
        float(episode.rewards[step]): (following, episode.terminated and step == len(episode.rewards) - 1)
        for episode in known
        for step, following in enumerate([*episode.observations[1:], episode.final_observation])
        if knows_finals or episode.terminated or step < len(episode.rewards) - 1
    }
    rewards, counts = batch["rewards"].unique(return_counts=True)
    assert rewards.tolist() == sorted(expected)
    assert counts.max() < 1.4 * counts.min()
    for row, reward in enumerate(batch["rewards"][:100].tolist()):
        following, terminated = expected[reward]
        assert batch["terminated"][row] == terminated
        assert terminated or batch["next_observations"][row].tolist() == following.tolist()


def test_bcs_losses_by_hand():
    policy = build_policy("bc", model=LINEAR)
    fix(policy.network, [math.atanh(0.25)])
    assert mean(policy.loss(BATCH)) == pytest.approx((0.25**2 + 0.75**2) / 2)
    assert policy.act([0, 0]) == pytest.approx([0.5])
    policy = build_policy("bc", CHOICE, model=LINEAR)
    fix(policy.network, [0.0, math.log(5), math.log(2)])
    batch = BATCH | {"actions": torch.tensor([[1.0], [3.0]])}
    assert mean(policy.loss(batch)) == pytest.approx(-(math.log(1 / 8) + math.log(2 / 8)) / 2)
    assert policy.act([0, 0]) == 2


def test_dts_discrete_loss_by_hand():
    policy = build_policy("dt", CHOICE, context_length=2)
    policy.head.linear.weight.data.zero_()
    policy.head.linear.bias.data[:] = torch.tensor([1.0, 5.0, 2.0]).log()
    store = dingen.EpisodeStore.from_episodes([dingen.Episode(np.ones((1, 2)), [3], [1.0])])
    batch = policy.sampler(dingen.TrainingData(store, store))(4)
    assert mean(policy.loss(batch)) == pytest.approx(-math.log(2 / 8))
    assert policy.act([0, 0]) == 2


@pytest.fixture
def td3bc():
    policy = build_policy("td3bc", model=LINEAR, discount=0.1, reward_scale=2.0, reward_shift=-1.0)
    fix_critics(policy)
    fix(policy.actor_network, [math.atanh(0.25)])
    fix(policy.target_actor, [math.atanh(0.75)])
    return policy


@pytest.mark.parametrize(("draw", "action"), [(0.5, 0.85), (-9.0, 0.25), (9.0, 1.0)])
def test_td3bcs_critic_loss_by_hand(draw, action, td3bc, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, draw))
    going_on, ended = (2 - 1) + 0.1 * (10 + 4 * action), 4 - 1
    expected = ((5 - going_on) ** 2 + (7 - going_on) ** 2 + (1 - ended) ** 2 + (3 - ended) ** 2) / 2
    assert mean(td3bc.critic_loss(BATCH)) == pytest.approx(expected)


def test_td3bcs_actor_loss_and_its_gradient_by_hand(td3bc):
    loss = td3bc.actor_loss(BATCH)
    assert mean(loss) == pytest.approx((0.25**2 + 0.75**2) / 2 - 2.5)
    # Q is 4 with a slope of 4. The weight 2.5 / 4 is a constant, or the slope would cancel.
    (gradient,) = torch.autograd.grad(loss.total / loss.count, td3bc.actor_network.layers[0].bias)
    assert gradient.item() == pytest.approx((2 * 0.25 - 2.5 / 4 * 4) * (1 - 0.25**2))


def test_td3bcs_actor_and_targets_move_on_every_second_update(td3bc):
    learner = Learner(td3bc, td3bc.stages()[0], 10)
    watched = [
        own.layers[0].bias for own in (td3bc.actor_network, td3bc.target_actor, td3bc.target_critics[0])
    ]
    before = [bias.item() for bias in watched]
    learner.step(BATCH, 0)
    assert [bias.item() for bias in watched] == before
    learner.step(BATCH, 1)
    assert watched[0].item() != before[0]
    assert watched[1].item() == pytest.approx(0.995 * before[1] + 0.005 * watched[0].item())
    assert watched[2].item() == pytest.approx(0.995 * 20 + 0.005 * td3bc.critics[0].layers[0].bias.item())


def test_iqls_losses_and_gradients_by_hand():
    policy = build_policy(
        "iql", model=LINEAR, discount=0.1, expectile=0.8, inverse_temperature=2.0, max_weight=5.0
    )
    fix_critics(policy)
    fix(policy.value_network, [9.0])
    fix(policy.actor_network, [0.0])
    loss = policy.loss(BATCH)
    # The target critics give 12 and 8, so the advantages are 3 and -1.
    surprise = 0.5 * 0.5**2 + 0.5 * math.log(2 * math.pi)
    expected = {
        "value_loss": (0.8 * 3**2 + 0.2 * 1**2) / 2,
        "critic_loss": ((5 - 1.9) ** 2 + (7 - 1.9) ** 2 + (1 - 2) ** 2 + (3 - 2) ** 2) / 2,
        "actor_loss": (5 + math.exp(-2)) * surprise / 2,
    }
    assert {name: loss.metrics[name].item() for name in expected} == pytest.approx(expected)
    assert mean(loss) == pytest.approx(sum(expected.values()))
    (gradient,) = torch.autograd.grad(loss.total / loss.count, policy.value_network.layers[0].bias)
    assert gradient.item() == pytest.approx(-0.8 * 3 + 0.2 * 1)


def test_diffusers_returns_by_hand():
    policy = build_policy("diffuser", discount=0.1, termination_value=-5.0)
    fall = dingen.Episode(np.ones((3, 2)), np.ones((3, 1)), [1.0, 2.0, 3.0], terminated=True)
    store = dingen.EpisodeStore.from_episodes([fall, replace(fall, terminated=False)])
    goes_on = 2 / 0.9
    expected = [
        1.23 - 0.005,
        2.3 - 0.05,
        3 - 0.5,
        1.23 + goes_on / 1000,
        2.3 + goes_on / 100,
        3 + goes_on / 10,
    ]
    assert policy.returns(store) == pytest.approx(expected)


def test_diffusers_guide_and_ranking_each_raise_the_value():
    def first_actions(**settings):
        torch.manual_seed(0)
        policy = build_policy("diffuser", value_model=LINEAR, model={"width": 16}, **settings)
        policy.value_network.layers[0].weight.data.zero_()[0, 0] = 1
        noise = torch.randn(policy.diffusion.sampling_steps + 1, 200, policy.config.candidates, 4, 3)
        actions, observations = policy.plan(torch.ones(200, 2), noise)
        assert (observations[:, 0] == 1).all()
        return actions[:, 0].mean().item()

    plain = first_actions(guide={"weight": 0.0})
    assert first_actions(guide={"weight": 20.0}) > plain + 0.05
    assert first_actions(guide={"weight": 0.0}, candidates=8) > plain + 0.05


SMALL = {
    "bc": {},
    "td3bc": {"alpha": 20.0, "discount": 0.8, "target_rate": 0.1},
    "iql": {"expectile": 0.9, "inverse_temperature": 20.0, "discount": 0.8, "target_rate": 0.1},
    "rebrac": {"actor_penalty": 0.05, "discount": 0.8, "target_rate": 0.1},
    "fql": {"alpha": 0.05, "discount": 0.8, "target_rate": 0.1, "flow_steps": 4},
    "dt": {"context_length": 2, "model": {"width": 32, "layers": 1}},
    "diffuser": {
        "horizon": 2,
        "candidates": 8,
        "discount": 0.5,
        "model": {"width": 32},
        "diffusion": {"sampling_steps": 5},
    },
}


def train_on_reach(name, quality, train_iter=400, run_dir=None, **options):
    config = reach_config(quality, name, SMALL[name], **options)
    return dingen.serial_pipeline(config, train_iter=train_iter, run_dir=run_dir)


@pytest.mark.parametrize("name", ["td3bc", "iql", "rebrac", "fql", "diffuser"])
def test_rewards_lift_a_policy_far_above_random_data(name):
    result = train_on_reach(name, "random")
    assert result.table[0]["mean of the data"] < -7
    assert result.score > -3


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("name", ["bc", "dt"])
def test_an_expert_is_cloned_from_dict_observations(name, discrete):
    result = train_on_reach(name, "expert", 200, discrete=discrete)
    assert result.score > result.table[0]["mean of the data"] - 1 > result.initial_score
    policy, env = dingen.load_policy(result.run_dir), ReachEnv(discrete)
    action = policy.act({"position": np.array([-0.8]), "goal": {"x": 0.5}})
    assert action == 1 if discrete else action[0] > 0.7
    assert env.action_space.contains(action)
    with pytest.raises(dingen.UserError, match="has the parts"):
        policy.act({"place": np.array([0.0]), "goal": {"x": 0.0}})


def test_dt_does_as_well_as_it_is_asked_to():
    run_dir = train_on_reach("dt", "medium", 600).run_dir

    def earned(target):
        policy, env, total = dingen.load_policy(run_dir), ReachEnv(), 0.0
        policy.config.target_return = target
        for seed in range(20):
            policy.reset()
            observation, reward = env.reset(seed=seed)[0], 0.0
            for _ in range(10):
                observation, reward, *_ = env.step(policy.act(observation, reward))
                total += reward / 20
        return total

    assert earned(-1.0) > -3 > -10 > earned(-20.0)


@pytest.mark.parametrize("name", SMALL)
def test_a_resumed_run_ends_with_the_same_bits(name, tmp_path):
    config = reach_config("random", name, SMALL[name])
    config["policy"]["learn"]["schedule"] = "constant"
    whole = dingen.serial_pipeline(config, train_iter=6)
    dingen.serial_pipeline(config, train_iter=3, run_dir=tmp_path / "parts")
    parts = dingen.serial_pipeline(config, train_iter=6, run_dir=tmp_path / "parts", resume=True)
    assert same_weights(whole.run_dir, parts.run_dir)


@pytest.mark.parametrize("name", ["td3bc", "fql", "diffuser"])
def test_discrete_actions_are_refused_by_name(name):
    with pytest.raises(dingen.UserError, match=f"'{name}' needs continuous actions.*Choose bc, dt"):
        train_on_reach(name, "random", discrete=True)


def test_iql_explores_with_the_gaussian_that_it_fitted():
    iql, count = build_policy("iql", model=LINEAR), 2000
    fix(iql.actor_network, [math.atanh(0.25)])
    iql.log_std.data.fill_(math.log(0.1))
    for explore, spread in ((False, 0.0), (True, 0.2)):
        actor = iql.actor(dingen.Briefing([0] * count, range(count), explore=explore))
        actions = actor(np.ones((count, 2)), np.zeros(count))
        assert (actions.mean(), actions.std()) == pytest.approx((0.5, spread), abs=0.015)
