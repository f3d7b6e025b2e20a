"""Retention (Sun et al., 2023) over a team's steps, in its three equal forms.

Queries, keys and values are [B, H, T * N, d], with token t * N + i for agent i at step t. A state is
[B, H, d, d]. It decays once a step, never between agents, and is dropped where an episode starts.
In a `causal` layer an agent sees the earlier agents of its step, and otherwise all of them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Past(NamedTuple):
    """How the T steps of a sequence see earlier ones."""

    decays: Tensor
    """Each head's decay κ for one step, [H]."""
    starts: Tensor
    """[B, T], true at an episode's first step."""


def head_decays(heads: int, scale: float) -> Tensor:
    """Return a decay for each head, from 31/32 to 511/512, times `scale`."""
    return scale * (1 - torch.linspace(math.log(1 / 32), math.log(1 / 512), heads).exp())


def step_weights(past: Past) -> tuple[Tensor, Tensor]:
    """Return how much step t sees of step u, [B, H, T, T], and of the incoming state, [B, H, T]."""
    episodes, steps = past.starts.cumsum(1), torch.arange(past.starts.shape[1], device=past.starts.device)
    gaps = steps[:, None] - steps
    seen = (gaps >= 0) & (episodes[:, :, None] == episodes[:, None])
    # A negative power would overflow, and then give inf * 0.
    within = past.decays[:, None, None] ** gaps.clamp(min=0) * seen[:, None]
    return within, past.decays[:, None] ** (steps + 1) * (episodes == 0)[:, None]


def recurrent(queries: Tensor, keys: Tensor, values: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Add tokens of one step to a state that has already decayed, then read it. Returns both."""
    added = keys.mT * values if keys.shape[2] == 1 else keys.mT @ values
    state = added if state is None else state + added
    return queries @ state, state


def parallel(queries: Tensor, keys: Tensor, values: Tensor, weights: Tensor | None, causal: bool) -> Tensor:
    """Relate every token to every other at once. `weights` [B, H, T, T] are None for a single step."""
    scores = queries @ keys.mT
    if weights is not None:
        steps = weights.shape[-1]
        blocks = scores.unflatten(3, (steps, -1)).unflatten(2, (steps, -1))
        scores = (blocks * weights[:, :, :, None, :, None]).view_as(scores)
    return (scores.tril() if causal else scores) @ values


def chunkwise(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    state: Tensor | None,
    past: Past | None,
    causal: bool,
    chunk_size: int,
) -> tuple[Tensor, Tensor | None]:
    """Take chunks of up to `chunk_size` tokens in parallel, and pass a state from each to the next.

    So time and memory are linear in the tokens, and the size changes no output. Without a `past` the
    tokens are one step that sees no other, and no state comes in or goes out.
    """
    if past is None:
        if queries.shape[2] <= chunk_size:
            return parallel(queries, keys, values, None, causal), None
        return _large_step(queries, keys, values, None, causal, chunk_size)[0], None
    assert state is not None
    agents = queries.shape[2] // past.starts.shape[1]
    steps, outputs = max(chunk_size // agents, 1), []
    pieces = (tokens.split(steps * agents, dim=2) for tokens in (queries, keys, values))
    for query, key, value, starts in zip(*pieces, past.starts.split(steps, dim=1), strict=True):
        within, incoming = step_weights(Past(past.decays, starts))
        kept = incoming[:, :, -1, None, None] * state
        if agents > chunk_size:
            output, state = _large_step(query, key, value, kept, causal, chunk_size)
        else:
            of_state, to_state = (
                decay.repeat_interleave(agents, 2)[..., None] for decay in (incoming, within[:, :, -1])
            )
            output = torch.addcmul(parallel(query, key, value, within, causal), of_state, query @ state)
            state = kept + key.mT @ (to_state * value)
        outputs.append(output)
    return torch.cat(outputs, dim=2), state


def _large_step(
    queries: Tensor, keys: Tensor, values: Tensor, state: Tensor | None, causal: bool, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """Retain one step that has more agents than a chunk holds."""
    if not causal:
        # All agents read the same sum, so this is linear with no chunks, and each still sees every other.
        return recurrent(queries, keys, values, state)
    outputs = []
    chunks = (tokens.split(chunk_size, 2) for tokens in (queries, keys, values))
    for query, key, value in zip(*chunks, strict=True):
        output, added = parallel(query, key, value, None, causal), key.mT @ value
        outputs.append(output if state is None else output + query @ state)
        state = added if state is None else state + added
    assert state is not None
    return torch.cat(outputs, dim=2), state
