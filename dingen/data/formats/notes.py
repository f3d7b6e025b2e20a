"""What dingen records beside the arrays in every format that it writes."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from dingen.data.store import EpisodeStore
from dingen.envs.nested import Parts


class _Notes(BaseModel):
    family: str | None = None
    discrete: bool = False
    observation_parts: Parts = ()
    task_names: tuple[str, ...] = ()
    env_id: str | None = None
    reference_scores: tuple[float, float] | None = None


def notes_of(store: EpisodeStore) -> dict[str, Any]:
    """Return the facts of its provenance that outlast a conversion, as JSON values."""
    return {name: getattr(store.provenance, name) for name in _Notes.model_fields}


def environment_in(notes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `Format.environment` does, from stored notes."""
    return {"id": notes.get("env_id"), "reference_scores": notes.get("reference_scores")}


def with_notes(store: EpisodeStore, notes: Mapping[str, Any]) -> EpisodeStore:
    """Undo `notes_of`. Raises ValueError if they are damaged."""
    try:
        checked = _Notes.model_validate(notes)
    except ValidationError as error:
        raise ValueError(
            f"its note on {'.'.join(map(str, error.errors()[0]['loc']))} makes no sense"
        ) from error
    return store.described(**{name: getattr(checked, name) for name in checked.model_fields_set})
