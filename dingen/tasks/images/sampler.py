"""An image generator's batches, with latents and text embeddings computed once."""

import numpy as np
import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.models.images.autoencoders import RAE
from dingen.models.images.embedders import Embedded
from dingen.policies.generative.image_generator import ImageGenerator
from dingen.tasks.images.store import Images
from dingen.utils.cache import cached_rows, digest_of

_ENCODED_AT_ONCE = 64
_MOST_FOR_STATISTICS = 4096


class ImageSampler:
    """Draws images evenly."""

    def __init__(self, policy: ImageGenerator, images: Images, fit_statistics: bool) -> None:
        self._policy, self._images = policy, images
        self._latents: np.ndarray | None = None
        self._embeddings: list[np.ndarray] = []
        if isinstance(rae := policy.autoencoder, RAE):
            if policy.config.cache:
                rows, self._places = np.unique(images.rows, return_inverse=True)
                key = [rae.cache_key, images.pixels_digest, digest_of(rows)]
                self._latents = cached_rows(
                    "latents",
                    key,
                    len(rows),
                    lambda piece: self._encoded(images.pixels[rows[piece]]),
                    _ENCODED_AT_ONCE,
                )
            if fit_statistics:
                rae.fit(torch.from_numpy(self._some_latents()))
        if policy.config.cache and policy.embedder.cache_key is not None:
            self._embeddings = self._cached_embeddings()

    def _encoded(self, pixels: np.ndarray) -> np.ndarray:
        return self._policy.encode(self._on_device(pixels)).cpu().numpy()

    def _some_latents(self) -> np.ndarray:
        chosen = np.sort(np.random.default_rng(0).permutation(len(self._images))[:_MOST_FOR_STATISTICS])
        if self._latents is not None:
            return self._latents[self._places[chosen]]
        pieces = np.split(chosen, range(_ENCODED_AT_ONCE, len(chosen), _ENCODED_AT_ONCE))
        return np.concatenate([self._encoded(self._images[piece]) for piece in pieces])

    def _cached_embeddings(self) -> list[np.ndarray]:
        """The three parts are one record for each text, so that they are computed and stored together."""
        texts = self._images.texts

        def records(piece: slice) -> np.ndarray:
            parts = {
                name: part.cpu().numpy() for name, part in self._policy.embed(texts[piece])._asdict().items()
            }
            rows = np.empty(
                len(texts[piece]), [(name, part.dtype, part.shape[1:]) for name, part in parts.items()]
            )
            for name, part in parts.items():
                rows[name] = part
            return rows

        key = [self._policy.embedder.cache_key, digest_of(texts)]
        stored = cached_rows("embeddings", key, len(texts), records, _ENCODED_AT_ONCE)
        return [stored[name] for name in Embedded._fields]

    def _on_device(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(rows)).to(self._policy.device, non_blocking=True)

    def __call__(self, size: int) -> Batch:
        """Draw a batch."""
        images = self._images
        chosen = torch.randint(len(images), (size,)).numpy()
        batch, ids = {"pixels": self._on_device(images[chosen])}, images.text_ids[chosen]
        if self._latents is not None:
            batch["latents"] = self._on_device(self._latents[self._places[chosen]])
        if self._embeddings:
            return batch | Embedded(*(self._on_device(part[ids]) for part in self._embeddings))._asdict()
        return batch | self._policy.embed([images.texts[text_id] for text_id in ids])._asdict()
