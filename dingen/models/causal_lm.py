"""The `causal_lm` model: a Hugging Face language model with its tokenizer."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import Section, config_error
from dingen.data.prompts import Prompt
from dingen.errors import UserError
from dingen.models.base import Model
from dingen.models.pretrained import HubName, Pretrained, quiet
from dingen.models.token_tree import MOST_NODES, TokenTree, token_tree
from dingen.registry import MODEL_REGISTRY
from dingen.utils.extras import import_extra


class LoraConfig(Section):
    """Low-rank adapters (Hu et al., 2022), through peft."""

    rank: int = Field(16, ge=1)
    """The rank of each adapter."""
    alpha: float = Field(32.0, gt=0)
    """An adapter's output is multiplied by alpha / rank."""
    targets: list[str] | None = None
    """The names of the layers to adapt. By default, every linear one but the output."""


@MODEL_REGISTRY.register("causal_lm")
class CausalLM(Model):
    """A language model from transformers, by hub name or folder. Code that comes with one is never run."""

    class Config(Model.Config):
        """Settings of `causal_lm`."""

        name: HubName = "HuggingFaceTB/SmolLM2-135M-Instruct"
        """A name on the Hugging Face hub, or a folder."""
        revision: str | None = None
        """The hub's branch, tag or commit."""
        chat_template: str | None = None
        """A Jinja template in place of the tokenizer's. With an empty one, or a tokenizer that has none,
        a prompt is plain text."""
        lora: LoraConfig | None = None
        """If set, only adapters are trained."""
        train_embeddings: bool = True
        """Whether full fine-tuning includes the embeddings and the output layer."""
        dtype: Literal["float32", "bfloat16"] = "float32"
        """The type of the model's weights. bfloat16 is for lora, whose adapters stay in float32."""

        @model_validator(mode="after")
        def _trains_in_float32(self) -> Self:
            if self.dtype != "float32" and self.lora is None:
                raise config_error("dtype", "would round small updates away. Set lora too, or use float32.")
            return self

    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.source = source = Pretrained(
            config.name, "policy.model.name", "language model", "llm", config.revision
        )
        model, self.tokenizer = source.network("AutoModelForCausalLM", config.dtype), source.tokenizer()
        if config.chat_template is not None:
            self.tokenizer.chat_template = config.chat_template or None
        for layer in (
            () if config.train_embeddings else (model.get_input_embeddings(), model.get_output_embeddings())
        ):
            layer.requires_grad_(False)
        self.model: Any = _with_adapters(model, config.lora) if config.lora else model
        # transformers is renaming this argument, model by model.
        is_renamed = "cache" in inspect.signature(self.plain.base_model.forward).parameters
        self._cache_name = "cache" if is_renamed else "past_key_values"
        # A model that also takes images keeps its language model's settings a level down.
        self._text_settings = self.plain.config.get_text_config()
        self._check_logits()
        self.most_tree_nodes = self._most_tree_nodes()

    @property
    def plain(self) -> Any:
        """The transformers model, with any adapters inside its layers."""
        return self.model.get_base_model() if self.config.lora else self.model

    def hidden_states(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Return the states [B, L, E] of tokens [B, L] that follow the cache, and the cache with them.

        `mask` is true on the real tokens, of the cache and these together.
        """
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        outputs = self.plain.base_model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            **{self._cache_name: cache},
        )
        return outputs.last_hidden_state, outputs["cache" if "cache" in outputs else "past_key_values"]

    def tree_states(self, tree: TokenTree) -> Tensor:
        """Return the states [N, E] of a tree that has at most `most_tree_nodes`."""
        mask = torch.where(tree.sees, 0.0, torch.finfo(torch.float32).min)
        return self.plain.base_model(
            input_ids=tree.ids[None],
            attention_mask=mask[None, None],
            position_ids=tree.sees.sum(1)[None] - 1,
            use_cache=False,
        ).last_hidden_state[0]

    def logits(self, states: Tensor) -> Tensor:
        """Map states [..., E] to logits [..., V] in float32."""
        logits, settings = self.plain.get_output_embeddings()(states).float(), self._text_settings
        scale = (getattr(settings, "logit_scale", None) or 1) / (
            getattr(settings, "logits_scaling", None) or 1
        )
        logits = logits if scale == 1 else logits * scale
        cap = getattr(settings, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    @torch.no_grad()
    def _check_logits(self) -> None:
        """A padded prompt and a step through the cache must give what the model's own forward pass does."""
        tokens, mask = torch.arange(4)[None], torch.tensor([[False, True, True, True]])
        expected, tolerance = (
            self.plain(tokens[:, 1:]).logits[:, -1],
            1e-3 if self.config.dtype == "float32" else 0.5,
        )
        try:
            cache = self.hidden_states(tokens[:, :3], mask[:, :3], None)[1]
            cache.reorder_cache(tokens[0, :1])
            found = self.logits(self.hidden_states(tokens[:, 3:], mask, cache)[0][:, -1])
            torch.testing.assert_close(found, expected.float(), rtol=tolerance, atol=tolerance)
        except Exception as error:
            raise UserError(
                f"{self.config.name} is a {type(self.plain).__name__}, whose cache or output layer dingen "
                "cannot follow. Choose a decoder-only transformer, such as Llama, Gemma or GPT-2."
            ) from error

    @torch.no_grad()
    def _most_tree_nodes(self) -> int:
        """Return 0 for a model in which one branch disturbs another, as through a convolution or ALiBi."""
        if self.config.dtype != "float32":
            # Its rounding would hide that.
            return 0
        tree = token_tree([[1, 0, 0, 0], [1, 2, 3]], MOST_NODES, torch.device("cpu"))
        assert tree is not None
        expected = self.plain.base_model(input_ids=torch.tensor([[1, 2, 3]])).last_hidden_state[0]
        try:
            torch.testing.assert_close(self.tree_states(tree)[tree.paths[1]], expected, rtol=1e-4, atol=1e-4)
        except Exception:
            return 0
        # These count along the nodes and not along a branch, so each has to span the whole tree.
        spans = ("max_position_embeddings", "sliding_window", "window_size", "attention_chunk_size")
        return min(MOST_NODES, *(getattr(self._text_settings, span, None) or MOST_NODES for span in spans))

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Return each prompt's tokens, up to where the response is to begin."""
        texts = [self._text(prompt) + prompt.prefill for prompt in prompts]
        # A chat template writes its own special tokens.
        return self.tokenizer(texts, add_special_tokens=not self.tokenizer.chat_template, verbose=False)[
            "input_ids"
        ]

    def _text(self, prompt: Prompt) -> str:
        turns = [*prompt.earlier_turns, {"role": "user", "content": prompt.text}]
        if not self.tokenizer.chat_template:
            return "\n\n".join(turn["content"] for turn in turns)
        try:
            return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        except Exception as error:
            raise UserError(
                f"The chat template fails on {prompt}: {error}. "
                "Correct its turns or policy.model.chat_template."
            ) from error

    def stop_tokens(self, further: Sequence[str]) -> list[int]:
        """Return the ids that end a response: the model's own, and those of these texts."""
        ends = self.plain.generation_config.eos_token_id
        found = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        for text in further:
            if len(ids := self.tokenizer(text, add_special_tokens=False)["input_ids"]) != 1:
                raise UserError(f"policy.stop has {text!r}, which is {len(ids)} tokens. List single tokens.")
            found.add(ids[0])
        return sorted(found)

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Be the pre-trained model for a while."""
        with self.model.disable_adapter():
            yield

    def save_pretrained(self, folder: Path) -> None:
        """Write the model, with any adapters merged into it, and the tokenizer."""
        model = copy.deepcopy(self.model).merge_and_unload() if self.config.lora else self.model
        with quiet(import_extra("transformers", "llm", "A language model")):
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)


def _with_adapters(model: Any, lora: LoraConfig) -> Any:
    peft = import_extra("peft", "llm", "policy.model.lora")
    settings = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets or "all-linear"
    )
    try:
        return peft.get_peft_model(model, settings).eval()
    except ValueError as error:
        raise UserError(
            f"policy.model.lora.targets: {str(error).partition('. ')[0]}. Name linear layers."
        ) from error
