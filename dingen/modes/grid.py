"""A benchmark's file, and the cells that it stands for."""

import hashlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, get_args

from pydantic import Field, NonNegativeInt, field_validator

from dingen.config.base import Section, absolute_path
from dingen.config.overrides import flatten
from dingen.config.schema import RunConfig
from dingen.envs.family import DataQuality
from dingen.errors import UserError
from dingen.modes.launch import plan
from dingen.report.runs import dataset_name, differing_keys, method_name, with_settings

_LONGEST_FOLDER_NAME = 60
_UNNAMED = "entry #"


class GridConfig(Section):
    """A benchmark: every config on every dataset, with each set of overrides and each seed."""

    exp_name: str = Field("benchmark", min_length=1)
    """Names its folder under runs/. By default, the file's name."""
    configs: dict[str, str] = Field(min_length=1)
    """Config files or zoo names: a list, or a name for each."""
    datasets: dict[str, str | dict[str, Any]] = Field(default_factory=dict)
    """A list, or a name for each. One is a path, a D4RL or Minari id, a quality of the env's own data, or
    overrides such as {env.type: gym_hopper, dataset.quality: medium}. By default, each config's own."""
    overrides: list[dict[str, Any]] = Field(default_factory=lambda: [dict[str, Any]()], min_length=1)
    """Config keys with their values, for every cell. With a list of such sections, each is tried."""
    seeds: list[NonNegativeInt] = Field(default_factory=lambda: [0], min_length=1)
    """The seeds of each combination, as a list."""
    workers: int | None = Field(None, ge=1)
    """Cells at once. By default as many as there are cores for, or `devices`, or room in the Ray cluster."""
    threads: int = Field(1, ge=1)
    """CPU threads for each cell."""
    devices: list[str] = Field(default_factory=list)
    """Devices that local workers take in turn, such as [cuda:0, cuda:1]. By default, each config's own."""
    ray: str | None = None
    """Run the cells on Ray: a cluster's address, or auto for the one that this machine is in."""
    gpus: float = Field(0.0, ge=0)
    """GPUs that Ray reserves for each cell. It may be a fraction."""

    @field_validator("configs", "datasets", mode="before")
    @classmethod
    def _by_name(cls, entries: Any) -> Any:
        """An entry without a name is filed under its place, and is named once its config is known."""
        entries = [entries] if isinstance(entries, str) else entries or {}
        return (
            {f"{_UNNAMED}{place}": entry for place, entry in enumerate(entries)}
            if isinstance(entries, list)
            else entries
        )

    @field_validator("overrides", mode="before")
    @classmethod
    def _one_or_many(cls, entries: Any) -> Any:
        return [
            {} if entry is None else entry for entry in (entries if isinstance(entries, list) else [entries])
        ]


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
    variants = [flatten(variant) for variant in grid.overrides]
    varied, datasets = differing_keys(variants), (grid.datasets or {_UNNAMED: {}}).items()
    for (data_name, data), (name, source), variant in product(datasets, grid.configs.items(), variants):
        source = _found(source, beside)
        overrides = {**variant, **_dataset_overrides(data, beside), **shared}
        config, mistake = None, ""
        method, dataset = Path(source).stem, Path(data).name if isinstance(data, str) else "its own data"
        try:
            config = plan("serial_pipeline", source, [], overrides, None, False)[0].config
            method, dataset = method_name(config.to_dict()), dataset_name(config.to_dict())
        except UserError as error:
            mistake = str(error)
        method = with_settings(method if name.startswith(_UNNAMED) else name, variant, varied)
        for seed in grid.seeds:
            yield Cell(
                method,
                dataset if data_name.startswith(_UNNAMED) else data_name,
                seed,
                source,
                overrides,
                config,
                mistake,
            )


def _dataset_overrides(data: str | Mapping[str, Any], beside: Path) -> dict[str, Any]:
    if not isinstance(data, str):
        return flatten(data)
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
