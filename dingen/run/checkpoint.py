"""Checkpoints: a folder of safetensors files and a JSON manifest. Nothing in one is ever executed."""

import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from dingen.config.stored import migrated
from dingen.errors import UserError
from dingen.policies.algorithm import Algorithm
from dingen.run.folder import RunFolder
from dingen.utils.files import checksum, new_folder, read_manifest, sync, to_json, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_LIBRARIES = ("dingen", "torch", "numpy", "gymnasium", "mujoco", "safetensors")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have passed their checksums."""

    path: Path
    config: dict[str, Any]
    stored_spec: dict[str, Any]
    progress: dict[str, Any]

    def spec_for(self, algorithm: type[Algorithm]) -> Any:
        """Return the spec that it was trained for, as the type that `algorithm` is built from."""
        try:
            return TypeAdapter(algorithm.spec_type).validate_python(self.stored_spec)
        except ValidationError as error:
            raise UserError(
                f"The checkpoint {self.path} holds a '{self.config['policy'].get('type')}' policy, whose "
                f"spec does not fit {algorithm.__name__}. Name a run on the same kind of task."
            ) from error

    def tensors(self, part: str) -> dict[str, Tensor]:
        """Read one part onto the CPU: "policy", "learner" or "source"."""
        return safetensors.torch.load_file(self.path / f"{part}.safetensors")


def save_checkpoint(
    folder: RunFolder,
    config: Mapping[str, Any],
    spec: Any,
    progress: Mapping[str, Any],
    parts: Mapping[str, Mapping[str, Tensor]],
    keep: int,
) -> Path:
    """Write a checkpoint whole, and only then delete all but the newest `keep`."""
    path = _path_at(folder, progress)
    with _explaining_failure(folder, path), new_folder(path) as partial:
        if folder.metrics.exists():
            # After a power cut, no line before this checkpoint may be missing.
            sync(folder.metrics)
        checksums = {}
        for part, tensors in parts.items():
            file = partial / f"{part}.safetensors"
            safetensors.torch.save_file(_unshared(tensors), file)
            checksums[file.name] = checksum(file)
        manifest = {
            "format_version": FORMAT_VERSION,
            "versions": _versions(),
            "config": config,
            "spec": asdict(spec),
            "progress": progress,
            "sha256": checksums,
        }
        (partial / MANIFEST).write_text(to_json(manifest, indent=2) + "\n", encoding="utf-8")
        for name in checksums:
            # safetensors lets only the owner read its files, whatever the umask.
            shutil.copymode(partial / MANIFEST, partial / name)
    for old in checkpoint_paths(folder)[:-keep]:
        shutil.rmtree(old)
    return path


def update_progress(folder: RunFolder, progress: Mapping[str, Any]) -> None:
    """Replace what this iteration's checkpoint says of the run. Its tensors still hold."""
    path = _path_at(folder, progress)
    manifest = read_manifest(path / MANIFEST, "checkpoint", FORMAT_VERSION)
    with _explaining_failure(folder, path):
        if folder.metrics.exists():
            sync(folder.metrics)
        write_json(path / MANIFEST, manifest | {"progress": progress})


def _path_at(folder: RunFolder, progress: Mapping[str, Any]) -> Path:
    return folder.checkpoints / f"iter_{progress['train_iter']:09d}"


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do, so those are copied."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in plain.values())
    return {
        name: tensor.clone() if users[tensor.untyped_storage().data_ptr()] > 1 else tensor
        for name, tensor in plain.items()
    }


@contextmanager
def _explaining_failure(folder: RunFolder, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        kept = "".join(f"{last.name} is intact. " for last in checkpoint_paths(folder)[-1:])
        cause = getattr(error, "strerror", None) or error
        raise OSError(
            f"Cannot write the checkpoint {path}: {cause}. {kept}Make room, then add --resume."
        ) from error


def checkpoint_paths(folder: RunFolder) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    return sorted(path for path in folder.checkpoints.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name))


def open_checkpoint(path: str | os.PathLike[str], parts: tuple[str, ...] = ("policy",)) -> Checkpoint:
    """Open a checkpoint, or the newest one of a run folder in which `parts` are sound."""
    path = Path(path).expanduser()
    candidates = [path] if (path / MANIFEST).exists() else checkpoint_paths(RunFolder(path))
    if not candidates:
        seeds = list(RunFolder(path).seed_folders().values())
        fix = (
            f"Name one seed's folder, such as {seeds[0]}."
            if seeds
            else "Name a run folder or one in its ckpt/."
        )
        raise UserError(f"There is no checkpoint in {path}. {fix}")
    damage = []
    for candidate in reversed(candidates):
        try:
            checkpoint = _read(candidate, parts)
        except ValueError as error:
            damage.append(f"The checkpoint {candidate} is damaged: {error}.")
            continue
        for message in damage:
            _log.warning("%s %s is used instead.", message, candidate.name)
        return checkpoint
    raise UserError(f"{damage[0]} There is no sound one before it. Restore it from a copy, or train again.")


def set_aside_after(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Rename the damaged checkpoints after the one resumed from, so that new ones can take their place."""
    for path in checkpoint_paths(folder):
        if path.name > checkpoint.path.name:
            aside = path.with_name(f"damaged_{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)


def _read(path: Path, parts: tuple[str, ...]) -> Checkpoint:
    manifest = read_manifest(path / MANIFEST, "checkpoint", FORMAT_VERSION)
    try:
        for name in (f"{part}.safetensors" for part in parts):
            if not (path / name).is_file() or checksum(path / name) != manifest["sha256"][name]:
                raise ValueError(f"{name} is missing or fails its checksum")
        return Checkpoint(path, migrated(manifest["config"]), dict(manifest["spec"]), manifest["progress"])
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{MANIFEST} is incomplete") from error


def _versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found
