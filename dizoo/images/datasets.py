"""scikit-learn's digits, and Fashion-MNIST."""

from pathlib import Path

import numpy as np
from pydantic import Field

from dingen import DATASET_REGISTRY, ImageDataset, Images, UserError
from dingen.config.base import AbsolutePath
from dingen.tasks.images.files import ImageFiles
from dingen.utils.extras import import_extra

_DIGITS_FULL_SCALE = 16
_GARMENTS = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
)


@DATASET_REGISTRY.register("digits")
class Digits(ImageDataset):
    """1,797 handwritten digits of 8 by 8 pixels (Alpaydin and Kaynak, 1998), which come with scikit-learn."""

    def images(self) -> Images:
        """The classes are named 0 to 9."""
        digits = import_extra("sklearn.datasets", "images", "The dataset 'digits'").load_digits()
        pixels = (digits.images[:, None] * (255 / _DIGITS_FULL_SCALE)).round().astype(np.uint8)
        return Images.of(pixels, [*map(str, digits.target)], classes=[*map(str, range(10))])


@DATASET_REGISTRY.register("fashion_mnist")
class FashionMnist(ImageFiles):
    """70,000 garments of 28 by 28 pixels (Xiao et al., 2017)."""

    class Config(ImageFiles.Config):
        """Settings of `fashion_mnist`."""

        path: AbsolutePath = "/usr/share/datasets/fashion-mnist"
        """The folder of its four IDX files. The default is where Debian's dataset-fashion-mnist puts them."""
        class_names: list[str] = Field(default_factory=lambda: list(_GARMENTS))
        """The names of the labels 0 to 9."""

    config: Config

    def images(self) -> Images:
        """Read the files, or say where to get them."""
        if not Path(self.config.path).exists():
            raise UserError(
                f"Fashion-MNIST is not in {self.config.path}. Run `apt install dataset-fashion-mnist`, or "
                "set dataset.path to the folder data/fashion of github.com/zalandoresearch/fashion-mnist."
            )
        return super().images()
