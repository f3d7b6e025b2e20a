"""Short sequences merged where they begin alike, so that one pass computes each shared token once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Every node attends over all the others, masked or not. Past this many, that costs more than merging saves.
MOST_NODES = 1024


class TokenTree(NamedTuple):
    """N nodes, each after its parent."""

    ids: Tensor
    """[N]"""
    sees: Tensor
    """[N, N], true where the column is the row's own node or one that leads to it."""
    paths: list[list[int]]
    """The nodes of each sequence."""


def token_tree(sequences: Iterable[Sequence[int]], most: int, device: torch.device) -> TokenTree | None:
    """Merge the sequences, unless that takes more than `most` nodes."""
    nodes: dict[tuple[int, int], int] = {}
    paths = []
    for sequence in sequences:
        path = [-1]
        for token in sequence:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        if len(nodes) > most:
            return None
        paths.append(path[1:])
    sees = np.eye(len(nodes), dtype=bool)
    for (parent, _), node in nodes.items():
        if parent >= 0:
            sees[node] |= sees[parent]
    ids = torch.tensor([token for _, token in nodes], device=device)
    return TokenTree(ids, torch.from_numpy(sees).to(device), paths)
