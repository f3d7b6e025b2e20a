"""The `prompts` dataset: what a generative model is asked, with the answers that rewards compare against."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from dingen.config.base import AbsolutePath, Section
from dingen.errors import UserError, suggest
from dingen.prompts import Prompt
from dingen.registry import DATASET_REGISTRY
from dingen.tasks.base import SplitName
from dingen.tasks.dataset import TaskData
from dingen.tasks.prompted.files import SUFFIXES, read_rows
from dingen.utils.seeds import derive_seed
from dingen.utils.text import printable

_USUAL_NAMES = {
    "prompt": ("prompt", "question", "problem", "messages", "instruction", "input"),
    "answer": ("answer", "solution", "target", "ground_truth"),
    "prefill": ("prefill",),
}
_MOST_HELD_OUT = 500

_log = logging.getLogger(__name__)


def split_prompts(
    dataset: "PromptDataset", split: SplitName
) -> tuple[list[Prompt], list[Prompt], list[Prompt]]:
    """Return the prompts to train on, those to score, and all that the dataset has."""
    train, test = dataset.prompts()
    if split == "validation":
        return *set_aside(train, None, "validation"), [*train, *test]
    return train, train[: len(test)] if split == "train" else test, [*train, *test]


def set_aside(
    prompts: Sequence[Prompt], count: int | None, purpose: str
) -> tuple[list[Prompt], list[Prompt]]:
    """Return the rest, and `count` distinct prompts: by default a tenth, up to 500.

    The choice goes by their text, so it depends on no seed, and copies of a prompt stay together.
    """
    distinct = {prompt.identity: prompt for prompt in reversed(prompts)}
    count = count or min(math.ceil(len(distinct) / 10), _MOST_HELD_OUT)
    if count >= len(distinct):
        raise UserError(
            f"There are {len(distinct)} distinct prompts, so setting {count} aside for {purpose} leaves none "
            "to train on. Add prompts, or lower dataset.test_size."
        )
    chosen = dict.fromkeys(sorted(distinct, key=lambda text: derive_seed(0, purpose, text))[:count])
    return [prompt for prompt in prompts if prompt.identity not in chosen], [
        distinct[text] for text in chosen
    ]


class PromptDataset(TaskData):
    """Supplies prompts in place of episodes. A subclass writes `prompts`."""

    def prompts(self) -> tuple[list[Prompt], list[Prompt]]:
        """Return the prompts to train on, and the held-out ones."""
        raise self.not_written("prompts")


class PromptColumns(Section):
    """Which columns of a file hold what. Usual names are found without this."""

    prompt: str | None = None
    """Text, or a list of turns that ends with the user's. By default prompt, question, problem or the
    like."""
    answer: str | None = None
    """What rewards compare against. By default answer, solution, target or ground_truth, if there is one."""
    prefill: str | None = None
    """The given start of each reply. By default prefill, if there is one."""


@DATASET_REGISTRY.register("prompts")
class PromptFiles(PromptDataset):
    """Prompts from JSON Lines, CSV or Parquet."""

    class Config(PromptDataset.Config):
        """Settings of `prompts`."""

        path: AbsolutePath | None = None
        """A file, or a folder with files whose names begin with train and test, as GSM8K's do."""
        test_path: AbsolutePath | None = None
        """A file of held-out prompts."""
        test_size: int | None = Field(None, ge=1)
        """Prompts to hold out where there is no such file. By default a tenth, up to 500."""
        columns: PromptColumns = Field(default_factory=PromptColumns)
        """Which columns hold what."""
        system: str | None = None
        """A system turn to put before each prompt that has none."""
        suffix: str = ""
        """Text to add to each prompt, such as how to mark the answer."""

    config: Config

    def prompts(self) -> tuple[list[Prompt], list[Prompt]]:
        """Read the files. A training prompt that is also held out is left out of training."""
        if self.config.path is None:
            raise UserError(
                "dataset.path is missing. Set it to a JSON Lines, CSV or Parquet file of prompts."
            )
        path = Path(self.config.path)
        train_files, test_files = _split_files(path) if path.is_dir() else ([path], [])
        test_files = [Path(self.config.test_path)] if self.config.test_path else test_files
        train, test = (
            [prompt for file in files for prompt in self._read(file)] for files in (train_files, test_files)
        )
        if not test:
            return set_aside(train, self.config.test_size, "testing")
        held_out = {prompt.identity for prompt in test}
        if not (rest := [prompt for prompt in train if prompt.identity not in held_out]):
            raise UserError(
                f"Every prompt of {path} is also in {test_files[0]}. Leave out dataset.test_path."
            )
        if len(rest) < len(train):
            _log.warning(
                "%d prompts of %s are held out too, and are not trained on.", len(train) - len(rest), path
            )
        return rest, test

    def _read(self, path: Path) -> list[Prompt]:
        given = self.config.columns.prompt
        if not (rows := read_rows(path, [given.strip().lower()] if given else _USUAL_NAMES["prompt"])):
            raise UserError(
                f"{path} holds no prompts. Give it a row for each, under a header if it is a CSV file."
            )
        names = list(dict.fromkeys(name for _, row in rows for name in row))
        columns = {role: self._column(role, names, path) for role in _USUAL_NAMES}
        return [self._prompt(row, columns, f"{path}, {where}") for where, row in rows]

    def _column(self, role: str, names: list[str], path: Path) -> str | None:
        if (given := getattr(self.config.columns, role)) in names:
            return given
        by_spelling = {name.strip().lower(): name for name in names}
        wanted = [given.strip().lower()] if given else _USUAL_NAMES[role]
        found = next((by_spelling[name] for name in wanted if name in by_spelling), None)
        if found is None and (given or role == "prompt"):
            raise UserError(
                f"{path} has no column '{given or role}'. Name the one with the {role} in "
                f"dataset.columns.{role}. {suggest(given or role, map(printable, names))}"
            )
        return found

    def _prompt(self, row: dict[str, Any], columns: dict[str, str | None], origin: str) -> Prompt:
        asked, answer, prefill = (row.get(columns[role] or "") for role in ("prompt", "answer", "prefill"))
        turns: list[Any] = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
        is_sound = all(
            isinstance(t, dict) and isinstance(t.get("content"), str) and "role" in t for t in turns
        )
        if not (turns and is_sound and turns[-1]["role"] == "user" and turns[-1]["content"].strip()):
            raise UserError(
                f"{origin} has no prompt in '{columns['prompt']}'. Write text there, or a list of turns with "
                "a role and a content that ends with the user's."
            )
        earlier = [{"role": turn["role"], "content": turn["content"]} for turn in turns[:-1]]
        if self.config.system is not None and all(turn["role"] != "system" for turn in earlier):
            earlier.insert(0, {"role": "system", "content": self.config.system})
        answer = None if answer is None else str(answer).strip() or None
        text = turns[-1]["content"].strip() + self.config.suffix
        return Prompt(text, answer, str(prefill or ""), tuple(earlier), row, origin)


def _split_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the shards of train and of test, from the nearest folder that has any."""
    files = sorted(
        (file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES),
        key=lambda entry: (len(entry.parts), entry),
    )
    train, test = (
        [entry for entry in files if entry.stem.lower().partition("-")[0] == name]
        for name in ("train", "test")
    )
    if not train:
        raise UserError(f"{folder} has no file such as train.jsonl. Set dataset.path to the file of prompts.")
    home = train[0].parent
    train, test = ([entry for entry in found if entry.parent == home] for found in (train, test))
    return _of_one_format(train), _of_one_format(test)


def _of_one_format(files: list[Path]) -> list[Path]:
    return [file for file in files if file.suffix == files[0].suffix]
