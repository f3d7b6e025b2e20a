"""Whether logs show what comes of a policy's actions."""

import torch
from torch import Tensor

_PROBES, _MOST_ROWS, _NEIGHBOURS = 500, 50_000, 20
_USUAL = 0.99


def uncovered_share(states: Tensor, logged: Tensor, chosen: Tensor) -> float:
    """Return the share of `states` [N, S] at which the `chosen` action [N, A] is unlike any logged nearby.

    An action's gap is its distance to the closest action at the nearest other states. It is unlike them if
    its gap is above that of 99% of the `logged` actions, so the logs themselves get about 0.01.
    """
    rows = torch.randperm(len(states), device=states.device)[:_MOST_ROWS]
    if len(rows) < 2:
        return 1.0
    probes = rows[:_PROBES]
    distances = torch.cdist(states[probes], states[rows]).fill_diagonal_(torch.inf)
    nearby = logged[rows[distances.topk(min(_NEIGHBOURS, len(rows) - 1), largest=False).indices]]
    usual, gaps = ((nearby - actions[probes, None]).norm(dim=2).amin(1) for actions in (logged, chosen))
    return float((gaps > usual.quantile(_USUAL)).float().mean())
