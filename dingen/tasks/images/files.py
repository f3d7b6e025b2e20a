"""The `images` dataset: a folder of images, or IDX files."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import Field

from dingen.config.base import AbsolutePath
from dingen.errors import UserError, cause_of
from dingen.prompts import plain_text
from dingen.registry import DATASET_REGISTRY
from dingen.tasks.images import idx
from dingen.tasks.images.captions import Captions, find_captions
from dingen.tasks.images.decoding import SUFFIXES, common_shape, decode_all, fitted
from dingen.tasks.images.store import ImageDataset, Images
from dingen.utils.text import listed, printable

_HELD_OUT_FOLDERS = ("test", "val", "valid", "validation")
_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".svg", ".psd", ".dng", ".cr2", ".nef")

_log = logging.getLogger(__name__)


@DATASET_REGISTRY.register("images")
class ImageFiles(ImageDataset):
    """Images from a folder, by class or with captions, or from IDX files."""

    class Config(ImageDataset.Config):
        """Settings of `images`."""

        path: AbsolutePath | None = None
        """A folder with a subfolder for each class, or with captions, or with IDX files. It may be divided
        into train and test or val."""
        captions: AbsolutePath | None = None
        """A table of file_name, and caption or label. By default the folder's captions, metadata or labels
        file, or else a .txt file beside each image."""
        size: int | None = Field(None, ge=1, le=4096)
        """The side of the square that images are scaled and cropped to. By default they keep a size that all
        share, up to 128 pixels, and otherwise get up to 64."""
        channels: Literal[1, 3] | None = None
        """1 for grey and 3 for colour. By default grey if every file is."""
        class_names: list[str] | None = None
        """Names for the classes, in the order of their numbers or their sorted folders."""

    config: Config

    def images(self) -> Images:
        """Read the files. Decoded pixels are cached."""
        if self.config.path is None:
            raise UserError("dataset.path is missing. Set it to a folder of images.")
        path = Path(self.config.path)
        if not path.exists():
            raise UserError(f"dataset.path: there is no {path}. Set it to a folder of images.")
        if files := idx.image_files(path):
            return self._from_idx(files)
        if not path.is_dir():
            raise UserError(
                f"dataset.path is the file {path}. Set it to the folder of images, and dataset.captions to "
                "any table."
            )
        return self._from_folder(path)

    def _from_idx(self, files: list[Path]) -> Images:
        read = [idx.read_labelled(file) for file in files]
        if len({(array.shape[1:], labels is None) for array, labels in read}) > 1:
            raise UserError(
                f"{listed([str(file) for file in files])} differ in their images' size, or not all have "
                "labels. Keep one dataset's files in the folder, and all of them."
            )
        pixels = np.concatenate([array for array, _ in read])
        shape = common_shape([pixels.shape[1:]], self.config.size, self.config.channels)
        if shape != pixels.shape[1:]:
            each = (array[0] if len(array) == 1 else array.transpose(1, 2, 0) for array in pixels)
            pixels = np.stack([fitted(Image.fromarray(array), shape) for array in each])
        is_test = [any(word in file.name.lower() for word in ("t10k", "test")) for file in files]
        held_out = np.repeat(is_test, [len(arrays) for arrays, _ in read])
        if read[0][1] is None:
            return Images.of(pixels, [""] * len(pixels), held_out=held_out)
        labels = [
            str(label) for _, file_labels in read if file_labels is not None for label in file_labels.tolist()
        ]
        names = self._class_names(labels)
        return Images.of(
            pixels, [names[label] for label in labels], classes=[*names.values()], held_out=held_out
        )

    def _from_folder(self, root: Path) -> Images:
        named = {entry.name.lower(): entry for entry in root.iterdir() if entry.is_dir()}
        test = next((named[name] for name in _HELD_OUT_FOLDERS if name in named), None)
        folders = (
            [named["train"], *filter(None, [test])]
            if "train" in named and (test or len(named) == 1)
            else [root]
        )
        files = [_image_files(folder) for folder in folders]
        every = [file for folder_files in files for file in folder_files]
        table = Path(self.config.captions) if self.config.captions else None
        if shared := find_captions(root, every, table):
            found = [shared]
        else:
            found = [
                (folder != root and find_captions(folder, folder_files, None))
                or _by_subfolder(folder, folder_files)
                for folder, folder_files in zip(folders, files, strict=True)
            ]
        if found[0].are_classes != found[-1].are_classes:
            raise UserError(
                f"Only one of {folders[0]} and {folders[1]} has classes. Lay both out alike, or set "
                "dataset.path to the first."
            )
        texts_of = {file: texts for captions in found for file, texts in captions.texts.items()}
        rows, texts = zip(
            *((row, text) for row, file in enumerate(every) for text in texts_of[file]), strict=True
        )
        names = self._class_names(texts) if found[0].are_classes else {}
        pixels, digest = decode_all(every, self.config.size, self.config.channels)
        return Images.of(
            pixels,
            [names.get(text, text) for text in texts],
            classes=[*names.values()],
            held_out=np.array(rows) >= len(files[0]),
            rows=rows,
            digest=digest,
        )

    def _class_names(self, labels: Iterable[str]) -> dict[str, str]:
        found = sorted(
            set(labels), key=lambda label: (0, int(label), label) if label.isdecimal() else (1, 0, label)
        )
        names = self.config.class_names or found
        if len(set(names)) != len(found) or len(names) != len(found):
            raise UserError(
                f"dataset.class_names has {len(set(names))} distinct names, but there are {len(found)} "
                f"classes: {printable(listed(found))}. Give one for each."
            )
        return dict(zip(found, map(plain_text, names), strict=True))


def _image_files(folder: Path) -> list[Path]:
    """Hidden files and folders are left out, since systems keep thumbnails and such in them."""
    files, seen = [], set()
    for parent, subfolders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX", "@eaDir"))
            and os.path.realpath(Path(parent, name)) not in seen
        )
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    if unread := [printable(file.name) for file in files if file.suffix.lower() in _UNREAD_SUFFIXES]:
        _log.warning("%s: %s are left out. Convert them to PNG or JPEG.", folder, listed(unread))
    if not (images := [file for file in files if file.suffix.lower() in SUFFIXES]):
        raise UserError(f"{folder} holds no images. Set dataset.path to a folder of PNG, JPEG or IDX files.")
    return images


def _refuse_folder(error: OSError) -> None:
    raise UserError(f"Cannot read {error.filename}: {cause_of(error)}. Repair or remove it.")


def _by_subfolder(folder: Path, files: list[Path]) -> Captions:
    loose = [printable(file.name) for file in files if file.parent == folder]
    if len(loose) == len(files):
        return Captions({file: [""] for file in files})
    if loose:
        raise UserError(f"In {folder}, {listed(loose)} lie in no class's subfolder. Move each into one.")
    return Captions({file: [plain_text(file.relative_to(folder).parts[0])] for file in files}, True)
