"""Embedders that run a frozen text encoder from transformers: T5, SD3's three, and Qwen."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from dingen.errors import UserError
from dingen.models.images.embedders import Embedded, Embedder
from dingen.models.pretrained import Frozen, HubName, Pretrained
from dingen.registry import EMBEDDER_REGISTRY
from dingen.utils.text import printable

_STAND_IN = "\x00prompt\x00"

_log = logging.getLogger(__name__)


class TextEncoder(Frozen):
    """A frozen network with its tokenizer. Texts are cut or padded, on the right, to one length."""

    def __init__(self, source: Pretrained, class_name: str, length: int, dtype: str) -> None:
        network = source.network(class_name, dtype)
        # Of a vision-language model, only the language model is wanted.
        super().__init__(getattr(network, "language_model", network), source)
        self.length = length
        subfolder = source.subfolder.replace("text_encoder", "tokenizer")
        self.tokenizer = source._replace(subfolder=subfolder).tokenizer()

    def ids(self, texts: Sequence[str], **options: Any) -> list[list[int]]:
        """Tokenise."""
        return self.tokenizer(list(texts), verbose=False, **options)["input_ids"]

    def run(self, rows: Sequence[list[int]], masked: bool = True, **options: Any) -> tuple[Any, Tensor]:
        """Return the network's outputs for these ids, and the mask of the real ones."""
        padded_rows = [row + [-1] * (self.length - len(row)) for row in rows]
        ids = torch.tensor(padded_rows, device=self.network.device)
        mask, padded = ids >= 0, ids.masked_fill(ids < 0, self.tokenizer.pad_token_id or 0)
        return self.network(input_ids=padded, attention_mask=mask if masked else None, **options), mask

    def encode(self, texts: Sequence[str], **options: Any) -> tuple[Any, Tensor]:
        """Tokenise and `run`."""
        return self.run(self.ids(texts, truncation=True, max_length=self.length), **options)

    def fingerprint(self) -> tuple[Any, ...]:
        """Return all that its outputs depend on: the weights and the tokenizer's rules."""
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is not None:
            # A tokenizer keeps the truncation of its last call among its rules.
            backend.no_truncation()
            backend.no_padding()
        rules = self.tokenizer.get_vocab() if backend is None else backend.to_str()
        return self.digest, rules, self.tokenizer.pad_token_id, self.tokenizer.chat_template


class TextEmbedder(Embedder):
    """The base class of the three."""

    class Config(Embedder.Config):
        """Settings of every text embedder."""

        name: HubName
        revision: str | None = None
        """The hub's branch, tag or commit."""
        max_tokens: int = Field(64, ge=2)
        """The length that each prompt is padded or cut to."""
        dtype: Literal["float32", "bfloat16"] = "float32"
        """The type of the encoder's weights."""

    config: Config
    encoder: TextEncoder

    def _load(self, class_name: str, length: int, subfolder: str = "") -> TextEncoder:
        config = self.config
        source = Pretrained(
            config.name, "policy.embedder.name", "text encoder", "images", config.revision, subfolder
        )
        return TextEncoder(source, class_name, length, config.dtype)

    @property
    def cache_key(self) -> list[Any]:  # type: ignore[override]
        """The settings, the weights and the tokenizers."""
        encoders = (child for child in self.children() if isinstance(child, TextEncoder))
        return [self.config.model_dump(mode="json"), *(encoder.fingerprint() for encoder in encoders)]

    def check(self, texts: Sequence[str]) -> None:
        """Warn of prompts that will be cut."""
        rows = zip(texts, self.encoder.ids(texts), strict=True)
        if long := [text for text, ids in rows if len(ids) > self.config.max_tokens]:
            _log.warning(
                "%d prompts, such as '%.60s', are cut to policy.embedder.max_tokens, which is %d.",
                len(long),
                printable(long[0]),
                self.config.max_tokens,
            )


def _embedded(tokens: Tensor, mask: Tensor, pooled: Tensor | None = None) -> Embedded:
    pooled = tokens[:, 0, :0] if pooled is None else pooled
    return Embedded(tokens.float() * mask[..., None], mask, pooled.float())


