"""Rewards for images, each of which is a tensor [C, H, W] in [0, 1]."""

import io
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.errors import UserError, suggest
from dingen.models.images.vision import FrozenVision
from dingen.models.pretrained import HubName, Pretrained
from dingen.prompts import Prompt, Responses
from dingen.registry import REWARD_REGISTRY
from dingen.tasks.images.classifiers import PretrainedClassifier, trained_classifier
from dingen.tasks.images.store import Images
from dingen.tasks.prompted.reward import Reward, Scores
from dingen.utils.pictures import as_image
from dingen.utils.text import printable


@REWARD_REGISTRY.register("classifier")
class ClassifierReward(Reward):
    """The chance that a classifier gives the asked class. It is a success if that class is the likeliest."""

    class Config(Reward.Config):
        """Settings of `classifier`."""

        name: HubName | None = None
        """An image classifier's hub name or folder. By default a small one is trained on the dataset."""
        target: str | None = None
        """The class to reward. By default each prompt's answer, or else its text."""

    config: Config
    medium = "images"
    _network: nn.Module

    def check(self, prompts: Sequence[Prompt], images: Images | None = None) -> None:
        """Get the classifier, and find each prompt's class in it."""
        wanted, classes = list(dict.fromkeys(map(self._class_of, prompts))), images.classes if images else ()
        if self.config.name:
            self._network = network = PretrainedClassifier(self.config.name, "env.rewards.classifier.name")
            self._ids = network.ids_of(wanted, classes)
            return
        if images is None or len(classes) < 2:
            raise UserError(
                "The reward 'classifier' has no classes to learn. Set its `name` to a pre-trained one."
            )
        for name in (name for name in wanted if name not in classes):
            raise UserError(
                f"The reward 'classifier' has no class '{printable(name)}'. "
                f"{suggest(name, map(printable, classes))}"
            )
        self._network = trained_classifier(images, "reward", torch.device("cpu"))
        self._ids = {name: index for index, name in enumerate(classes)}

    def _class_of(self, prompt: Prompt) -> str:
        return self.config.target or prompt.answer or prompt.text

    @torch.no_grad()
    def __call__(self, batch: Responses) -> Scores:
        """Classify the images."""
        images = batch.images
        chances = self._network.to(images.device)(images).softmax(-1).cpu()
        wanted = torch.tensor([self._ids[self._class_of(prompt)] for prompt in batch.prompts])
        return Scores(
            chances.gather(1, wanted[:, None])[:, 0].tolist(), (chances.argmax(1) == wanted).tolist()
        )


@REWARD_REGISTRY.register("compressibility")
class Compressibility(Reward):
    """1 less a JPEG's size as a share of the raw bytes, apart from its header."""

    class Config(Reward.Config):
        """Settings of `compressibility`."""

        quality: int = Field(95, ge=1, le=100)
        """JPEG's quality setting."""

    config: Config
    medium = "images"

    def __call__(self, batch: Responses) -> list[float]:
        """Compress the images."""
        blank = self._bytes(torch.full_like(batch.responses[0], 0.5))
        return [1 - (self._bytes(image) - blank) / image.numel() for image in batch.responses]

    def _bytes(self, image: Tensor) -> int:
        file = io.BytesIO()
        as_image(image).save(file, "JPEG", quality=self.config.quality)
        return file.tell()


@REWARD_REGISTRY.register("clip_similarity")
class ClipSimilarity(Reward):
    """The cosine between CLIP's embeddings of an image and of its own prompt."""

    class Config(Reward.Config):
        """Settings of `clip_similarity`."""

        name: HubName = "openai/clip-vit-base-patch32"
        """A CLIP model's hub name or folder."""

    medium = "images"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        source = Pretrained(config.name, "env.rewards.clip_similarity.name", "CLIP model")
        self._clip, self._tokenizer = FrozenVision(source, "CLIPModel"), source.tokenizer()

    @torch.no_grad()
    def __call__(self, batch: Responses) -> list[float]:
        """Embed the images, and each distinct prompt once."""
        images, length = batch.images, self._clip.network.config.text_config.max_position_embeddings
        places = {
            text: place for place, text in enumerate(dict.fromkeys(prompt.text for prompt in batch.prompts))
        }
        text: Any = self._tokenizer(
            [*places], padding=True, truncation=True, max_length=length, return_tensors="pt"
        )
        inputs = {name: text[name].to(images.device) for name in ("input_ids", "attention_mask")}
        outputs = self._clip.to(images.device).outputs(images, **inputs)
        texts = outputs.text_embeds[[places[prompt.text] for prompt in batch.prompts]]
        return nn.functional.cosine_similarity(outputs.image_embeds, texts).tolist()
