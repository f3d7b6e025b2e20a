import numpy as np
import pytest
import torch

import dingen
from dingen.data.histories import Histories

CPU = torch.device("cpu")


def store_of(levels_by_task, length=6):
    """An observation is the episode's reward and the step, and the action is the step."""
    steps = np.arange(length)
    return dingen.EpisodeStore.from_episodes(
        dingen.Episode(np.c_[np.full(length, level), steps], steps[:, None], np.full(length, level), task)
        for task, levels in levels_by_task.items()
        for level in levels
    )


@pytest.mark.parametrize(("by_return", "order"), [(True, [1, 2, 3]), (False, [3, 1, 2])])
def test_a_history_is_of_one_task_and_never_goes_back(by_return, order):
    torch.manual_seed(0)
    batch = Histories(store_of({4: [3, 1, 2], 9: [13, 11, 12]}), 6, 1, CPU, by_return).draw(200, 3)
    levels = batch["observations"][:, :, 0, 0].long().numpy()
    assert (levels // 10 == levels[:, :1] // 10).all()
    assert (levels[:, 0] > 10).sum() == 100
    ranks = np.vectorize(order.index)(levels % 10)
    assert (np.diff(ranks) >= 0).all()
    assert [0, 1, 2] in ranks.tolist()


def test_spaced_steps_come_with_the_very_last_action():
    torch.manual_seed(0)
    batch = Histories(store_of({0: [1]}, length=8), 3, 3, CPU).draw(20, 2)
    timesteps, mask = batch["timesteps"], batch["mask"]
    assert timesteps.flatten(0, 1).unique(dim=0).tolist() == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    assert mask.equal(timesteps < 8)
    assert batch["actions"][mask][:, 0].long().equal(timesteps[mask])
    assert batch["last_actions"][mask][:, 0].long().equal((timesteps[mask] - 1).clamp(min=0))


def test_the_last_episodes_are_the_best_and_too_few_are_padded():
    batch = Histories(store_of({0: [3, 1, 2], 1: [5]}), 6, 1, CPU).last(torch.tensor([0, 1]), 2)
    assert (batch["observations"][:, :, 0, 0] * batch["mask"][:, :, 0]).tolist() == [[2, 3], [5, 0]]
