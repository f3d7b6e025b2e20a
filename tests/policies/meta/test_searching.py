"""How belief acts where rewards are sparse."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dingen
from dingen.policies.meta.searching import SearchingActor
from tests.policies.meta.test_belief import blank_belief, shifted_rewards, step
from tests.support.toy import build_policy, marked_store


@pytest.mark.parametrize(("reward", "expected"), [(-1.0, [0.25, 9.0]), (2.0, [62.5, 0.0])])
def test_a_sparse_reward_counts_by_its_squared_error_and_a_find_tenfold(reward, expected):
    model = shifted_rewards(blank_belief().task_model)
    surprise = model.surprise(step(reward), torch.tensor([[-0.5], [2.0]]), floor=torch.tensor(-1.0))
    assert surprise[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("zeros", "given", "searches"), [(1, None, False), (2, None, True), (2, False, False), (1, True, True)]
)
def test_rewards_are_sparse_where_a_tenth_rest_on_the_lowest(zeros, given, searches):
    rewards = np.maximum(np.arange(1.0, 13) - zeros, 0)
    store = dingen.EpisodeStore.from_episodes(replace(e, rewards=rewards) for e in marked_store())
    policy = build_policy("belief", sparse_rewards=given)
    policy.prepare(dingen.TrainingData.of(store, tuple(range(10))))
    assert isinstance(policy.actor(dingen.Briefing([0], [0])), SearchingActor) == searches


@pytest.mark.parametrize("goal", [-7, 5])
def test_it_tries_one_place_after_another_and_stays_where_it_is_paid(goal):
    """The model here knows a find when it sees one, and learns nothing from a miss."""
    places = torch.arange(-8.0, 9)[:, None]
    tasks = SimpleNamespace(
        candidates=lambda: places,
        surprise=lambda steps, *_: 100 * steps["rewards"] * (steps["next_observations"][:, 0] != places.T),
    )
    actor = SearchingActor(
        dingen.Briefing([0], [0]),
        tasks,
        torch.tensor(0.0),
        choose=lambda seen, vectors: (vectors - seen).sign(),
        value=lambda seen, vectors: -(seen - vectors.T).abs(),
    )
    path = [0.0]
    for _ in range(150):
        path.append(path[-1] + actor(np.array([path[-1:]]), np.array([path[-1] == goal])).item())
    assert path[-20:] == [goal] * 20
