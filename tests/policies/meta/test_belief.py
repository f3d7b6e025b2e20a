"""The maths of belief and of its task model, against values worked by hand."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import dingen
from dingen.data.selection import headroom
from dingen.models.context.task_model import Scaled
from dingen.models.heads import MixtureMeanHead
from dingen.utils.densities import size_tracking
from tests.data.test_selection import store_of
from tests.support.toy import build_policy, marked_store


def blank_belief(**settings):
    """Every network gives zero, and ten tasks are enrolled."""
    policy = build_policy("belief", task_model={"size": 1, "reward_features": 1}, **settings)
    policy.prepare(dingen.TrainingData.of(marked_store(), tuple(range(10))))
    for parameter in policy.parameters():
        parameter.data.zero_()
    return policy.requires_grad_(False)


def shifted_rewards(model):
    """Make the reward z itself, for z above -10, and the change of column 0 twice z."""
    first, _, second, _, last = model.reward_model.layers
    first.weight[0, 1], first.bias[0], second.weight[0, 0], last.weight[0, 0], last.bias[0] = 1, 10, 1, 1, -10
    model.dynamics_model.layers[-1].bias[2] = 2.0
    return model


def step(reward=0.0, moved=0.0):
    return Scaled(torch.zeros(1, 2), torch.zeros(1, 1), torch.tensor([reward]), torch.tensor([[moved, 0.0]]))


def test_the_backup_bootstraps_unless_the_episode_terminated():
    policy = blank_belief(discount=0.75)
    policy.target_value_network.layers[-1].bias.fill_(8.0)
    policy.reward_scaler.mean.fill_(0.5)
    backups = [
        policy.backup(step(2.0), torch.zeros(1, 1), torch.tensor([ended])).item() for ended in (False, True)
    ]
    # Raw zeros are -0.5 once centred, and for ever are worth 4 times that.
    assert backups == [2 + 0.75 * 8, 2 + 0.75 * -2]


def test_the_cloning_weights():
    policy = blank_belief(inverse_temperature=2.0)
    policy.log_advantage_size.fill_(math.log(0.5))
    weights = policy.cloning_weights(
        advantages=torch.tensor([0.25, 9.0, 0.0, 0.0, 0.0]),
        gains=torch.tensor([0.0, 0.0, 0.0, 0.5, -0.5]),
        is_relabelled=torch.tensor([False, False, False, True, True]),
        is_good=torch.tensor([True, True, False, True, True]),
    )
    assert weights.tolist() == pytest.approx([math.e, math.e**3, 0.3, 0.4, 0.4 / math.e**2])


def test_the_discount_and_the_inverse_temperature_follow_the_data():
    policy = blank_belief()
    # Its episodes have 12 steps, and are all as good.
    assert (policy.discount.item(), policy.inverse_temperature.item()) == pytest.approx(
        (0.80755, 0.1), abs=1e-5
    )
    # The best of each five is 4 above the mean, and the standard deviation is 2.
    assert headroom(store_of([0, 0, 0, 0, 5], [5, 0, 0, 0, 0])) == pytest.approx(2)


def test_surprise_is_students_t_for_the_reward_and_laplace_for_a_column_that_z_explains():
    model = shifted_rewards(blank_belief().task_model)
    # Usual errors of 0.5 for the reward, and of 1 with z and 4 without for column 0. Column 1 gains nothing.
    model.log_errors.copy_((torch.tensor([0.5, 1.0, 1.0, 4.0, 1.0]) - 0.02).log())
    surprise = model.surprise(step(reward=1.0, moved=2.0), torch.tensor([[1.0], [2.5]]))
    assert surprise[0].tolist() == pytest.approx([0, 2 * math.log(1 + 3**2 / 3) + 0.75 * 3], abs=1e-5)


def test_relabelling_rewrites_the_reward_and_moves_the_next_state_by_the_difference():
    model = shifted_rewards(blank_belief().task_model)
    moved = model.relabelled(
        step(reward=1.0, moved=2.25), source=torch.tensor([[1.0]]), target=torch.tensor([[-1.0]])
    )
    assert (moved.rewards.tolist(), moved.next_states.tolist()) == ([-1.0], [[-1.75, 0.0]])


def test_an_imagined_task_steps_toward_its_nearest_neighbours():
    model = blank_belief().task_model
    model.vectors[:10, 0] = torch.tensor([0.0, 1, -2, 4, 8, 16, 32, 64, 128, 256])
    noise = torch.tensor([[1.0, 0, 0, 0], [0, 1, 0, -1]])
    assert model.around(torch.tensor([0, 0]), noise).flatten().tolist() == [0.5, -1 - 4]


def test_the_belief_settles_on_the_task_that_explains_the_rewards_and_forgets_it():
    policy = blank_belief()
    model = shifted_rewards(policy.task_model)
    model.vectors[:10, 0] = torch.linspace(-2, 2, 10)
    model.log_errors.fill_(-3.0)
    actor, still = policy.actor(dingen.Briefing([0, 1], [0, 1])), torch.zeros(2, 2)
    before = actor.task_vectors()
    for _ in range(10):
        actor.act(still, torch.tensor([-1.3, 0.7]))
    assert_close(actor.task_vectors(), torch.tensor([[-1.3], [0.7]]), atol=0.05, rtol=0)
    actor.reset(torch.tensor([True, True]))
    assert_close(actor.task_vectors(), before)


def test_size_tracking_adds_nothing_and_rests_at_the_mean_absolute_value():
    log_size = torch.tensor([math.log(2.0), 0.0], requires_grad=True)
    terms = size_tracking(log_size, torch.tensor([[1.0], [-3.0]]))
    terms.mean(0).sum().backward()
    assert not terms.any()
    assert log_size.grad.tolist() == pytest.approx([0, 1 - 2], abs=1e-6)


def test_the_mixture_mean_head_by_hand():
    head = MixtureMeanHead(1, 1, 2, min_std=1.0).requires_grad_(False)
    head.linear.weight.zero_()
    # Weights of 3 to 1, means of 0 and 1, and standard deviations of 1.
    head.linear.bias.copy_(torch.tensor([math.log(3), 0, -99, 0, 99, -99]))
    density = (0.75 * math.exp(-0.5) + 0.25) / math.sqrt(2 * math.pi)
    assert head.act(torch.zeros(1)).item() == pytest.approx(0.25)
    assert head.loss(torch.zeros(1), torch.ones(1)).item() == pytest.approx(
        0.75**2 - 0.05 * math.log(density)
    )


def test_the_search_takes_a_mean_of_tried_actions_by_their_backups(monkeypatch):
    policy = blank_belief(discount=0.75)
    monkeypatch.setattr(policy.task_model, "predict", lambda states, actions, _: (actions[..., 0], states))
    policy.search_offsets = torch.tensor([[1.0], [-1.0]])
    policy.log_advantage_size.fill_(math.log(2.0))
    # The tries are 1 (clipped from 1.1) and 0.7. A backup is the reward, and the logits are 5 times that.
    share = 1 / (1 + math.exp(5 * (0.7 - 1)))
    searched = policy.searched(torch.zeros(1, 2), torch.tensor([[0.9]]), torch.zeros(1, 1), 0.2)
    assert searched.item() == pytest.approx(share + (1 - share) * 0.7)


@pytest.mark.parametrize(("gain", "ends", "spread"), [(5, False, 0.2), (0, False, 0), (5, True, 0)])
def test_it_searches_only_where_logs_have_headroom_and_no_terminations(gain, ends, spread):
    policy, episode = build_policy("belief"), marked_store()[0]
    logs = [replace(episode, rewards=episode.rewards + gain * n, terminated=ends) for n in range(5)]
    policy.prepare(dingen.TrainingData.of(dingen.EpisodeStore.from_episodes(logs), (0,)))
    assert policy.search_spread.item() == pytest.approx(spread)
