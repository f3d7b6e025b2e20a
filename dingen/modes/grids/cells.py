"""The cells that a benchmark's file stands for."""

import hashlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, get_args

from dingen.config.base import absolute_path
from dingen.config.load import load_config
from dingen.config.overrides import flatten
from dingen.config.schema import RunConfig
from dingen.envs.family import DataQuality
from dingen.errors import UserError
from dingen.modes.grids.settings import UNNAMED, GridConfig
from dingen.modes.launch import plan, resolve
from dingen.policies.base import Policy
from dingen.registry import POLICY_REGISTRY
from dingen.report.runs import LABELS, dataset_name, differing_keys, method_name, with_settings
from dingen.run.folder import RunFolder
from dingen.run.loggers import check_loggers
from dingen.run.restore import differences
from dingen.run.result import finished_result
from dingen.utils.files import write_json

MAY_CHANGE = "seed", "exp_name", "loggers", "pipeline.device", "pipeline.threads"
_LONGEST_FOLDER_NAME = 60


@dataclass(frozen=True)
class Cell:
    """One run of a benchmark."""

    method: str
    dataset: str
    seed: int
    source: str
    overrides: Mapping[str, Any]
    config: RunConfig | None
    """Its validated config, or None if it has a `mistake`."""
    mistake: str = ""
    names: tuple[str, ...] = ()
    """What the grid's file may call its config."""
    folder: Path = Path()

    @property
    def title(self) -> str:
        """How messages name it."""
        return f"{self.method} on {self.dataset}, seed {self.seed}"

    @property
    def log(self) -> Path:
        """Where its output goes."""
        return self.folder.with_suffix(".log")

    def command(self, further: Mapping[str, Any]) -> list[str]:
        """Return the command that runs or resumes it, with `further` overrides."""
        words = ["-m", "serial_pipeline", "-c", self.source, "-s", str(self.seed), "--resume"]
        words += ["--run-dir", os.path.abspath(self.folder)]
        for key, value in {**self.overrides, **further}.items():
            words += ["-o", f"{key}={json.dumps(value)}"]
        return [sys.executable, "-m", "dingen", *words]

    def with_overrides(self, further: Mapping[str, Any]) -> "Cell":
        """Return the cell with these overrides after its own, validated again."""
        kept = {key: value for key, value in self.overrides.items() if key not in further}
        config, mistake = _validated(self.source, overrides := {**kept, **further}, quiet=True)
        return replace(self, overrides=overrides, config=config, mistake=mistake)

    def has_finished(self) -> bool:
        """Tell whether its folder holds its result. Raise UserError if that has other settings."""
        folder = RunFolder(self.folder)
        if not (finished_result(folder) and self.config):
            return False
        algorithm = POLICY_REGISTRY.get(self.config.policy.type)
        derives_length = issubclass(algorithm, Policy) and algorithm.chooses_length(self.config.policy)
        is_open = self.config.pipeline.has_default_length and derives_length
        ignored = (*MAY_CHANGE, *["pipeline.train_iter"] * is_open)
        changes = {**self.overrides, "seed": self.seed}
        config = resolve(load_config(self.source), changes, self.folder, quiet=True)
        if changed := differences(folder.read_config(), config.to_dict(), ignore=ignored):
            raise UserError(
                f"{self.folder} has finished with other settings: {'; '.join(changed)}. Choose another "
                "--run-dir, or delete that folder to run it again."
            )
        return True

    def write_labels(self, seeds: Sequence[int]) -> None:
        """Tell reports its method and dataset, and which seeds to expect beside it."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        labels = {"method": self.method, "dataset": self.dataset, "seeds": list(seeds)}
        write_json(self.folder.with_name(LABELS), labels)


def cells_of(grid: GridConfig, shared: Mapping[str, Any], root: Path, beside: Path) -> list[Cell]:
    """Validate every cell. A relative path that is not in the working folder is looked for in `beside`."""
    cells = list(_cells(grid, shared, beside))
    counts = Counter((cell.method, cell.dataset, cell.seed) for cell in cells)
    if twice := [cell for cell in cells if counts[cell.method, cell.dataset, cell.seed] > 1]:
        raise UserError(
            f"Two cells would be {twice[0].title}. Remove the repeat, or name the entries, as in "
            "configs: {first: a/config.py, second: b/config.py}."
        )
    return [
        replace(cell, folder=root / folder_name(cell.dataset) / folder_name(cell.method) / f"seed{cell.seed}")
        for cell in cells
    ]


def _cells(grid: GridConfig, shared: Mapping[str, Any], beside: Path) -> Iterator[Cell]:
    variants = [flatten(variant, keep_empty=True) for variant in grid.overrides]
    varied, datasets = differing_keys(variants), (grid.datasets or {UNNAMED: {}}).items()
    for (data_name, data), (name, source), variant in product(datasets, grid.configs.items(), variants):
        names = [source, Path(source).stem] if name.startswith(UNNAMED) else [name]
        source = _found(source, beside)
        overrides = {**variant, **_dataset_overrides(data, beside), **shared}
        config, mistake = _validated(source, overrides)
        method, dataset = Path(source).stem, Path(data).name if isinstance(data, str) else "its own data"
        if config:
            method, dataset = method_name(config.to_dict()), dataset_name(config.to_dict())
        names.append(method if name.startswith(UNNAMED) else name)
        method = with_settings(names[-1], variant, varied)
        for seed in grid.seeds:
            yield Cell(
                method,
                dataset if data_name.startswith(UNNAMED) else data_name,
                seed,
                source,
                overrides,
                config,
                mistake,
                tuple(names),
            )


def _validated(
    source: str, overrides: Mapping[str, Any], quiet: bool = False
) -> tuple[RunConfig | None, str]:
    """Return the config, or else its mistake."""
    try:
        config = plan("serial_pipeline", source, [], overrides, None, False, quiet)[0].config
        check_loggers(config.loggers)
    except UserError as error:
        return None, str(error)
    return config, ""


def _dataset_overrides(data: str | Mapping[str, Any], beside: Path) -> dict[str, Any]:
    if not isinstance(data, str):
        return flatten(data, keep_empty=True)
    if data in get_args(DataQuality) and not os.path.exists(data):
        return {"dataset.path": None, "dataset.quality": data}
    return {"dataset.path": _found(data, beside)}


def _found(name: str, beside: Path) -> str:
    places = (path for path in (Path(name).expanduser(), beside / name) if path.exists())
    return next((absolute_path(str(path)) for path in places), name)


def folder_name(name: str) -> str:
    """Return a name that is safe for one folder. Where that changes it, a digest keeps it its own."""
    safe = re.sub(r"[^a-z0-9_.-]+", "_", name.lower().replace(" ", "-")).strip("._-")[:_LONGEST_FOLDER_NAME]
    return name if safe == name else f"{safe}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
