"""What a dataset's name stands for: a path, a D4RL id or a Minari id."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from dingen.config.base import absolute_path
from dingen.data.finding.d4rl_ids import DATASETS, D4RLDataset
from dingen.errors import UserError, nearest

_MINARI_ID = re.compile(r"(?:[\w-]+/)*[\w-]+-v\d+")


def minari_root() -> Path:
    """Return the folder in which Minari keeps its datasets."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def is_minari_id(name: str) -> bool:
    """Tell whether `name` has the form of an id, such as D4RL/door/human-v2."""
    return bool(_MINARI_ID.fullmatch(name))


def d4rl_dataset(name: str) -> D4RLDataset | None:
    """Return the D4RL dataset with this id, unless a file or folder has the same name."""
    return None if os.path.exists(name) else DATASETS.get(name)


def locate(name: str) -> Path:
    """Return the file or folder that `name` stands for. A D4RL dataset is downloaded if need be."""
    path = Path(name).expanduser()
    if dataset := d4rl_dataset(name):
        from dingen.data.finding.download import download

        download(dataset.url, dataset.path, _is_whole_hdf5)
        return dataset.path
    if path.exists():
        return path
    fix = "Check the path, or make one with `-m collect`."
    if is_minari_id(name):
        if (minari_root() / name).is_dir():
            return minari_root() / name
        fix = f"If it is a Minari id, it is not in {minari_root()}. Fetch it with: minari download {name}"
    if "/" not in name and not path.suffix and (match := nearest(name, DATASETS)):
        fix = f"Did you mean the D4RL id '{match}'?"
    raise UserError(f"The dataset {name} does not exist. {fix}")


def _is_whole_hdf5(path: Path) -> bool:
    import h5py

    try:
        with h5py.File(path, "r", locking="best-effort"):
            return True
    except PermissionError:
        raise
    except OSError:
        return False


def _path_or_id(name: str) -> str:
    is_id = name in DATASETS or is_minari_id(name)
    return name if is_id and not os.path.exists(name) else absolute_path(name)


# As `AbsolutePath`, but an id stays one, so that a stored config finds it on another machine too.
PathOrId = Annotated[str, AfterValidator(_path_or_id)]
