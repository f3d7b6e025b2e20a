"""The path from an observation with images to features: standardised vectors, then each camera's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dingen.envs.camera_rows import columns_of
from dingen.envs.cameras import as_planes
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.encoders.base import ImageEncoder
from dingen.models.observations import ObservationEncoder
from dingen.registry import ENCODER_REGISTRY


def shifted(images: Tensor, offsets: Tensor) -> Tensor:
    """Crop images [B, H, W, C] from `offsets` [B, 2] of rows and columns on. Edges are repeated."""
    count, height, width, _ = images.shape
    samples, rows, columns = (torch.arange(size, device=images.device) for size in (count, height, width))
    rows = (rows + offsets[:, :1]).clamp(0, height - 1) + height * samples[:, None]
    places = width * rows[:, :, None] + (columns + offsets[:, 1:]).clamp(0, width - 1)[:, None]
    return images.flatten(0, 2).index_select(0, places.flatten()).view(images.shape)


class CameraObservations(ObservationEncoder):
    """Gives each camera an encoder of its own. The statistics are those of the other parts alone."""

    vector_columns: Tensor
    exemptions: dict[str, str]

    def __init__(self, spec: Spec, config: ImageEncoder.Config) -> None:
        super().__init__(spec.without_images())
        self._layout, self._shift = spec.layout, config.random_shift
        self._planes = {name: as_planes(spec.layout.shapes[name]) for name in spec.cameras}
        self.register_buffer("vector_columns", torch.tensor(spec.layout.vector_columns), persistent=False)
        self.encoders = nn.ModuleList(
            ENCODER_REGISTRY.build(config, (planes * channels, height, width))
            for planes, height, width, channels in self._planes.values()
        )
        self.exemptions = dict(self.encoders[0].exemptions)  # type: ignore[arg-type]
        self._remembered: list[tuple[Tensor, Tensor]] | None = None

    def fit(self, rows: Any) -> None:
        """Take the statistics of whole observations, or of what `measured` gave."""
        if rows.shape[1:] == self._layout.shape:
            rows = columns_of(rows, self._layout.vector_columns)
        super().fit(rows)

    def measured(self, observations: Tensor) -> Tensor:
        """Leave the images out."""
        return super().measured(self._flat(observations)[..., self.vector_columns])

    def features(self, observations: Tensor) -> Tensor:
        """Return [..., S] for raw observations [..., *shape]."""
        for seen, features in self._remembered or ():
            if seen is observations:
                return features
        features = self(observations)
        if self._remembered is not None:
            self._remembered.append((observations, features))
        return features

    def forward(self, raw: Tensor) -> Tensor:
        """Standardise the vectors, and encode the images."""
        flat = self._flat(raw)
        parts = [super().forward(flat[..., self.vector_columns])] if len(self.vector_columns) else []
        for name, encoder in zip(self._planes, self.encoders, strict=True):
            features = encoder(self._images(flat[..., self._layout.columns[name]], name))
            parts.append(features.to(flat.dtype).reshape(*flat.shape[:-1], -1))
        return torch.cat(parts, -1)

    @contextmanager
    def encoding_once(self) -> Iterator[None]:
        """Let an actor and a critic share one pass over the same tensor, which must not change meanwhile."""
        self._remembered = []
        try:
            yield
        finally:
            self._remembered = None

    def _flat(self, observations: Tensor) -> Tensor:
        if observations.shape[-len(shape := self._layout.shape) :] != shape:
            raise UserError(
                f"The policy was given observations of shape {list(observations.shape)}, but each should be "
                f"{list(shape)}. Act through policy.act, which shrinks larger images, or train with a higher "
                "policy.image_encoder.image_size."
            )
        return observations.flatten(-len(shape))

    def _images(self, pixels: Tensor, camera: str) -> Tensor:
        """Return [all samples, C, H, W], with the channels last in memory, which suits convolutions."""
        planes, height, width, channels = self._planes[camera]
        images = (pixels / 255).reshape(-1, planes, height, width, channels).permute(0, 2, 3, 1, 4).flatten(3)
        if self.training and pixels.dim() > 1 and (reach := round(self._shift * min(height, width))):
            # The steps of one sample move together, so that the motion between them is kept.
            offsets = torch.randint(-reach, reach + 1, (len(pixels), 2), device=pixels.device)
            images = shifted(images, offsets.repeat_interleave(len(images) // len(pixels), 0))
        return images.permute(0, 3, 1, 2)
