"""What dingen records beside the arrays in every format that it writes."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from dingen.data.store import EpisodeStore
from dingen.envs.nested import Parts


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of an env that are numbers or single words, and so name no file and no code."""
    return {key: value for key, value in options.items() if key != "render_mode" and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return bool(re.fullmatch(r"[\w-]+", value))
    return value is None or (isinstance(value, int | float) and math.isfinite(value))


class _Notes(BaseModel):
    family: str | None = None
    discrete: bool = False
    observation_parts: Parts = ()
    task_names: tuple[str, ...] = ()
    env_id: str | None = None
    reference_scores: tuple[float, float] | None = None
    env_options: Annotated[dict[str, Any], AfterValidator(plain_options)] = Field(default_factory=dict)
    time_limit: int | None = None


def notes_of(store: EpisodeStore) -> dict[str, Any]:
    """Return the facts of its provenance that outlast a conversion, as JSON values."""
    return {name: getattr(store.provenance, name) for name in _Notes.model_fields}


def environment_in(notes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `Format.environment` does, from stored notes."""
    return {
        "id": notes.get("env_id"),
        "reference_scores": notes.get("reference_scores"),
        "options": plain_options(notes.get("env_options") or {}),
        "episode_length": notes.get("time_limit"),
    }


def with_notes(store: EpisodeStore, notes: Mapping[str, Any]) -> EpisodeStore:
    """Undo `notes_of`. Raises ValueError if they are damaged."""
    try:
        checked = _Notes.model_validate(notes)
    except ValidationError as error:
        raise ValueError(
            f"its note on {'.'.join(map(str, error.errors()[0]['loc']))} makes no sense"
        ) from error
    return store.described(**{name: getattr(checked, name) for name in checked.model_fields_set})
