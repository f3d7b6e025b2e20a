"""The `images` evaluator: class accuracy, Fréchet distance, diversity and rewards of fresh samples."""

import base64
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from dingen.errors import UserError
from dingen.models.images.autoencoders import Pixels
from dingen.models.images.vision import FrozenVision
from dingen.models.pretrained import HubName, Pretrained
from dingen.policies.generative.image_policy import ImagePolicy
from dingen.prompts import Prompt, Responses
from dingen.registry import EVALUATOR_REGISTRY
from dingen.run.evaluation import Evaluation, Picture
from dingen.tasks.evaluator import Evaluator
from dingen.tasks.images.classifiers import PretrainedClassifier, SmallClassifier, trained_classifier
from dingen.tasks.images.store import Images
from dingen.tasks.images.task import ImageTask
from dingen.utils.pictures import as_image, grid_png
from dingen.utils.seeds import derive_seed

# For each measure, a value or a vector for each image.
Measured: TypeAlias = dict[str, Tensor]

_COLUMNS = 10
_PIXEL_FEATURE_SIDE = 16
_FEATURES, _ACCURACY = "features", "class accuracy"
# Identical images would have an infinite PSNR.
_LEAST_ERROR = 1e-10


@EVALUATOR_REGISTRY.register("images")
class ImageEvaluator(Evaluator):
    """Scores fresh samples by the rewards, else by class accuracy, else by minus the Fréchet distance."""

    class Config(Evaluator.Config):
        """Settings of `images`."""

        samples: int = Field(1000, ge=2)
        """Images to draw, spread evenly over the prompts. At most as many real ones are measured."""
        batch_size: int = Field(100, ge=2)
        """Images that are drawn together."""
        classifier: HubName | None = None
        """An image classifier's hub name or folder. By default a small one is trained on the real images."""
        features: HubName | None = None
        """The space of the Fréchet distance: classifier (the small one's last layer), pixels (at most 16 by
        16), or a vision model's hub name or folder. By default the first that there is."""
        shown: int = Field(10, ge=0)
        """Prompts whose samples the report and TensorBoard show."""

    config: Config
    family: ImageTask
    medium = "images"
    _classifier: torch.nn.Module | None = None
    _features: Callable[[Tensor], Tensor]

    def check(self, policy: ImagePolicy) -> None:
        """Get the classifier and the features, so that a failure comes before any training."""
        family, config, real = self.family, self.config, self.family.training_images
        self._device, classes = policy.device, real.classes if real else ()
        if not (real or family.rewards):
            raise UserError("There are neither real images nor env.rewards to score samples by. Add either.")
        if config.classifier:
            self._classifier = pretrained = PretrainedClassifier(config.classifier, "evaluator.classifier")
            asked = [prompt.answer or prompt.text for prompt in family.scored_prompts]
            self._ids = pretrained.to(policy.device).ids_of(classes or asked, classes)
        elif real and len(classes) > 1:
            self._classifier = trained_classifier(real, "score", policy.device)
            self._ids = {name: index for index, name in enumerate(classes)}
        small = self._classifier if isinstance(self._classifier, SmallClassifier) else None
        self._space = config.features or ("classifier" if small else "pixels")
        if self._space == "pixels":
            self._features = _coarse_pixels
        elif self._space != "classifier":
            source = Pretrained(self._space, "evaluator.features", "vision model")
            self._features = FrozenVision(source).to(policy.device).features
        elif small:
            self._features = small.features
        else:
            raise UserError(
                "evaluator.features is classifier, but none is trained. Set it to pixels or a model."
            )

    def evaluate(self, policy: ImagePolicy, seed: int) -> Evaluation:
        """Draw and measure the samples, or each rank's share of them."""
        config, prompts = self.config, self.family.scored_prompts
        asked = [prompts[index * len(prompts) // config.samples] for index in range(config.samples)]
        if 2 * len(prompts) > config.samples:
            # Diversity needs two samples of a prompt.
            asked = [asked[index - index % 2] for index in range(config.samples)]

        batches = self.world.map(
            lambda start: self._of_samples(policy, asked[start : start + config.batch_size], seed, start),
            range(0, len(asked), config.batch_size),
        )
        rows = {"samples": self._row(_joined(batches))}
        pictures = [self._samples_picture(policy, seed)] if config.shown else []
        if held_out := self.family.scored_images:
            rows["real"] = self._real_row
            if not isinstance(policy.autoencoder, Pixels):
                rows["reconstructions"] = self._row(self._of_real(held_out, policy))
                pictures += [self._reconstructions_picture(policy, held_out)] if config.shown else []
        of_samples = rows["samples"]
        score = next((of_samples[name] for name in ("reward", _ACCURACY) if name in of_samples), None)
        names = list(dict.fromkeys(name for row in rows.values() for name in row))
        return Evaluation(
            -of_samples[self._distance_name] if score is None else score,
            table=[{"images": kind} | {name: row.get(name) for name in names} for kind, row in rows.items()],
            pictures=pictures,
            measures=of_samples
            | {name: value for name, value in rows.get("reconstructions", {}).items() if name == "PSNR"},
        )

    def _of_samples(self, policy: ImagePolicy, prompts: list[Prompt], seed: int, start: int) -> Measured:
        texts = [prompt.text for prompt in prompts]
        seeds = [derive_seed(seed, start + at) for at in range(len(prompts))]
        images = policy.draw(texts, seeds)
        if not self._is_relative:
            return self._measured(images, prompts)
        # Within a group the mean win rate is always a half, so each meets the pre-trained model's image.
        rivals = policy.draw(texts, seeds, network=getattr(policy, "reference", None))
        pairs = list(torch.stack([images, rivals], dim=1).flatten(0, 1))
        rewards = self._rewards(
            Responses([prompt for prompt in prompts for _ in range(2)], pairs, group_size=2)
        )
        return self._measured(images, prompts) | {name: values[::2] for name, values in rewards.items()}

    @property
    def _is_relative(self) -> bool:
        return any(reward.is_relative for reward in self.family.rewards.values())

    def _rewards(self, batch: Responses) -> Measured:
        judgement = self.family.judge(batch)
        parts = judgement.parts if len(judgement.parts) > 1 else {}
        each = {"reward": judgement.rewards} | {f"reward/{name}": values for name, values in parts.items()}
        return {name: torch.from_numpy(values) for name, values in each.items()}

    def _measured(self, images: Tensor, prompts: list[Prompt]) -> Measured:
        is_judged = self.family.rewards and not self._is_relative
        found = self._rewards(Responses(prompts, list(images))) if is_judged else {}
        if self._classifier is not None:
            wanted = torch.tensor([self._ids[prompt.answer or prompt.text] for prompt in prompts])
            found[_ACCURACY] = self._classifier(images).argmax(1).cpu() == wanted
        found["diversity"] = pair_distances(images, [prompt.text for prompt in prompts])
        return found | ({_FEATURES: self._features(images).cpu()} if self.family.training_images else {})

    def _real_batches(self, images: Images) -> Iterator[tuple[Tensor, list[Prompt]]]:
        images = images.at_most(self.config.samples)
        # Shuffled within a class, since neighbouring files are often alike.
        order = np.lexsort((np.random.default_rng(0).random(len(images)), images.text_ids))
        for chosen in np.split(order, range(self.config.batch_size, len(order), self.config.batch_size)):
            texts = [images.texts[text_id] for text_id in images.text_ids[chosen]]
            prompts = [Prompt(text, text if images.has_classes else None) for text in texts]
            yield torch.from_numpy(images[chosen]).to(self._device) / 255, prompts

    def _of_real(self, images: Images, through: ImagePolicy | None = None) -> Measured:
        found = []
        for originals, prompts in self._real_batches(images):
            shown = originals if through is None else _reconstructed(through, originals)
            found.append(
                self._measured(shown, prompts) | ({"PSNR": psnr(shown, originals).cpu()} if through else {})
            )
        return _joined(found)

    @cached_property
    def _real_row(self) -> dict[str, float]:
        assert self.family.scored_images is not None
        return self._row(self._of_real(self.family.scored_images))

    @cached_property
    def _training_features(self) -> Tensor:
        assert self.family.training_images is not None
        return torch.cat(
            [self._features(batch).cpu() for batch, _ in self._real_batches(self.family.training_images)]
        )

    @property
    def _distance_name(self) -> str:
        return f"Fréchet ({self._space.rpartition('/')[2]})"

    def _row(self, measured: Measured) -> dict[str, float]:
        row = {
            name: float(values.double().mean())
            for name, values in measured.items()
            if name != _FEATURES and len(values)
        }
        if _FEATURES in measured:
            row[self._distance_name] = frechet_distance(measured[_FEATURES], self._training_features)
        return row

    def _samples_picture(self, policy: ImagePolicy, seed: int) -> Picture:
        texts = [prompt.text for prompt in self.family.scored_prompts[: self.config.shown]]
        # With no prompts to fill the rows, the one is repeated.
        texts = texts * min(self.config.shown, _COLUMNS // 2) if len(texts) == 1 else texts
        rows = [
            policy.draw([text] * _COLUMNS, [derive_seed(seed, "shown", row, at) for at in range(_COLUMNS)])
            for row, text in enumerate(texts)
        ]
        return _picture("Samples", rows, texts)

    def _reconstructions_picture(self, policy: ImagePolicy, images: Images) -> Picture:
        originals = torch.from_numpy(images.at_most(_COLUMNS)[:]).to(self._device) / 255
        return _picture(
            "Reconstructions", [originals, _reconstructed(policy, originals)], ["original", "decoded"]
        )


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the squared Fréchet distance between the Gaussians that fit two sets of features [N, D]."""
    first, second = first.double(), second.double()
    one, other = (
        (features - features.mean(0)) / max(len(features) - 1, 1) ** 0.5 for features in (first, second)
    )
    # With covariances R'R and S'S, the trace of the root of their product is the nuclear norm of RS'.
    roots = [torch.linalg.qr(centred, mode="r").R for centred in (one, other)]
    traces = one.square().sum() + other.square().sum() - 2 * torch.linalg.svdvals(roots[0] @ roots[1].T).sum()
    return max(float((first.mean(0) - second.mean(0)).square().sum() + traces), 0.0)


def psnr(images: Tensor, originals: Tensor) -> Tensor:
    """Return each image's peak signal-to-noise ratio [N] in decibels, for values in [0, 1]."""
    return -10 * (images - originals).square().flatten(1).mean(1).clamp(min=_LEAST_ERROR).log10()


def pair_distances(images: Tensor, texts: list[str]) -> Tensor:
    """Return the root mean squared difference of each image from the next, where both have one prompt."""
    alike = torch.tensor([one == other for one, other in pairwise(texts)], dtype=torch.bool)
    return images.diff(dim=0).square().flatten(1).mean(1).sqrt().cpu()[alike]


def _reconstructed(policy: ImagePolicy, images: Tensor) -> Tensor:
    return policy.autoencoder.decode(policy.autoencoder.encode(images)).clamp(0, 1)


def _coarse_pixels(images: Tensor) -> Tensor:
    size = (min(images.shape[2], _PIXEL_FEATURE_SIDE), min(images.shape[3], _PIXEL_FEATURE_SIDE))
    return functional.adaptive_avg_pool2d(images, size).flatten(1)


def _joined(pieces: list[Measured]) -> Measured:
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def _picture(title: str, rows: list[Tensor], labels: list[str]) -> Picture:
    return Picture(
        title, base64.b64encode(grid_png([[*map(as_image, row)] for row in rows])).decode(), labels
    )