@EMBEDDER_REGISTRY.register("t5")
class T5Embedder(TextEmbedder):
    """The last states of T5's encoder. It has no pooled vector."""

    class Config(TextEmbedder.Config):
        """Settings of `t5`."""

        name: HubName = "google-t5/t5-small"
        """A T5 model's name on the Hugging Face hub, or its folder."""

    def __init__(self, config: Config, classes: Sequence[str]) -> None:
        super().__init__(config, classes)
        self.encoder = self._load("T5EncoderModel", config.max_tokens)

    def forward(self, texts: Sequence[str]) -> Embedded:
        """Embed the prompts."""
        outputs, mask = self.encoder.encode(texts)
        return _embedded(outputs.last_hidden_state, mask)


@EMBEDDER_REGISTRY.register("sd3")
class SD3Embedder(TextEmbedder):
    """Two CLIP encoders side by side, and then T5, as in Stable Diffusion 3 (Esser et al., 2024)."""

    class Config(TextEmbedder.Config):
        """Settings of `sd3`."""

        name: HubName = "stabilityai/stable-diffusion-3.5-medium"
        """A hub name or a folder, with the subfolders text_encoder and tokenizer, and their _2 and _3."""
        max_tokens: int = Field(128, ge=2)
        """T5's tokens. CLIP's come before them, and are as many as it was trained with."""

    def __init__(self, config: Config, classes: Sequence[str]) -> None:
        super().__init__(config, classes)
        self.small_clip = self._load("CLIPTextModelWithProjection", 0, "text_encoder")
        self.large_clip = self._load("CLIPTextModelWithProjection", 0, "text_encoder_2")
        self.encoder = self._load("T5EncoderModel", config.max_tokens, "text_encoder_3")
        clips = self.small_clip.network.config, self.large_clip.network.config
        self.small_clip.length = self.large_clip.length = min(clip.max_position_embeddings for clip in clips)
        self._spare_width = self.encoder.network.config.d_model - sum(clip.hidden_size for clip in clips)
        if self._spare_width < 0:
            raise UserError(
                f"In {config.name}, the CLIP encoders together are wider than T5. Set policy.embedder.name "
                "to a model laid out as Stable Diffusion 3 is."
            )

    def forward(self, texts: Sequence[str]) -> Embedded:
        """CLIP gives its states before the last layer, and its projected vectors are the pooled one."""
        small, small_mask = self.small_clip.encode(texts, masked=False, output_hidden_states=True)
        large, large_mask = self.large_clip.encode(texts, masked=False, output_hidden_states=True)
        clip = torch.cat([small.hidden_states[-2], large.hidden_states[-2]], dim=-1)
        t5, t5_mask = self.encoder.encode(texts)
        return _embedded(
            torch.cat([functional.pad(clip, (0, self._spare_width)), t5.last_hidden_state], dim=1),
            torch.cat([small_mask | large_mask, t5_mask], dim=1),
            torch.cat([small.text_embeds, large.text_embeds], dim=-1),
        )


@EMBEDDER_REGISTRY.register("qwen")
class QwenEmbedder(TextEmbedder):
    """A chat model's last states on the prompt and what follows it in the chat. It has no pooled vector."""

    class Config(TextEmbedder.Config):
        """Settings of `qwen`."""

        name: HubName = "Qwen/Qwen3-VL-2B-Instruct"
        """A chat model's name on the Hugging Face hub, or its folder."""
        system: str = "Say what the image shows: its objects, their look and number, and where they are."
        """The system turn. Its tokens are dropped from the output."""

    config: Config

    def __init__(self, config: Config, classes: Sequence[str]) -> None:
        super().__init__(config, classes)
        self.encoder = self._load("AutoModel", 0)
        if not self.encoder.tokenizer.chat_template:
            raise UserError(f"{config.name} has no chat template. Set policy.embedder.name to a chat model.")
        turns = [{"role": "system", "content": config.system}, {"role": "user", "content": _STAND_IN}]
        chat = self.encoder.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        self._before, self._after = self.encoder.ids(chat.split(_STAND_IN), add_special_tokens=False)
        self.encoder.length = len(self._before) + config.max_tokens + len(self._after)

    def forward(self, texts: Sequence[str]) -> Embedded:
        """The template's start is tokenised apart, so that no token straddles the place where it is cut."""
        rows = self.encoder.ids(texts, add_special_tokens=False, split_special_tokens=True)
        outputs, mask = self.encoder.run(
            [self._before + row[: self.config.max_tokens] + self._after for row in rows], use_cache=False
        )
        return _embedded(outputs.last_hidden_state[:, len(self._before) :], mask[:, len(self._before) :])
