"""The `causal_lm` model: a Hugging Face language model with its tokenizer."""

import copy
import inspect
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from dingen.config.base import Section, config_error
from dingen.errors import UserError
from dingen.models.base import Model
from dingen.models.language.adapters import has_adapters, load_merged, merged
from dingen.models.language.token_tree import MOST_NODES, TokenTree, token_tree
from dingen.models.pretrained import HubName, Pretrained, quiet
from dingen.prompts import Prompt
from dingen.registry import MODEL_REGISTRY
from dingen.utils.extras import import_extra

_log = logging.getLogger(__name__)


class LoraConfig(Section):
    """Low-rank adapters (Hu et al., 2022), through peft."""

    rank: int = Field(16, ge=1)
    """The rank r of each adapter. Higher can learn more, and takes more memory."""
    alpha: float = Field(32.0, gt=0)
    """An adapter's output is multiplied by α / r."""
    targets: list[str] | None = None
    """The names of the layers to adapt. By default, every linear one but the output."""


@MODEL_REGISTRY.register("causal_lm")
class CausalLM(Model):
    """A language model from transformers, by hub name or folder. Code that comes with one is never run."""

    class Config(Model.Config):
        """Settings of `causal_lm`."""

        name: HubName = "HuggingFaceTB/SmolLM2-135M-Instruct"
        """A name on the Hugging Face hub, or a folder. Any PEFT adapters there are merged in first."""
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
        if has_adapters(source):
            model, with_tokenizer = load_merged(source)
            if config.dtype != "float32":
                _log.warning(
                    "%s is held in float32, since policy.model.dtype=%s would round its adapters away.",
                    config.name,
                    config.dtype,
                )
        else:
            model, with_tokenizer = source.network("AutoModelForCausalLM", config.dtype), source
        self.tokenizer, self._is_precise = with_tokenizer.tokenizer(), model.dtype == torch.float32
        if config.chat_template is not None:
            self.tokenizer.chat_template = config.chat_template or None
        if not config.train_embeddings:
            model.get_input_embeddings().requires_grad_(False)
            model.get_output_embeddings().requires_grad_(False)
        self.model: Any = _with_adapters(model, config.lora) if config.lora else model
        # transformers is renaming this argument, model by model.
        is_renamed = "cache" in inspect.signature(self.plain.base_model.forward).parameters
        self._cache_name = "cache" if is_renamed else "past_key_values"
        # A model that also takes images keeps its language model's settings a level down.
        self._text_settings = self.plain.config.get_text_config()
        self.most_tokens: int | None = getattr(self._text_settings, "max_position_embeddings", None)
        self._switches = _rope_switches(self._text_settings)
        self._check_logits()
        self.most_tree_nodes = self._most_tree_nodes()
        self.samples_through_cache = self._samples_through_cache()
        self.trains_through_cache = self.samples_through_cache and self._trains_through_cache()

    def check_sharding(self) -> None:
        """Raise UserError if ranks could not be held to the same passes through it."""
        if self._switches or not self._layers():
            cause = (
                "its LongRoPE takes a pass for each kind of length"
                if self._switches
                else "it has no list of layers"
            )
            raise UserError(f"pipeline.shard does not suit {self.config.name}: {cause}. Set it to false.")

    def blocks_to_shard(self) -> list[nn.Module]:
        """Return its layers. From now on it scores in one pass, whatever the responses have in common."""
        self.most_tree_nodes, self.trains_through_cache = 0, False
        return self._layers()

    def _layers(self) -> list[nn.Module]:
        count = getattr(self._text_settings, "num_hidden_layers", None)
        decoder = getattr(self.plain.base_model, "language_model", self.plain.base_model)
        lists = (module for module in decoder.modules() if isinstance(module, nn.ModuleList))
        return next((list(layers) for layers in lists if len(layers) == count), [])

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

    def plain_states(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return the states [B, L, E] of whole sequences, padded on the right, with no cache."""
        return self.plain.base_model(input_ids=tokens, attention_mask=mask, use_cache=False).last_hidden_state

    def regime(self, length: int) -> int:
        """Return 0, unless the model encodes all positions differently once a pass is so long (LongRoPE).

        Sequences of different regimes can share neither a pass nor a cache.
        """
        return sum(length > switch for switch in self._switches)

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
        multiplier, divisor = (getattr(settings, key, None) or 1 for key in ("logit_scale", "logits_scaling"))
        logits = logits if multiplier == divisor else logits * (multiplier / divisor)
        cap = getattr(settings, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    @torch.no_grad()
    def _check_logits(self) -> None:
        """A padded prompt and a step through the cache must give what the model's own forward pass does."""
        tokens, mask = torch.arange(4)[None], torch.tensor([[False, True, True, True]])
        expected, tolerance = self.plain(tokens[:, 1:]).logits[:, -1], 1e-3 if self._is_precise else 0.5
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

    def _branched_states(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the states of three continuations of two prompts, and those that a plain pass gives.

        They go through the cache, `step` tokens at a time.
        """
        prompts, owners = torch.tensor([[1, 2], [3, 1]]), torch.tensor([1, 0, 1])
        whole = torch.cat([prompts[owners], torch.tensor([[2, 3], [3, 1], [1, 2]])], dim=1)
        mask, found = torch.ones_like(whole, dtype=torch.bool), []
        cache = self.hidden_states(prompts, mask[:2, :2], None)[1]
        cache.reorder_cache(owners)
        for end in range(2 + step, 5, step):
            states, cache = self.hidden_states(whole[:, end - step : end], mask[:, :end], cache)
            found.append(states)
        return torch.cat(found, dim=1).float(), self.plain_states(whole, mask)[:, 2:].float()

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        return bool((found - expected).norm() <= (1e-3 if self._is_precise else 0.1) * expected.norm())

    @torch.no_grad()
    def _samples_through_cache(self) -> bool:
        """Tell whether all of the cache follows its rows when responses branch."""
        try:
            return self._agree(*self._branched_states(1))
        except Exception:
            return False

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _trains_through_cache(self) -> bool:
        """Tell whether the gradient is the plain one. A cache that is overwritten or detached spoils it."""
        cache = self.hidden_states(torch.tensor([[1, 2]]), torch.tensor([[True, True]]), None)[1]
        if any(hasattr(part, "recurrent_states") for part in (cache, *getattr(cache, "layers", ()))):
            # Such layers take other kernels on a GPU, and bfloat16 hides their faults from the check below.
            return False
        # This one gradient passes every layer, and spares the memory of the weights' own.
        embedding = self.plain.get_input_embeddings()
        shift = torch.zeros_like(embedding.weight[0], requires_grad=True)
        with embedding.register_forward_hook(lambda layer, tokens, vectors: vectors + shift):
            try:
                states = self._branched_states(2)
                gradients = [torch.autograd.grad(rows[..., 0].sum(), shift)[0] for rows in states]
            except Exception:
                return False
        return self._agree(*states) and self._agree(*gradients)

    @torch.no_grad()
    def _most_tree_nodes(self) -> int:
        """Return 0 for a model in which one branch disturbs another, as through a convolution or ALiBi."""
        if not self._is_precise:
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
        encoded = self.tokenizer(texts, add_special_tokens=not self.tokenizer.chat_template, verbose=False)
        return encoded["input_ids"]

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

    def without_adapters(self) -> AbstractContextManager[None]:
        """Be the pre-trained model for a while."""
        return self.model.disable_adapter()

    def save_pretrained(self, folder: Path, stop_tokens: list[int], **generation: Any) -> None:
        """Write the model with any adapters merged, its tokenizer, and settings for greedy `generate`."""
        transformers = import_extra("transformers", "llm", "A language model")
        model = merged(copy.deepcopy(self.model), self.config.name) if self.config.lora else self.model
        # A batch of prompts is continued rightly only if it is padded on the left.
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        # The model's own penalties and sampling settings are left out, as they were in training.
        settings = transformers.GenerationConfig(
            bos_token_id=model.generation_config.bos_token_id,
            eos_token_id=stop_tokens or None,
            pad_token_id=tokenizer.pad_token_id,
            do_sample=False,
            **generation,
        )
        with quiet(transformers):
            original, model.generation_config = model.generation_config, settings
            try:
                model.save_pretrained(folder)
            finally:
                model.generation_config = original
            tokenizer.save_pretrained(folder)


def _rope_switches(settings: Any) -> set[int]:
    rope = getattr(settings, "rope_parameters", None) or {}
    # There is one set of parameters, or one for each type of layer.
    return {
        entry["original_max_position_embeddings"]
        for entry in (rope, *rope.values())
        if isinstance(entry, dict) and entry.get("rope_type") == "longrope"
    }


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
