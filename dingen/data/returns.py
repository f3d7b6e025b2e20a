"""The discounted returns of logged episodes."""

import numpy as np
import torch

from dingen.data.store import EpisodeStore
from dingen.rl.returns import discounted_returns


def logged_returns(store: EpisodeStore, discount: float, termination_value: float = 0.0) -> np.ndarray:
    """Return each step's discounted return [N]. A truncated episode goes on at its mean reward."""
    returns = np.empty(len(store.rewards), dtype=np.float32)
    ends = np.where(store.terminated, termination_value, store.returns / store.lengths / (1 - discount))
    for episodes, rows in store.chunks():
        offsets = torch.from_numpy(store.offsets[episodes.start : episodes.stop + 1] - rows.start)
        rewards, end_values = torch.tensor(store.rewards[rows]), torch.from_numpy(ends[episodes])
        returns[rows] = discounted_returns(rewards, offsets, discount, end_values).numpy()
    return returns
