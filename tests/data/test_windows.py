from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import dingen
from dingen.sources.replay import ReplayBuffer
from tests.support.toy import marked_episode, marked_store

CPU = torch.device("cpu")


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 7)), min_size=1, max_size=6),
    st.integers(1, 5),
    st.sampled_from(["any", "whole", "tail"]),
)
def test_every_allowed_window_is_drawn_once_and_equals_a_plain_slice(layout, length, starts):
    episodes = [marked_episode(task, number, steps) for number, (task, steps) in enumerate(layout)]
    windows = dingen.Windows(dingen.EpisodeStore.from_episodes(episodes), length, CPU, starts)
    for task in {task for task, _ in layout}:
        expected = []
        for episode in (episode for episode in episodes if episode.task == task):
            last = max(len(episode.rewards) - length, 0)
            allowed = {"any": range(len(episode.rewards)), "whole": range(last + 1), "tail": [last]}[starts]
            expected += [(episode, start) for start in allowed]
        batch = windows.draw(torch.full((len(expected),), task), torch.arange(len(expected)))
        for row, (episode, start) in enumerate(expected):
            steps = list(range(start, min(start + length, len(episode.rewards))))
            mask = batch["mask"][row]
            assert mask.tolist() == [False] * (length - len(steps)) + [True] * len(steps)
            assert batch["timesteps"][row, mask].tolist() == steps
            assert batch["returns_to_go"][row, mask].tolist() == [episode.rewards[t:].sum() for t in steps]
            for name in ("observations", "actions", "rewards"):
                np.testing.assert_allclose(batch[name][row, mask], getattr(episode, name)[steps], atol=1e-6)


def test_every_episode_is_reached_in_proportion_to_its_length():
    windows = dingen.Windows(marked_store([0], lengths=(1, 3, 6), prompts=0), 4, CPU)
    drawn = windows.draw(torch.zeros(20_000, dtype=torch.int64))["observations"][:, -1, 0]
    assert (drawn.long().bincount() / 20_000).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.015)


def test_batches_mix_tasks_evenly():
    windows = dingen.Windows(marked_store([1, 4, 9]), 2, CPU)
    assert Counter(windows.even_tasks(12).tolist()) == {1: 4, 4: 4, 9: 4}
    assert sorted(Counter(windows.even_tasks(13).tolist()).values()) == [4, 4, 5]
    assert {windows.even_tasks(1).item() for _ in range(40)} == {1, 4, 9}


def test_the_replay_buffer_keeps_the_newest_rows():
    buffer = ReplayBuffer(5)
    buffer.add({"x": np.arange(1, 4)})
    assert set(buffer.sample(100, np.random.default_rng(0))["x"]) == {1, 2, 3}
    buffer.add({"x": np.arange(4, 8)})
    assert buffer.oldest_first()["x"].tolist() == [3, 4, 5, 6, 7]


def test_the_best_windows_are_an_episodes_best_twentieth_by_reward():
    rewards = np.zeros(42)
    rewards[[10, 11, 30]] = 2, 2, 3
    long, short = (
        dingen.Episode(np.arange(len(own)), own, own, task) for task, own in enumerate((rewards, [1]))
    )
    windows = dingen.Windows(dingen.EpisodeStore.from_episodes([long, short]), 2, torch.device("cpu"), "best")
    drawn = windows.draw(torch.tensor([0, 0, 0, 0, 1]), torch.arange(5))
    assert drawn["timesteps"].tolist() == [[10, 11], [29, 30], [30, 31], [10, 11], [0, 0]]
    assert drawn["mask"][-1].tolist() == [False, True]
