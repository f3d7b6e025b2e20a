"""Classifiers that judge generated images: a small one trained on the real ones, or a pre-trained one."""

import logging
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from dingen.errors import UserError, nearest
from dingen.models.images.convolutions import convolutions
from dingen.models.images.vision import FrozenVision
from dingen.models.pretrained import Pretrained
from dingen.tasks.images.store import Images
from dingen.utils.cache import cached
from dingen.utils.progress import progress_bar
from dingen.utils.seeds import derive_seed
from dingen.utils.text import printable

_FEATURES = 64
_BATCH = 128
_EPOCHS = 30
_LEAST_STEPS, _MOST_STEPS = 100, 2000
_PEAK_RATE = 3e-3

_log = logging.getLogger(__name__)


class SmallClassifier(nn.Module):
    """Maps images in [0, 1] to logits, by way of `features`."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        layers, _ = convolutions(shape)
        size = layers(torch.zeros(1, *shape)).numel()
        self.features = nn.Sequential(layers, nn.Flatten(), nn.Linear(size, _FEATURES), nn.GELU())
        self.output = nn.Linear(_FEATURES, classes)

    def forward(self, images: Tensor) -> Tensor:
        """Map [B, C, H, W] to [B, classes]."""
        return self.output(self.features(images))


def trained_classifier(images: Images, purpose: str, device: torch.device) -> SmallClassifier:
    """Return one that has learned these images. It is cached, and the same for every seed of a run.

    Each `purpose` has its own, so that the one that scores a run is not the one that rewards it.
    """
    seed = derive_seed(0, purpose)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = SmallClassifier(images.pixels.shape[1:], len(images.classes)).to(device)

    def write(path: Path) -> None:
        _log.info("Training a classifier on the real images, for the %s. It is cached.", purpose)
        _fit(network, images, torch.Generator().manual_seed(seed), device)
        path.write_bytes(safetensors.torch.save(network.state_dict()))

    key = [images.digest, seed, str(network), _EPOCHS, _MOST_STEPS]
    network.load_state_dict(cached("classifiers", key, write, safetensors.torch.load_file))
    return network.requires_grad_(False).eval()


@torch.enable_grad()
def _fit(network: nn.Module, images: Images, generator: torch.Generator, device: torch.device) -> None:
    """This is an instrument and no run, so it keeps clear of the learner and the run's settings."""
    steps = min(max(_EPOCHS * len(images) // _BATCH, _LEAST_STEPS), _MOST_STEPS)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _PEAK_RATE, total_steps=steps)
    with progress_bar("Classifier", steps) as bar:
        for chosen in torch.randint(len(images), (steps, _BATCH), generator=generator).numpy():
            pixels = torch.from_numpy(images[chosen]).to(device)
            labels = torch.from_numpy(images.text_ids[chosen]).to(device)
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(pixels / 255), labels).backward()
            optimiser.step()
            schedule.step()
            bar.update()


class PretrainedClassifier(FrozenVision):
    """An image classifier from transformers."""

    def __init__(self, name: str, key: str) -> None:
        super().__init__(Pretrained(name, key, "image classifier"), "AutoModelForImageClassification")
        self._name = name

    def forward(self, images: Tensor) -> Tensor:
        """Map [B, C, H, W] to its own classes' logits."""
        return self.outputs(images).logits

    def ids_of(self, names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
        """Find each name among its labels. Failing that, as many `classes` as it has go by their order."""
        labels = self.network.config.id2label
        known = {
            word.strip().lower(): int(index)
            for index, label in labels.items()
            for word in (*label.split(","), label)
        }
        if (unknown := next((name for name in names if name.lower() not in known), None)) is None:
            return {name: known[name.lower()] for name in names}
        if len(classes) == len(labels) and set(names) <= set(classes):
            return {name: index for index, name in enumerate(classes)}
        match = nearest(unknown.lower(), known)
        fix = (
            f"Did you mean '{printable(match)}'?" if match else "Use its labels, or leave the classifier out."
        )
        raise UserError(f"The classifier {self._name} has no class '{printable(unknown):.80}'. {fix}")
