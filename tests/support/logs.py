"""Known episodes, and writers that lay them out as other programs do. None uses dingen's own writers."""

import pickle
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

import dingen


def episodes(lengths=(5, 3, 6, 4), terminated=(True, False, True, False), seed=0, task=0):
    rng = np.random.default_rng(seed)
    made = []
    for length, ended in zip(lengths, terminated, strict=True):
        seen, actions, rewards = (
            rng.normal(size=shape).round(4).astype(np.float32)
            for shape in ((length + 1, 3), (length, 2), length)
        )
        made.append(dingen.Episode(seen[:-1], actions, rewards, task, ended, seen[-1]))
    return made


def without_finals(known):
    return [replace(episode, final_observation=None) for episode in known]


def truncated(known):
    return [replace(episode, terminated=False) for episode in known]


def as_dict(episode):
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return {
        "observations": episode.observations,
        "next_observations": np.concatenate([episode.observations[1:], [episode.final_observation]]),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminals": is_last & episode.terminated,
        "timeouts": is_last & (not episode.terminated),
    }


def flat(known, *left_out):
    rows = [as_dict(episode) for episode in known]
    return {key: np.concatenate([own[key] for own in rows]) for key in rows[0] if key not in left_out}


def renamed(arrays, **names):
    return {names.get(key, key): value for key, value in arrays.items()}


def macaw_rows(known):
    rows = [
        {key: values[::-1] for key, values in as_dict(episode).items() if key != "timeouts"}
        | {"terminal_discounts": np.float32(0.99) ** np.arange(1, len(episode.rewards) + 1, dtype=np.float32)}
        for episode in known
    ]
    arrays = {key: np.concatenate([own[key] for own in rows]) for key in rows[0]}
    arrays = {key: values.reshape(len(values), -1).astype(np.float32) for key, values in arrays.items()}
    return renamed(arrays, observations="obs", next_observations="next_obs")


def columns(arrays):
    """Spread arrays over the columns of a table."""
    names = {"observations": "obs", "next_observations": "next_obs", "actions": "action", "rewards": "reward"}
    table = {}
    for key, value in renamed(arrays, **names, terminals="terminated", timeouts="truncated").items():
        table |= {f"{key}_{i}": own for i, own in enumerate(value.T)} if value.ndim == 2 else {key: value}
    return table


def csv_text(table, separator=","):
    rows = [table, *zip(*table.values(), strict=True)]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def write(path, arrays, container=None, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    container = container or path.suffix[1:]
    if container in ("h5", "hdf5"):
        with h5py.File(path, "w") as file:
            for key, value in arrays.items():
                file.create_dataset(key, data=value, **(options if np.ndim(value) else {}))
    elif container == "npz":
        with path.open("wb") as file:
            np.savez(file, **arrays)
    elif container == "pkl":
        path.write_bytes(pickle.dumps(arrays))
    elif container == "csv":
        path.write_text(csv_text(columns(arrays)))
    else:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table(columns(arrays)), path)
    return path


def assert_holds(store, known):
    assert store.lengths.tolist() == [len(episode.rewards) for episode in known]
    for read, written in zip(store, known, strict=True):
        np.testing.assert_equal(vars(read), vars(written))


def warns(store, words):
    return any(words in warning for warning in store.provenance.warnings)
