"""What whole numbers in a log's actions stand for: choices, or amounts."""

import numpy as np

from dingen.data.store import EpisodeStore

_FEW_CHOICES = 64
MOST_CHOICES = 4096


def are_whole(store: EpisodeStore) -> bool:
    """Tell whether every entry of every action is a whole number."""
    return all((store.actions[rows] == store.actions[rows].round()).all() for _, rows in store.chunks())


def are_choices(actions: np.ndarray) -> bool:
    """Tell whether whole actions [N, A] span few numbers, or count from 0 or 1 and use most numbers."""
    spans = np.ptp(actions, axis=0).astype(np.float64) + 1
    if spans.prod() > MOST_CHOICES:
        return False
    return all(
        span <= _FEW_CHOICES or (column.min() in (0, 1) and 2 * len(np.unique(column)) >= span)
        for span, column in zip(spans, actions.T, strict=True)
    )


def with_kind_of_actions(store: EpisodeStore) -> EpisodeStore:
    """Settle whether a column of whole numbers is discrete, and say so where that is not plain."""
    if not store.provenance.discrete or np.ptp(store.actions) < _FEW_CHOICES:
        return store
    is_discrete = are_choices(store.actions)
    return store.described(discrete=is_discrete).warned(
        f"The actions are whole numbers from {store.actions.min():g} to {store.actions.max():g}, and are "
        f"taken as {'separate choices' if is_discrete else 'amounts'}. If they are not, and env.type is "
        f"logs, set env.discrete={str(not is_discrete).lower()}."
    )
