import pytest
import torch

from dingen.rl.returns import returns_to_go, td_target


def test_returns_stop_at_each_episodes_end():
    rewards = torch.tensor([1.0, 10.0, 100.0, 2.0, 3.0, 30.0])
    assert returns_to_go(rewards, torch.tensor([0, 3, 4, 6])).tolist() == [111, 110, 100, 2, 33, 30]


def test_a_large_episode_does_not_cost_a_later_one_its_precision():
    assert returns_to_go(torch.tensor([1e8, 0.25, 0.5]), torch.tensor([0, 1, 3]))[1:].tolist() == [0.75, 0.5]


def test_only_a_terminal_stops_the_bootstrap():
    targets = td_target(torch.tensor([1.0, 2.0]), torch.tensor([5.0, 7.0]), torch.tensor([False, True]), 0.1)
    assert targets.tolist() == pytest.approx([1.5, 2.0])
