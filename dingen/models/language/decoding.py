"""Sampling and scoring groups of responses, with each prompt and each distinct response computed once.

Prompts [P, L] are padded on the left and responses [P, G, R] on the right. Masks are true on real tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dingen.models.language.cache import write_in_place
from dingen.models.language.causal_lm import CausalLM
from dingen.models.language.token_tree import token_tree

# 64 MB of float32.
LOGITS_AT_ONCE = 1 << 24


class Tokens(NamedTuple):
    """Padded token ids, and which of them are real."""

    ids: Tensor
    mask: Tensor


def left_padded(rows: Sequence[Sequence[int]], width: int, device: torch.device) -> Tokens:
    """Return the rows as [len(rows), width]."""
    ids = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows], device=device)
    return Tokens(ids.clamp(min=0), ids >= 0)


def _trimmed(prompts: Tokens) -> Tokens:
    width = int(prompts.mask.sum(1).max())
    return Tokens(prompts.ids[:, -width:], prompts.mask[:, -width:])


@torch.no_grad()
def sample_responses(
    model: CausalLM, prompts: Tokens, uniforms: Tensor, temperature: float, stop_tokens: Tensor
) -> tuple[Tokens, Tensor]:
    """Return responses [P, G, R], through their first stop token, and their tokens' log-probabilities.

    Each of `uniforms` [P, G, R], from [0, 1), picks a token. A negative one picks the likeliest. Responses
    share a row of the model's batch for as long as they are the same, and leave it when they stop.
    """
    longest = int(prompts.mask.sum(1).max()) + uniforms.shape[2]
    if model.samples_through_cache and not model.regime(longest):
        return _sample(model, prompts, uniforms, temperature, stop_tokens)
    # The responses to one prompt grow in step, so they need no padding and change regime together.
    results = []
    for index in range(len(uniforms)):
        prompt = Tokens(prompts.ids[index, None], prompts.mask[index, None])
        responses, found = _sample(model, prompt, uniforms[index, None], temperature, stop_tokens)
        start = int(prompt.mask.sum())
        if model.regime(start) != model.regime(start + int(responses.mask.sum(-1).max())):
            # A plain pass puts the early tokens in the later regime too, and the ratio has to start at 1.
            found = _score_plainly(model, prompt, responses, temperature)
        results.append((*responses, found))
    ids, mask, log_probs = (torch.cat(column) for column in zip(*results, strict=True))
    return Tokens(ids, mask), log_probs


def _sample(
    model: CausalLM, prompts: Tokens, uniforms: Tensor, temperature: float, stop_tokens: Tensor
) -> tuple[Tokens, Tensor]:
    count, size, length = uniforms.shape
    draws, (tokens, mask), cache = uniforms.flatten(0, 1), _trimmed(prompts), None
    ids, log_probs = torch.full_like(draws, -1, dtype=torch.long), torch.zeros_like(draws)
    running = torch.arange(count * size, device=draws.device)
    rows, so_far = running // size, tokens
    for place in range(length):
        states, cache = model.hidden_states(tokens, mask, cache)
        table = _tempered(model.logits(states[:, -1]), temperature).log_softmax(-1)
        write_in_place(cache)
        chosen = _pick(table, rows, running % size, draws[running, place])
        ids[running, place], log_probs[running, place] = chosen, table[rows, chosen]
        goes_on = ~torch.isin(chosen, stop_tokens)
        if place == length - 1 or not goes_on.any():
            break
        running = running[goes_on]
        branches, rows = (rows * table.shape[1] + chosen)[goes_on].unique(return_inverse=True)
        parents, tokens = branches // table.shape[1], branches[:, None] % table.shape[1]
        so_far, width = torch.cat([so_far[parents], tokens], dim=1), mask.shape[1]
        if not model.samples_through_cache or model.regime(width) != model.regime(width + 1):
            tokens, cache = so_far, None
        elif not torch.equal(parents, torch.arange(len(mask), device=mask.device)):
            cache.reorder_cache(parents)
        mask = torch.nn.functional.pad(mask[parents], (0, 1), value=True)
    ids = ids.view_as(uniforms)
    return Tokens(ids.clamp(min=0), ids >= 0), log_probs.view_as(uniforms)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def _pick(log_probs: Tensor, rows: Tensor, members: Tensor, uniforms: Tensor) -> Tensor:
    """Sample by each row's inverse CDF. Double precision keeps the rarest tokens' chances."""
    bounds = log_probs.exp().cumsum(-1, dtype=torch.float64)
    # The members of a group that share a row search it side by side, which spares a copy of it for each.
    sought = bounds.new_zeros(len(bounds), int(members.max()) + 1)
    sought[rows, members] = uniforms.clamp(min=0) * bounds[rows, -1]
    drawn = torch.searchsorted(bounds, sought, right=True)[rows, members]
    return torch.where(uniforms < 0, log_probs.argmax(-1)[rows], drawn.clamp(max=log_probs.shape[1] - 1))


def score_responses(model: CausalLM, prompts: Tokens, responses: Tokens, temperature: float) -> Tensor:
    """Return the log-probabilities [P, G, R] of the responses' tokens, and 0 on padding.

    Whatever is shared stays in the graph, so the gradient is that of the plain computation.
    """
    if model.regime(int((prompts.mask.sum(1, keepdim=True) + responses.mask.sum(2)).max())):
        return _score_plainly(model, prompts, responses, temperature)
    if (in_one_pass := _score_as_tree(model, prompts, responses, temperature)) is not None:
        return in_one_pass
    score = _score_after_prompts if model.trains_through_cache else _score_plainly
    return score(model, prompts, responses, temperature)


def _score_as_tree(model: CausalLM, prompts: Tokens, responses: Tokens, temperature: float) -> Tensor | None:
    """Share every common beginning, if the model can take so large a tree."""
    size, device = responses.ids.shape[1], prompts.ids.device
    asked, answered = _rows(prompts), _rows(responses)
    # No state is needed at a response's last token.
    sequences = (asked[index // size] + row[:-1] for index, row in enumerate(answered))
    if not any(answered) or (tree := token_tree(sequences, model.most_tree_nodes, device)) is None:
        return None
    steps = [
        step
        for path, row in zip(tree.paths, answered, strict=True)
        for step in zip(path[len(path) - len(row) :], row, strict=True)
    ]
    distinct, copies = torch.tensor(steps, device=device).unique(dim=0, return_inverse=True)
    found = _token_log_probs(model, model.tree_states(tree)[distinct[:, 0]], distinct[:, 1], temperature)
    return found.new_zeros(responses.mask.shape).masked_scatter(responses.mask, found[copies])


def _rows(tokens: Tokens) -> list[list[int]]:
    """Return the real tokens of each prompt, or of each response in turn."""
    rows = tokens.ids.masked_fill(~tokens.mask, -1).flatten(0, -2).tolist()
    return [[token for token in row if token >= 0] for row in rows]


def _score_after_prompts(model: CausalLM, prompts: Tokens, responses: Tokens, temperature: float) -> Tensor:
    """Pass each prompt once, and then each distinct response after its keys and values."""
    prompts, (count, size, length) = _trimmed(prompts), responses.ids.shape
    owners = torch.arange(count, device=prompts.ids.device).repeat_interleave(size)
    marked = responses.ids.masked_fill(~responses.mask, -1).flatten(0, 1)
    distinct, copies = torch.cat([owners[:, None], marked], dim=1).unique(dim=0, return_inverse=True)
    width = max(int(responses.mask.sum(-1).max()), 1)
    owners, marked = distinct[:, 0], distinct[:, 1 : 1 + width]
    ids, mask = marked.clamp(min=0), marked >= 0
    states, cache = model.hidden_states(*prompts, None)
    # The state at one place scores the token at the next, so a prompt's last scores each first token.
    states = states[owners, -1:]
    if width > 1:
        cache.reorder_cache(owners)
        seen = torch.cat([prompts.mask[owners], mask[:, :-1]], dim=1)
        states = torch.cat([states, model.hidden_states(ids[:, :-1], seen, cache)[0]], dim=1)
    found = _token_log_probs(model, states[mask], ids[mask], temperature)
    log_probs = found.new_zeros(mask.shape).masked_scatter(mask, found)
    return torch.nn.functional.pad(log_probs, (0, length - width))[copies].view(count, size, length)


def _score_plainly(model: CausalLM, prompts: Tokens, responses: Tokens, temperature: float) -> Tensor:
    """Pass each distinct response together with its prompt, and share nothing else."""
    size, device = responses.ids.shape[1], prompts.ids.device
    asked, answered = _rows(prompts), _rows(responses)
    keys = [(len(asked[index // size]), (*asked[index // size], *row)) for index, row in enumerate(answered)]
    found: dict[tuple[int, tuple[int, ...]], Tensor] = {}
    for regime in sorted({model.regime(len(whole)) for _, whole in keys}):
        distinct = [key for key in dict.fromkeys(keys) if model.regime(len(key[1])) == regime]
        width = max(len(whole) for _, whole in distinct)
        ids = torch.tensor([[*whole, *[-1] * (width - len(whole))] for _, whole in distinct], device=device)
        starts = torch.tensor([start for start, _ in distinct], device=device)
        scored = (ids >= 0) & (torch.arange(width, device=device) >= starts[:, None])
        states = model.plain_states(ids.clamp(min=0), ids >= 0)[:, :-1][scored[:, 1:]]
        log_probs = _token_log_probs(model, states, ids[scored], temperature)
        found |= dict(zip(distinct, log_probs.split(scored.sum(1).tolist()), strict=True))
    in_order = torch.cat([found[key] for key in keys])
    return in_order.new_zeros(responses.mask.shape).masked_scatter(responses.mask, in_order)


def _token_log_probs(model: CausalLM, states: Tensor, ids: Tensor, temperature: float) -> Tensor:
    """Hold the logits of a few tokens at a time, and compute them again for the gradient."""

    def score(chunk_states: Tensor, chunk_ids: Tensor) -> Tensor:
        logits = _tempered(model.logits(chunk_states), temperature)
        return -torch.nn.functional.cross_entropy(logits, chunk_ids, reduction="none")

    step = max(LOGITS_AT_ONCE // model.plain.get_output_embeddings().weight.shape[0], 1)
    if len(ids) <= step:
        return score(states, ids)
    pieces = zip(states.split(step), ids.split(step), strict=True)
    return torch.cat([checkpoint(score, *piece, use_reentrant=False) for piece in pieces])
