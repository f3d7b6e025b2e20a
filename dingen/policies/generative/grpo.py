"""Group Relative Policy Optimisation (Shao et al., 2024) of a language model, with DAPO's options."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.windows import Batch
from dingen.errors import UserError
from dingen.models.critics import frozen_copy
from dingen.models.language.causal_lm import CausalLM
from dingen.models.language.decoding import Tokens, left_padded, sample_responses, score_responses
from dingen.models.pretrained import Probe
from dingen.policies.algorithm import Algorithm
from dingen.policies.generative.group_policy import (
    Generated,
    GroupLearnConfig,
    GroupSettings,
    group_surrogate,
)
from dingen.policies.updates import Loss
from dingen.prompts import Decoded, Prompt, Responses, TextSpec
from dingen.registry import ADVANTAGE_REGISTRY, MODEL_REGISTRY, POLICY_REGISTRY
from dingen.rl.group_advantages import GroupAdvantage
from dingen.rl.surrogate import divergence_terms
from dingen.utils.seeds import derive_seed


@POLICY_REGISTRY.register("grpo")
class GRPO(Algorithm):
    """Improves a language model toward rewards. `advantage` makes it Dr. GRPO, RLOO or MAPO."""

    class Config(GroupSettings, Algorithm.Config):
        """Settings of `grpo`."""

        model: ComponentConfig = part(MODEL_REGISTRY, "causal_lm", CausalLM)
        """The language model."""
        max_prompt_tokens: int = Field(512, ge=1)
        """The longest prompt, with its chat template. A longer one is refused."""
        max_new_tokens: int = Field(256, ge=1)
        """The longest response."""
        stop: list[str] = Field(default_factory=list)
        """Single tokens that end a response, besides the model's own."""
        temperature: float = Field(1.0, gt=0)
        """Divides the logits, in sampling and in the loss alike. Nothing else reshapes them."""
        clip: float = Field(0.2, gt=0)
        """Clip range ε: how far a token's probability ratio may fall below 1."""
        upper_clip: float | None = Field(None, gt=0)
        """ε_high: how far it may rise. By default, `clip`. DAPO's 0.28 lets rare tokens grow sooner."""
        averaging: Literal["token", "sequence", "constant"] = "token"
        """token weighs all tokens of a batch alike (DAPO), sequence all responses (GRPO), and constant
        divides by max_new_tokens for each response (Dr. GRPO)."""
        kl_weight: float = Field(0.0, ge=0)
        """KL coefficient β. Higher stays nearer the pre-trained model. Above 0, full fine-tuning keeps a
        second copy."""
        learn: GroupLearnConfig = Field(default_factory=GroupLearnConfig)
        """How it is optimised."""

    config: Config
    spec_type = TextSpec
    sources = ("groups",)
    exemptions = dict.fromkeys(
        ("meta", "fullgraph"), "It trims padding and merges equal responses as it goes."
    )
    settings_of_weights = ("model.lora", "model.train_embeddings")
    stop_tokens: Tensor

    def __init__(self, config: Config, spec: TextSpec) -> None:
        super().__init__(config, spec)
        self.advantage: GroupAdvantage = ADVANTAGE_REGISTRY.build(config.advantage)
        self.model: CausalLM = MODEL_REGISTRY.build(config.model)
        needs_copy = config.kl_weight and not self.model.config.lora
        self.reference = frozen_copy(self.model) if needs_copy else None
        stop_tokens = torch.tensor(self.model.stop_tokens(config.stop), dtype=torch.long)
        self.register_buffer("stop_tokens", stop_tokens, persistent=False)
        added = self.model.tokenizer.added_tokens_decoder
        self._closing_tags = {token: added[token].content for token in stop_tokens.tolist() if token in added}
        frozen = (p for p in self.model.parameters() if not p.requires_grad)
        self.probe = Probe(frozen, self.model.source.refusal)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """Leave out the frozen weights, which come from the pre-trained model again."""
        trained = {name: p.detach() for name, p in self.named_parameters() if p.requires_grad}
        return trained | self.probe.state_dict(prefix="probe.")

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """Undo `state_dict`, if the frozen weights are still the same."""
        return super().load_state_dict(state_dict, strict=False)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse a prompt that is too long."""
        self._encode(prompts)

    def _encode(self, prompts: Sequence[Prompt]) -> Tokens:
        rows, config = self.model.encode(prompts), self.config
        longest, prompt = max(zip(map(len, rows), prompts, strict=True), key=lambda pair: pair[0])
        if longest > config.max_prompt_tokens:
            count = sum(len(row) > config.max_prompt_tokens for row in rows)
            raise UserError(
                f"policy.max_prompt_tokens is {config.max_prompt_tokens}, but {prompt} has {longest}, and "
                f"{count} in all are too long. Raise it to {longest}, or shorten them."
            )
        most = self.model.most_tokens
        if most and longest + config.max_new_tokens > most:
            raise UserError(
                f"{self.model.config.name} takes {most} tokens, but {prompt} has {longest} and "
                f"policy.max_new_tokens is {config.max_new_tokens}. Lower that, or shorten the prompt."
            )
        return left_padded(rows, config.max_prompt_tokens, self.device)

    def generate(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], count: int, greedy: int = 0
    ) -> Generated:
        """Sample, and keep the tokens with their log-probabilities."""
        shape, asked = (count, self.config.max_new_tokens), self._encode(prompts)
        uniforms = np.stack([np.random.default_rng(seed).random(shape, np.float32) for seed in seeds])
        uniforms[:, :greedy] = -1.0
        draws, temperature = torch.from_numpy(uniforms).to(self.device), self.config.temperature
        answered, log_probs = sample_responses(self.model, asked, draws, temperature, self.stop_tokens)
        each_prompt = [prompt for prompt in prompts for _ in range(count)]
        lengths = answered.mask.sum(-1).flatten().tolist()
        kept = {"prompt_ids": asked.ids, "prompt_mask": asked.mask, **answered._asdict()}
        responses = Responses(each_prompt, self._decode(answered), lengths, count)
        return Generated(responses, kept | {"log_probs": log_probs})

    def _decode(self, answered: Tokens) -> list[Decoded]:
        tokenizer, is_text = self.model.tokenizer, answered.mask & ~torch.isin(answered.ids, self.stop_tokens)
        lengths = is_text.sum(-1).flatten().tolist()
        rows = [
            ids[:length] for ids, length in zip(answered.ids.flatten(0, 1).tolist(), lengths, strict=True)
        ]
        whole, untagged = (tokenizer.batch_decode(rows, skip_special_tokens=skip) for skip in (False, True))
        stops = answered.ids.masked_fill(is_text | ~answered.mask, -1).amax(-1).flatten().tolist()
        tags = (self._closing_tags.get(stop, "") for stop in stops)
        return [Decoded.of(*texts) for texts in zip(whole, untagged, tags, strict=True)]

    def answer(self, text: str, *, prefill: str = "", seed: int | None = None) -> str:
        """Return the likeliest response to a user's turn, or with a `seed` a sampled one."""
        generated = self.generate([Prompt(text, prefill=prefill)], [derive_seed(seed or 0)], 1, seed is None)
        return str(generated.responses.responses[0])

    def log_probs(self, batch: Batch, model: CausalLM | None = None) -> Tensor:
        """Score the kept responses [B, G, R]."""
        prompts = Tokens(batch["prompt_ids"], batch["prompt_mask"])
        responses = Tokens(batch["ids"], batch["mask"])
        return score_responses(model or self.model, prompts, responses, self.config.temperature)

    def loss(self, batch: Batch) -> Loss:
        """Return -J_GRPO (eq. 3): -min(r A, clip(r, 1 ± ε) A) + β KL on each token, with eq. 4's KL."""
        config, mask = self.config, batch["mask"] & batch["counted"][:, None, None]
        if config.kl_weight:
            with torch.no_grad(), nullcontext() if self.reference else self.model.without_adapters():
                reference = self.log_probs(batch, self.reference)
        log_probs = self.log_probs(batch)
        surrogate = group_surrogate(batch, log_probs, batch["advantages"], config.clip, config.upper_clip)
        measures = {"loss": surrogate.terms, "kl": surrogate.kl, "clip_fraction": surrogate.clipped}
        if config.kl_weight:
            measures["reference_kl"] = divergence_terms(reference - log_probs)
            measures["loss"] = surrogate.terms + config.kl_weight * measures["reference_kl"]
        weights, count = self._weights(mask)
        sums = {name: (terms * weights).sum() for name, terms in measures.items()}
        total = sums.pop("loss")
        return Loss(total, count, {name: value / count.clamp(min=1) for name, value in sums.items()})

    def _weights(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's weight in the sum, and this part of the batch's share of the divisor."""
        if self.config.averaging == "token":
            return mask.float(), mask.sum()
        lengths = mask.sum(-1, keepdim=True)
        divisors = lengths.clamp(min=1) if self.config.averaging == "sequence" else self.config.max_new_tokens
        return mask / divisors, (lengths > 0).sum()

    def save_folder(self, folder: Path) -> None:
        """Write what `from_pretrained` loads, and whose `generate` gives the answers that were scored."""
        config = self.config
        # Not every model's `generate` renews its cache when the regime changes.
        use_cache = not self.model.regime(config.max_prompt_tokens + config.max_new_tokens)
        self.model.save_pretrained(
            folder, self.stop_tokens.tolist(), max_new_tokens=config.max_new_tokens, use_cache=use_cache
        )
