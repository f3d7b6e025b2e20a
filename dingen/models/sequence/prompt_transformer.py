"""The `prompt_transformer` model: a causal transformer over (return, state, action) tokens."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from dingen.envs.spec import Spec
from dingen.models.base import Model
from dingen.models.layers import Dropout
from dingen.models.transformer import EVERY_TOKEN, TransformerConfig, causal_bias
from dingen.registry import MODEL_REGISTRY

_TOKENS_PER_STEP = 3
_STATE_TOKEN = 1
_STATE_TOKENS = slice(_STATE_TOKEN, None, _TOKENS_PER_STEP)

# Whether there is a prompt, and if so whether it has whole steps or their states alone.
PromptKind: TypeAlias = Literal["none", "steps", "states"]


class Segment(NamedTuple):
    """K consecutive steps for each of B samples, already scaled."""

    returns: Tensor
    """[B, K]"""
    states: Tensor
    """[B, K, S]"""
    actions: Tensor
    """[B, K, A]"""
    timesteps: Tensor
    """[B, K]"""
    mask: Tensor
    """[B, K], true on real steps."""


class PromptMemory(NamedTuple):
    """All that later tokens need of a prompt. It holds for as long as the prompt and weights do."""

    keys_values: list[Tensor]
    """[B, tokens, 2D] for each block."""
    real: Tensor
    """[B, tokens]"""

    def repeated(self, times: int) -> "PromptMemory":
        """Return the memory with each prompt `times` times in a row."""
        *keys_values, real = (
            rows.unsqueeze(1).expand(-1, times, *rows.shape[1:]).flatten(0, 1)
            for rows in (*self.keys_values, self.real)
        )
        return PromptMemory(keys_values, real)


class _StepEmbedding(nn.Module):
    def __init__(self, spec: Spec, width: int) -> None:
        super().__init__()
        self.returns = nn.Linear(1, width)
        self.states = nn.Linear(spec.observation_size, width)
        self.actions = nn.Linear(spec.action_size, width)
        self.timesteps = nn.Embedding(spec.episode_length, width)
        nn.init.normal_(self.timesteps.weight, std=0.02)

    def forward(self, segment: Segment) -> Tensor:
        """Return tokens [B, 3K, D] in the order R, s, a for each step. Padding is zeroed first."""
        real = segment.mask[..., None]
        # An episode longer than those of training keeps the last embedding.
        time = self.timesteps(segment.timesteps.clamp(0, self.timesteps.num_embeddings - 1))
        tokens = [
            self.returns(torch.where(real, segment.returns[..., None], 0.0)),
            self.states(torch.where(real, segment.states, 0.0)),
            self.actions(torch.where(real, segment.actions, 0.0)),
        ]
        return (torch.stack(tokens, dim=2) + time[:, :, None]).flatten(1, 2)


@MODEL_REGISTRY.register("prompt_transformer")
class PromptTransformer(Model):
    """Prompt-DT's network: GPT-2 blocks over a prompt and the recent history."""

    class Config(TransformerConfig):
        """Settings of `prompt_transformer`."""

    def __init__(self, config: Config, spec: Spec, prompt: PromptKind) -> None:
        super().__init__()
        self.width = width = config.width
        self.history_embedding = _StepEmbedding(spec, width)
        self.prompt_embedding = _StepEmbedding(spec, width) if prompt != "none" else None
        self._prompt_tokens_kept = _STATE_TOKENS if prompt == "states" else EVERY_TOKEN
        self.input_norm = nn.LayerNorm(width)
        self.dropout = Dropout(config.dropout)
        self.blocks = config.blocks()
        self.output_norm = nn.LayerNorm(width)

    def forward(self, history: Segment, prompt: Segment | None) -> Tensor:
        """Return the output [B, K, D] at each state token of the history.

        With fewer prompts than histories, each prompt serves as many consecutive histories as any other.
        """
        tokens, real = self._history_tokens(history)
        first, memory = _STATE_TOKEN, None
        if prompt is not None and len(prompt.mask) < len(tokens):
            memory = self.remember(prompt).repeated(len(tokens) // len(prompt.mask))
        elif prompt is not None:
            prompt_tokens, prompt_real = self._prompt_tokens(prompt)
            tokens, real = torch.cat([prompt_tokens, tokens], dim=1), torch.cat([prompt_real, real], dim=1)
            first += prompt_real.shape[1]
        outputs, _ = self._run(tokens, real, memory, keep=slice(first, None, _TOKENS_PER_STEP))
        return self.output_norm(outputs)

    def remember(self, prompt: Segment) -> PromptMemory:
        """Encode a prompt once. It comes first and attention is causal, so no history changes it."""
        tokens, real = self._prompt_tokens(prompt)
        return PromptMemory(self._run(tokens, real, None, keep=slice(-1, None))[1], real)

    def newest(self, history: Segment, memory: PromptMemory | None) -> Tensor:
        """Return `forward`'s output [B, D] at the last state, and compute nothing else."""
        outputs, _ = self._run(*self._history_tokens(history), memory, keep=slice(-1, None))
        return self.output_norm(outputs[:, 0])

    def _history_tokens(self, history: Segment) -> tuple[Tensor, Tensor]:
        # The last action comes after every state, so no output depends on it.
        tokens = self.input_norm(self.history_embedding(history)[:, :-1])
        return tokens, history.mask.repeat_interleave(_TOKENS_PER_STEP, dim=1)[:, :-1]

    def _prompt_tokens(self, prompt: Segment) -> tuple[Tensor, Tensor]:
        assert self.prompt_embedding is not None
        tokens, real = self.prompt_embedding(prompt), prompt.mask.repeat_interleave(_TOKENS_PER_STEP, dim=1)
        return tokens[:, self._prompt_tokens_kept], real[:, self._prompt_tokens_kept]

    def _run(
        self, tokens: Tensor, real: Tensor, memory: PromptMemory | None, keep: slice
    ) -> tuple[Tensor, list[Tensor]]:
        bias = causal_bias(real if memory is None else torch.cat([memory.real, real], dim=1), tokens.shape[1])
        tokens = self.dropout(tokens)
        keys_values = []
        for index, block in enumerate(self.blocks):
            past = None if memory is None else memory.keys_values[index]
            tokens, cached = block(tokens, bias, past, keep if index == len(self.blocks) - 1 else EVERY_TOKEN)
            keys_values.append(cached)
        return tokens, keys_values
