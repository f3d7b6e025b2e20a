"""JSON Lines logs: an object on each line, for one step or for one episode."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dingen.data.flat.cells import CellReader
from dingen.data.flat.columns import side_by_side
from dingen.data.flat.roles import FLAGS, LABELS, NoStepsError, names_of, plain_name
from dingen.data.flat.table import Table, find_columns, store_from_table
from dingen.data.formats.base import ReadOptions, unpacked
from dingen.data.formats.episode_lists import store_from_entries
from dingen.data.formats.tables.base import TableFormat, text_sample, whole_text
from dingen.data.formats.unrewarded import are_episodes
from dingen.data.store import EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY

SUFFIXES = (".jsonl", ".ndjson")


@FORMAT_REGISTRY.register("jsonl")
class JsonLines(TableFormat):
    """JSON Lines, with an object for each step or for each episode."""

    rank = 45

    def recognises(self, path: Path) -> bool:
        """Tell whether it is text whose first two lines are objects, or that has the usual suffix."""
        text = (text_sample(path) or "").lstrip()
        has_suffix = unpacked(path).suffix.lower() in SUFFIXES
        return bool(text) and (has_suffix or bool(re.match(r"\{.*\}\s*\n\{", text)))

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Tell steps from episodes by whether a line has several rewards, or else several actions."""
        records = _records(path)
        if _are_episodes(records, options):
            return store_from_entries(records.values(), Provenance(str(path)), options)
        return store_from_table(_table(records, path, options), options.horizon)

    def table(self, path: Path, options: ReadOptions) -> Table:
        """Return the keys that play a role, as columns."""
        if _are_episodes(records := _records(path), options):
            raise UserError(f"{path} has an episode on each line, and so is no table.")
        return _table(records, path, options)


def _records(path: Path) -> dict[int, dict[str, Any]]:
    """Return the objects by their line's number."""
    records = {}
    for number, line in enumerate(whole_text(path).split("\n"), start=1):
        if (line := line.strip().lstrip("\ufeff")) and not line.startswith(("#", "//", "```")):
            try:
                records[number] = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is nested too deeply")
                raise UserError(
                    f"{path}, line {number} is not JSON ({cause}). Correct or remove it."
                ) from None
            if not isinstance(records[number], dict):
                raise UserError(f"{path}, line {number} is not a JSON object. Correct or remove it.")
    if not records:
        raise NoStepsError(f"{path} holds no steps. Use a file with an episode.")
    return records


def _are_episodes(records: Mapping[int, dict[str, Any]], options: ReadOptions) -> bool:
    names = list(map(plain_name, options.columns.get("rewards", names_of("rewards"))))
    keys = [key for key in next(iter(records.values())) if plain_name(key) in names][:1]
    if not keys:
        return are_episodes(list(records.values()), options)
    return any(
        isinstance(record.get(key), list) and len(record[key]) > 1
        for key in keys
        for record in records.values()
    )


def _table(records: Mapping[int, dict[str, Any]], path: Path, options: ReadOptions) -> Table:
    place, lines = str(path), list(records)
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    found, warnings = find_columns(header, options.columns, place)
    names = {role: [header[index] for index in indices] for role, indices in found.items()}

    def column(name: str, role: str) -> Any:
        values = [record.get(name) for record in records.values()]
        return _column(values, role, name, place, lambda row: f"line {lines[row]}")

    arrays = {
        role: side_by_side([column(name, role) for name in fields], role, place)
        for role, fields in names.items()
    }
    return Table(place, arrays, names, lambda row: f"{place}, line {lines[row]}", warnings)


def _column(values: list[Any], role: str, name: str, place: str, locate: Callable[[int], str]) -> Any:
    """Return an array, or a dict of arrays. Whatever is not plainly numbers is read as a CSV cell is."""
    if isinstance(first := values[0], dict) and role not in (*FLAGS, *LABELS, "rewards"):
        inner = [value if isinstance(value, dict) else {} for value in values]
        return {
            key: _column([member.get(key) for member in inner], role, f"{name}/{key}", place, locate)
            for key in first
        }
    if role not in (*FLAGS, *LABELS):
        try:
            numbers = np.array(values)
        except ValueError:
            numbers = np.array([None])
        if numbers.dtype.kind in "biuf":
            return numbers
    cells = [
        "" if value is None else value if isinstance(value, str) else json.dumps(value) for value in values
    ]
    return CellReader(place, [cells], ",").read(cells, role, name, locate)
