"""Finding each image's captions or class, in a table or in a text file beside it."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from dingen.errors import UserError
from dingen.prompts import plain_text
from dingen.tasks.prompted.files import SUFFIXES, read_rows
from dingen.utils.files import read_text
from dingen.utils.text import listed, printable

_TABLE_NAMES = ("captions", "metadata", "labels")
_FILE_COLUMNS = (
    "file_name",
    "filename",
    "file",
    "image",
    "image_path",
    "path",
    "image_name",
    "image_id",
    "id",
)
_CAPTION_COLUMNS = ("caption", "captions", "text", "prompt", "description")
_CLASS_COLUMNS = ("label", "class", "category")


class Captions(NamedTuple):
    """One or more texts for each image."""

    texts: dict[Path, list[str]]
    are_classes: bool = False


def find_captions(folder: Path, files: Sequence[Path], table: Path | None) -> Captions | None:
    """Return the texts of all `files`, which lie under `folder`, or None if nothing gives any."""
    table = table or next(
        (
            entry
            for entry in sorted(folder.iterdir())
            if entry.stem.lower() in _TABLE_NAMES and entry.suffix.lower() in (*SUFFIXES, ".txt")
        ),
        None,
    )
    if table:
        captions, fix = _from_table(table, folder, files), f"Add a row for each to {table}"
    else:
        beside = {
            file: note
            for file in files
            for note in (file.with_suffix(".TXT"), file.with_suffix(".txt"))
            if note.is_file()
        }
        if not beside:
            return None
        captions = Captions({file: _texts(read_text(note)) for file, note in beside.items()})
        fix = "Write it in a .txt file of the same name"
    if missing := [
        printable(str(file.relative_to(folder))) for file in files if not captions.texts.get(file)
    ]:
        raise UserError(f"In {folder} there is no caption for {listed(missing)}. {fix}, or remove the image.")
    return captions


def _from_table(table: Path, folder: Path, files: Sequence[Path]) -> Captions:
    rows = read_rows(table, (*_FILE_COLUMNS, *_CAPTION_COLUMNS, *_CLASS_COLUMNS))
    by_name = _by_name(folder, files)
    if len(rows) == 1 and any(_spelling(name) in by_name for name in rows[0][1]):
        rows = [(f"key '{name}'", {"file": name, "text": text}) for name, text in rows[0][1].items()]
    rows = [
        (where, {"_".join(name.lower().split()): cell for name, cell in row.items()}) for where, row in rows
    ]
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    of_file, of_text = (
        next((name for name in usual if name in names), None)
        for usual in (_FILE_COLUMNS, _CAPTION_COLUMNS + _CLASS_COLUMNS)
    )
    if of_file is None or of_text is None:
        raise UserError(
            f"{table} has the columns {printable(listed(names)) or 'none'}. Name one file_name, and another "
            "caption or label."
        )
    texts: dict[Path, list[str]] = defaultdict(list)
    for where, row in rows:
        name = str(row.get(of_file) or "").strip()
        parts = PurePosixPath(_spelling(name)).parts
        # The table may have been written from another folder, so leading folders need not match.
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        found = next((by_name[end] for end in ends if end in by_name), [])
        found = [
            match for match in found if len(found) == 1 or match == folder / name.replace("\\", "/")
        ] or found
        if len(found) != 1:
            raise UserError(
                f"{table}, {where} names '{printable(name)}', but {folder} has {len(found) or 'no'} such "
                "images. Give the path from that folder, or remove the row."
            )
        texts[found[0]] += _texts(row.get(of_text))
    return Captions(
        {file: list(dict.fromkeys(captions)) for file, captions in texts.items()}, of_text in _CLASS_COLUMNS
    )


def _by_name(folder: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for file in files:
        relative = file.relative_to(folder)
        for name in {relative.as_posix(), relative.with_suffix("").as_posix(), file.name, file.stem}:
            found[_spelling(name)].append(file)
    return dict(found)


def _spelling(name: str) -> str:
    """Systems differ in their separator, in whether case counts, and in how they store an accent."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").lower()


def _texts(cell: Any) -> list[str]:
    given = (entry for entry in (cell if isinstance(cell, list) else [cell]) if entry is not None)
    return [text for entry in given if (text := plain_text(str(entry)))]
