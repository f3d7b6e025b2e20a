"""Algorithm Distillation: its loss, its window, and what it learns."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import dingen
from dingen.data.histories import Histories
from tests.support.adapting import adapting_config
from tests.support.toy import build_policy, marked_store, toy_family

CPU = torch.device("cpu")
THREE_CHOICES = replace(toy_family().spec, action_low=(0.0,), action_high=(2.0,), discrete=True)


def biased(probabilities, **settings):
    policy = build_policy("ad", THREE_CHOICES, **settings)
    torch.nn.init.zeros_(policy.head.linear.weight)
    policy.head.linear.bias.data = torch.tensor(probabilities).log()
    return policy


def test_the_loss_is_the_cross_entropy_of_the_real_steps():
    episodes = [dingen.Episode(np.zeros((3, 2)), [[0], [0], [2]], np.zeros(3))]
    batch = Histories(dingen.EpisodeStore.from_episodes(episodes), 12, 1, CPU).draw(1, 4)
    loss = biased([0.5, 0.375, 0.125]).loss(batch)
    assert (loss.count, loss.total.item()) == (12, pytest.approx(4 * (1 + 1 + 3) * math.log(2)))


@pytest.mark.parametrize(("temperature", "share"), [(1.0, 0.6), (0.0, 1.0)])
def test_discrete_actions_are_sampled(temperature, share):
    policy = biased([0.1, 0.6, 0.3], temperature=temperature)
    actor = policy.actor(dingen.Briefing(range(2000), range(2000)))
    assert (actor(np.zeros((2000, 2)), np.zeros(2000)) == 1).mean() == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("steps_per_episode", [12, 4])
def test_the_actor_does_what_a_plain_pass_over_its_last_episodes_does(steps_per_episode):
    torch.manual_seed(0)
    policy = build_policy("ad", context_episodes=3, steps_per_episode=steps_per_episode, temperature=0)
    rng, played = np.random.default_rng(0), []
    policy.reset([])
    for length in (12, 5, 12, 7, 10):
        observations, rewards = rng.normal(size=(length, 2)), rng.normal(size=length)
        actions = [policy.act(seen, rewards[step - 1]) for step, seen in enumerate(observations)]
        policy.end_episode(observations[-1], rewards[-1])
        played.append(dingen.Episode(observations, actions, rewards))
    store = dingen.EpisodeStore.from_episodes(played)
    window = Histories(store, policy.length, policy.stride, CPU, by_return=False).last(torch.tensor([0]), 3)
    outputs, _ = policy.read(policy.tokens(window), window["mask"])
    plain = policy.action_scaler.restore(policy.head.act(outputs)).view_as(window["actions"])
    newest = window["mask"][0, -1]
    torch.testing.assert_close(plain[0, -1, newest], window["actions"][0, -1, newest], atol=1e-5, rtol=0)


def test_a_new_task_begins_with_only_the_demonstrations():
    torch.manual_seed(0)
    policy, seen, rewards = build_policy("ad", temperature=0), np.ones((2, 2)), np.zeros(2)
    actor = policy.actor(dingen.Briefing([0, 1], [0, 0], marked_store([0, 1], prompts=0)))
    first = actor(seen, rewards)
    assert first[0] != first[1]
    actor(seen, rewards)
    actor.reset(torch.tensor([True, False]))
    assert np.isclose(actor(seen, rewards), first, atol=1e-6).flatten().tolist() == [True, False]


def test_it_improves_over_episodes_and_passes_its_logs():
    overrides = {"env.test_tasks": [1, 6], "evaluator.episodes": 8}
    run = dingen.serial_pipeline(adapting_config("ad"), overrides=overrides, train_iter=700)
    assert run.score > run.by_episode[0] + 1
    assert run.score > np.mean([row["logs"] for row in run.table])
