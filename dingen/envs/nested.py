"""Dict and tuple observations. Environments, files and `policy.act` all flatten them in one order."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

# The name and the shape of each array. Levels of a name are joined by "/".
Parts: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]


def is_nested(value: Any) -> bool:
    """Tell a dict or a tuple from an array or a list of numbers."""
    return isinstance(value, Mapping | tuple)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array with its name: a dict's by sorted key, and a tuple's in order."""
    if not is_nested(value):
        yield name, value
        return
    for key in sorted(value, key=str) if isinstance(value, Mapping) else range(len(value)):
        yield from leaves(value[key], f"{name}/{key}" if name else str(key))


def parts_of(observation: Any) -> Parts:
    """Describe one observation. A plain array has no parts."""
    return as_parts((name, np.shape(leaf)) for name, leaf in leaves(observation) if name)


def as_parts(pairs: Iterable[Any]) -> Parts:
    """Return names and shapes as `Parts`, which JSON turns into lists."""
    return tuple((str(name), tuple(map(int, shape))) for name, shape in pairs)


def flat_observation(observation: Any) -> np.ndarray:
    """Return one observation as an array with at least one axis."""
    if not is_nested(observation):
        return np.atleast_1d(observation)
    return np.concatenate([np.ravel(leaf) for _, leaf in leaves(observation)], dtype=np.float32)


def categories_of(space: Space) -> tuple[tuple[int, int, int], ...]:
    """Return the index, the least value and the number of values of each discrete column, once flattened."""
    found, column = list[tuple[int, int, int]](), 0
    for _, leaf in leaves(unpacked(space)):
        if isinstance(leaf, Discrete | MultiDiscrete):
            starts, counts = (
                np.ravel(leaf.start),
                np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec),
            )
            found += zip(range(column, column + len(counts)), starts.tolist(), counts.tolist(), strict=True)
        column += math.prod(leaf.shape)
    return tuple(found)


def unpacked(space: Space) -> Any:
    """Return a space as plain dicts and tuples of spaces, for `leaves`."""
    if isinstance(space, Dict):
        return {key: unpacked(inner) for key, inner in space.items()}
    return tuple(map(unpacked, space)) if isinstance(space, Tuple) else space
