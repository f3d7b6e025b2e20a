"""Embedders, which turn prompts into a denoiser's condition: their base class, and two with no network."""

import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dingen.config.base import AbsolutePath, Component
from dingen.errors import UserError, suggest
from dingen.models.pretrained import Probe
from dingen.prompts import plain_text
from dingen.registry import EMBEDDER_REGISTRY
from dingen.utils.cache import digest_of
from dingen.utils.text import printable


class Embedded(NamedTuple):
    """B prompts. Every batch of an embedder has the same length L."""

    tokens: Tensor
    """[B, L, D]"""
    mask: Tensor
    """[B, L], true on real tokens."""
    pooled: Tensor
    """[B, P]. P is 0 if the embedder has no pooled vector."""

    def rows(self, chosen: Tensor) -> "Embedded":
        """Return these prompts."""
        return Embedded(*(field[chosen] for field in self))

    def or_else(self, kept: Tensor, null: "Embedded") -> "Embedded":
        """Return it with the one prompt of `null` wherever `kept` [B] is false."""
        pairs = zip(self, null, strict=True)
        return Embedded(*(rows.where(kept.view(-1, *[1] * (rows.dim() - 1)), blank) for rows, blank in pairs))


class Embedder(nn.Module, Component):
    """Embeds prompts, and is never trained. It is built as `cls(config, classes)`.

    The null condition, which guidance contrasts with, is what it gives for the empty prompt.
    """

    kind = "embedder"
    cache_key: list[Any] | None = None
    """If its outputs are worth caching: all that they depend on besides the prompt."""

    def __init__(self, config: Component.Config, classes: Sequence[str]) -> None:
        super().__init__()
        self.config = config

    def check(self, texts: Sequence[str]) -> None:
        """Raise UserError, before any work, for a prompt that it cannot embed."""

    def forward(self, texts: Sequence[str]) -> Embedded:
        """Embed the prompts."""
        raise self.not_written("forward")


@EMBEDDER_REGISTRY.register("label")
class LabelEmbedder(Embedder):
    """A class's name as one one-hot token. The empty prompt is a class of its own."""

    def __init__(self, config: Embedder.Config, classes: Sequence[str]) -> None:
        super().__init__(config, classes)
        self._ids = {name: index for index, name in enumerate([*classes, ""])}
        self.probe = Probe(
            [torch.tensor([*bytes.fromhex(digest_of(list(classes)))])],
            "The classes are not those that the checkpoint was trained on. Use its dataset, with the same "
            "dataset.caption and dataset.class_names.",
        )

    def check(self, texts: Sequence[str]) -> None:
        """Refuse what is no class."""
        for text in (text for text in texts if text not in self._ids):
            classes = [printable(name) for name in self._ids if name]
            fix = suggest(text, classes) if classes else "For captions, train with policy.embedder.type=t5."
            raise UserError(f"The prompt '{printable(text):.80}' is no class of the training images. {fix}")

    def forward(self, texts: Sequence[str]) -> Embedded:
        """The pooled vector is the token again."""
        self.check(texts)
        hot = nn.functional.one_hot(torch.tensor([self._ids[text] for text in texts]), len(self._ids)).float()
        return Embedded(hot[:, None], torch.ones(len(texts), 1, dtype=torch.bool), hot)


@EMBEDDER_REGISTRY.register("precomputed")
class PrecomputedEmbedder(Embedder):
    """Looks each prompt up in a file of embeddings."""

    class Config(Embedder.Config):
        """Settings of `precomputed`."""

        path: AbsolutePath
        """An .npz file of `texts` [N], `tokens` [N, L, D], and optionally `mask` [N, L] and `pooled` [N, P].
        One of the texts is empty, and gives the null condition."""

    config: Config

    def __init__(self, config: Config, classes: Sequence[str]) -> None:
        super().__init__(config, classes)
        try:
            texts, self._stored = _read_embeddings(config.path)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(
                f"Cannot read the embeddings {config.path}: {getattr(error, 'strerror', None) or error}. See "
                "`dingen -q embedder precomputed` for what the file holds."
            ) from error
        self._ids = {plain_text(text): index for index, text in enumerate(texts)}
        self.check([""])
        refusal = (
            f"{config.path} is not from the checkpoint's encoder. Set policy.embedder.path to a file that is."
        )
        self.probe = Probe([self([""]).tokens[:, 0]], refusal)

    def check(self, texts: Sequence[str]) -> None:
        """Refuse a prompt that the file lacks."""
        for text in (text for text in texts if text not in self._ids):
            which = f"'{printable(text):.80}'" if text else "the empty prompt, which is the null condition"
            raise UserError(f"{self.config.path} has no embedding of {which}. Add it.")

    def forward(self, texts: Sequence[str]) -> Embedded:
        """Look the prompts up."""
        self.check(texts)
        tokens, mask, pooled = self._stored.rows(torch.tensor([self._ids[text] for text in texts]))
        return Embedded(tokens.float(), mask, pooled.float())


def _read_embeddings(path: str) -> tuple[list[str], Embedded]:
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is no .npz file")
    with np.load(path, allow_pickle=False) as file:
        if "texts" not in file or "tokens" not in file:
            raise ValueError("it lacks `texts` or `tokens`")
        texts, tokens = file["texts"].astype(str), file["tokens"]
        mask = file.get("mask", np.ones(tokens.shape[:2])).astype(bool)
        pooled = file.get("pooled", np.zeros((len(tokens), 0)))
    if (tokens.ndim, pooled.ndim, mask.shape) != (3, 2, tokens.shape[:2]) or not (
        texts.shape == tokens.shape[:1] == pooled.shape[:1]
    ):
        raise ValueError(
            f"the shapes {texts.shape}, {tokens.shape}, {mask.shape} and {pooled.shape} do not fit"
        )
    if not (np.isfinite(tokens).all() and np.isfinite(pooled).all()):
        raise ValueError("it holds NaN or infinity")
    return texts.tolist(), Embedded(*map(torch.from_numpy, (tokens, mask, pooled)))
