"""The `images` env: images to imitate and any rewards that judge new ones."""

from collections.abc import Sequence
from typing import Any

from dingen.config.schema import RunConfig
from dingen.data.windows import Sampler
from dingen.errors import UserError
from dingen.prompts import ImageSpec, Prompt
from dingen.registry import DATASET_REGISTRY, ENV_REGISTRY
from dingen.tasks.base import RunRequest
from dingen.tasks.images.sampler import ImageSampler
from dingen.tasks.images.store import ImageDataset, Images
from dingen.tasks.prompted.dataset import PromptDataset, split_prompts
from dingen.tasks.prompted.task import PromptTask


@ENV_REGISTRY.register("images")
class ImageTask(PromptTask):
    """Drawing images for the dataset's classes or captions, like its own or for a sum of rewards."""

    spec_type = ImageSpec
    spec: ImageSpec
    medium = "images"
    default_evaluator = "images"
    default_dataset = "images"
    training_images: Images | None = None
    scored_images: Images | None = None
    """Both are None where the dataset has prompts alone."""

    def prepare_run(self, request: RunRequest) -> ImageSpec:
        """Take the images and their prompts. A trained generator may be given prompts alone."""
        dataset, split = request.dataset, request.split
        if isinstance(dataset, PromptDataset) and request.trained_for:
            self.training_prompts, self.scored_prompts, prompts = split_prompts(dataset, split)
            self.check_rewards(prompts)
            self.spec = request.trained_for
            return self.spec
        if not isinstance(dataset, ImageDataset):
            raise UserError(
                f"dataset.type is '{dataset.config.type}', which holds no images. Set it to images. Prompts "
                "alone serve only a trained generator, which policy.init_from names."
            )
        train, test = dataset.split()
        if split == "validation":
            train, test = train.set_aside("validation")
        self.training_images = train
        self.scored_images = train.at_most(len(test)) if split == "train" else test
        self.spec = ImageSpec(train.pixels.shape[1:], train.classes)
        self.training_prompts = _prompts_of(train)
        self.scored_prompts = self.training_prompts if train.has_classes else _prompts_of(self.scored_images)
        self.check_rewards([*self.training_prompts, *self.scored_prompts], train)
        return self.spec

    def training_sampler(self, request: RunRequest, policy: Any, is_new: bool) -> Sampler:
        """Draw the real images."""
        if self.training_images is None:
            raise UserError(
                f"dataset.type is '{request.config.dataset.type}', which holds no images. Set it to images."
            )
        return ImageSampler(policy, self.training_images, is_new)

    def scored_on(self, request: RunRequest, trained_tasks: Sequence[int]) -> str:
        """New captions are held out. Classes are not, so there only the noise is new."""
        trained = {prompt.text for prompt in self.training_prompts}
        is_new = trained.isdisjoint(prompt.text for prompt in self.scored_prompts)
        return super().scored_on(request, trained_tasks) if is_new else "fresh samples"

    def training_fingerprint(self) -> str:
        """Return text that changes when the training data does."""
        return self.training_images.digest if self.training_images else super().training_fingerprint()

    @classmethod
    def shared_with_pretraining(cls, config: RunConfig) -> tuple[str, ...]:
        """Pre-train on the run's images, if it has any. Rewards play no part, so one serves for all."""
        return () if issubclass(DATASET_REGISTRY.get(config.dataset.type), PromptDataset) else ("dataset",)

    def __getstate__(self) -> dict[str, Any]:
        # Sebulba's actors need no real images, and would each get a copy of them all.
        return {name: value for name, value in vars(self).items() if not isinstance(value, Images)}


def _prompts_of(images: Images) -> list[Prompt]:
    texts = (images.texts[text_id] for text_id in sorted(set(images.text_ids.tolist())))
    return [Prompt(text, text if images.has_classes else None) for text in texts]
