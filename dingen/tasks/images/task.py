"""The `images` env: no simulator, but images to imitate and any rewards that judge new ones."""

from typing import Annotated, Any

from pydantic import Field

from dingen.config.base import Part
from dingen.tasks.episodes.dataset import Dataset
from dingen.tasks.images.store import ImageDataset, Images
from dingen.tasks.prompted.dataset import Prompt, PromptDataset
from dingen.envs.family import SplitName
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY, REWARD_REGISTRY
from dingen.tasks.prompted.task import PromptTask


@ENV_REGISTRY.register("images")
class ImageTask(PromptTask):
    """Drawing images for the dataset's classes or captions, like its own or for a sum of rewards."""

    class Config(PromptTask.Config):
        """Settings of `images`."""

        rewards: dict[str, Annotated[Any, Part(REWARD_REGISTRY, None)]] = Field(default_factory=dict)
        """Each reward's name (`dingen -q reward`) with its settings, or with a function of your own. If there
        are any, their sum is the score."""

    medium = "images"
    default_evaluator = "images"
    default_dataset = "images"
    training_images: Images | None = None
    scored_images: Images | None = None
    """Both are None where the dataset has prompts alone."""

    def read(self, dataset: Dataset, split: SplitName, trained_for: Spec | None = None) -> None:
        """Take the images and their prompts. A trained generator may be given prompts alone."""
        if isinstance(dataset, PromptDataset) and trained_for:
            self.spec = trained_for
            return super().read(dataset, split)
        if not isinstance(dataset, ImageDataset):
            raise UserError(
                f"dataset.type is '{dataset.config.type}', which holds no images. Set it to images. Prompts "
                "alone serve only a trained generator, which policy.init_from names."
            )
        train, test = dataset.split()
        if split == "validation":
            train, test = train.set_aside("validation")
        self.training_images, self.scored_images = (
            train,
            train.at_most(len(test)) if split == "train" else test,
        )
        self.spec = Spec(train.pixels.shape[1:], (0.0,), (1.0,), 1, classes=train.classes)
        self.training_prompts = _prompts_of(train)
        self.scored_prompts = self.training_prompts if train.has_classes else _prompts_of(self.scored_images)
        self.check_rewards([*self.training_prompts, *self.scored_prompts], train)

    def scored_on(self, split: SplitName) -> str:
        """New captions are held out. Classes are not, so there only the noise is new."""
        is_new = not {own.text for own in self.scored_prompts} & {own.text for own in self.training_prompts}
        return super().scored_on(split) if is_new else "fresh samples"

    def fingerprint(self) -> str:
        """Return text that changes when the training data does."""
        return self.training_images.digest if self.training_images else super().fingerprint()

    def __getstate__(self) -> dict[str, Any]:
        # Sebulba's actors need no real images, and would each get a copy of them all.
        return {name: own for name, own in vars(self).items() if not isinstance(own, Images)}


def _prompts_of(images: Images) -> list[Prompt]:
    texts = (images.texts[own] for own in sorted(set(images.text_ids.tolist())))
    return [Prompt(text, text if images.has_classes else None) for text in texts]
