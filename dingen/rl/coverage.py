"""Whether logs show what comes of a policy's actions."""

import torch
from torch import Tensor

_PROBES, _NEIGHBOURS = 500, 20
_USUAL = 0.99


def uncovered_share(states: Tensor, logged: Tensor, chosen: Tensor, discrete: bool) -> float:
    """Return the share of `states` [N, S] at which the `chosen` action [N, A] is unlike any logged nearby.

    An action's gap is its distance to the closest action at the nearest other states. A continuous one counts
    if its gap is above that of 99% of the `logged` actions. A discrete one counts if it has a gap at all, and
    the logs' own share is taken off. The rows must be in a random order.
    """
    if len(states) < 2:
        return 1.0
    distances = torch.cdist(states[:_PROBES], states).fill_diagonal_(torch.inf)
    nearby = logged[distances.topk(min(_NEIGHBOURS, len(states) - 1), largest=False).indices]
    usual, gaps = ((nearby - actions[:_PROBES, None]).norm(dim=2).amin(1) for actions in (logged, chosen))
    if discrete:
        return max(0.0, float((gaps > 0).float().mean() - (usual > 0).float().mean()))
    return float((gaps > usual.quantile(_USUAL)).float().mean())
