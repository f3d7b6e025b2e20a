"""Which episodes and which columns of a set of logs are worth learning from."""

import logging

import numpy as np

from dingen.data.store import EpisodeStore
from dingen.envs.camera_rows import CameraRows
from dingen.utils.text import listed

BEST_SHARE = 0.2
_MOST_EPISODES = 200
_MOST_ROWS_PER_EPISODE = 100
# In units of a column's standard deviation over all tasks.
_AT_REST = 0.05
_FOLDS = 5
# Beyond this, as with images, the regression would take more memory than the training.
_MOST_COLUMNS = 1000
_RIDGE = 1e-3
_USEFUL_ERROR_RATIO = 0.8

_log = logging.getLogger(__name__)


def good_episodes(store: EpisodeStore, margin: float | None) -> np.ndarray:
    """Mark [E] each task's best fifth, and the episodes whose return is nearly as high. None marks all.

    The unit of `margin` is the rewards' standard deviation times the longest episode. So an expert's
    episodes, which differ only by chance, all pass.
    """
    if margin is None:
        return np.ones(len(store), dtype=bool)
    returns, best = store.comparable_returns, store.is_among_best(BEST_SHARE)
    tasks, slots = np.unique(store.task_ids, return_inverse=True)
    bars = np.full(len(tasks), np.inf)
    np.minimum.at(bars, slots[best], returns[best])
    return returns >= bars[slots] - margin * store.rewards.std(dtype=np.float64) * store.lengths.max()


def headroom(store: EpisodeStore) -> float:
    """Return how much more a task's best fifth earns in a step than its mean, in standard deviations."""
    returns, best = store.comparable_returns, store.is_among_best(BEST_SHARE)
    slots = np.unique(store.task_ids, return_inverse=True)[1]
    means = np.bincount(slots, returns) / np.bincount(slots)
    unit = store.rewards.std(dtype=np.float64) * store.lengths.max()
    return float((returns - means[slots])[best].mean() / unit) if unit else 0.0


def task_marks(store: EpisodeStore) -> list[int]:
    """Return the columns of the flattened observation that only name the task, and log them.

    Such a column rests at a value of its task's own, as the place of an idle object does. A network tells
    training tasks apart by it, and is then lost on a new one. Columns that help to predict the actions of
    other tasks, as an observed goal does, are not marks.
    """
    has_images = isinstance(store.observations, CameraRows)
    if len(store.tasks) < _FOLDS or has_images or store.observations[0].size > _MOST_COLUMNS:
        return []
    best = store.best(BEST_SHARE)
    chosen = np.unique(np.linspace(0, len(best) - 1, _MOST_EPISODES).astype(int))
    episodes = [best[index] for index in chosen.tolist()]
    strides = [-(-len(episode.rewards) // _MOST_ROWS_PER_EPISODE) for episode in episodes]
    rows = [
        episode.observations.reshape(len(episode.rewards), -1)[::stride].astype(np.float64)
        for episode, stride in zip(episodes, strides, strict=True)
    ]
    observations, tasks = np.concatenate(rows), best.task_ids[chosen]
    std = observations.std(0)
    travel = np.median(
        [np.subtract(*np.percentile(task_rows, (98, 2), axis=0)) for task_rows in rows], axis=0
    )
    places = np.array([np.median(task_rows, axis=0) for task_rows in rows])
    scatter = np.median([np.ptp(places[tasks == task], axis=0) for task in np.unique(tasks)], axis=0)
    is_mark = np.maximum(travel, scatter) < _AT_REST * std
    if is_mark.all() or not is_mark.any():
        return []
    actions = np.concatenate([e.actions[::stride] for e, stride in zip(episodes, strides, strict=True)])
    folds = np.repeat(
        np.unique(tasks, return_inverse=True)[1] % _FOLDS, [len(task_rows) for task_rows in rows]
    )
    states = (observations - observations.mean(0)) / np.where(std > 0, std, 1.0)
    with_marks, without = (
        _held_out_error(inputs, actions, folds) for inputs in (states, states[:, ~is_mark])
    )
    if with_marks < _USEFUL_ERROR_RATIO * without:
        return []
    marks = np.flatnonzero(is_mark).tolist()
    _log.info(
        "The observation's columns %s never move within a task, and are hidden so that training tasks are "
        "not known by them. To keep them, set policy.hide_task_marks=false.",
        listed([str(column) for column in marks]),
    )
    return marks


def _held_out_error(states: np.ndarray, actions: np.ndarray, folds: np.ndarray) -> float:
    """Return the squared error of ridge regression on each fold, when it is fitted to the others."""
    inputs, error = np.pad(states, ((0, 0), (0, 1)), constant_values=1.0), 0.0
    for fold in np.unique(folds):
        fitted, held_out = inputs[folds != fold], inputs[folds == fold]
        gram = fitted.T @ fitted + _RIDGE * len(fitted) * np.eye(inputs.shape[1])
        weights = np.linalg.solve(gram, fitted.T @ actions[folds != fold])
        error += np.square(held_out @ weights - actions[folds == fold]).sum()
    return error
