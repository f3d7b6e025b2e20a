"""Time and memory from a file to IQL's first batch, for hopper-sized D4RL files and for dingen's own format.

The baseline reads each array whole with h5py, as D4RL's `get_dataset` does, and stops there. Each
measure runs in a fresh process, and counts from after its imports. It needs Linux.
"""

import json
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import h5py
import numpy as np
from planned import planned_config
from tabulate import tabulate

import dingen
from dingen.modes.assembly import assemble

_EPISODE = 500
_BLOCK = 200 * _EPISODE
_BATCHES = 2000


def write_d4rl_file(path: Path, steps: int, compression: str | None = "gzip") -> int:
    """Write random steps with a hopper's shapes, gzipped as D4RL's are. Returns the arrays' size in bytes."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for start in range(0, steps, _BLOCK):
            count = min(_BLOCK, steps - start)
            seen = rng.standard_normal((count // _EPISODE, _EPISODE + 1, 11), dtype=np.float32)
            place = np.arange(count) % (2 * _EPISODE)
            arrays = {
                "observations": seen[:, :-1].reshape(count, -1),
                "next_observations": seen[:, 1:].reshape(count, -1),
                "actions": rng.random((count, 3), dtype=np.float32),
                "rewards": rng.random(count, dtype=np.float32),
                "terminals": place == _EPISODE - 1,
                "timeouts": place == 2 * _EPISODE - 1,
            }
            for name, rows in arrays.items():
                if name not in file:
                    file.create_dataset(name, (steps, *rows.shape[1:]), rows.dtype, compression=compression)
                file[name][start : start + count] = rows
        return sum(array.nbytes for array in file.values())


def _memory(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024 / 1e6


def measured(work: Callable[[], Any]) -> tuple[float, float, Any]:
    """Return the seconds that it takes, and the megabytes by which it raises the peak of resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
    before, started = _memory("VmRSS"), time.perf_counter()
    outcome = work()
    return time.perf_counter() - started, _memory("VmHWM") - before, outcome


def to_first_batch(path: Path, warm_up: Path) -> tuple[float, float, float, float]:
    """Return the seconds to open, the seconds and megabytes to the first batch, and microseconds a batch."""

    def ready(data: Path) -> Any:
        overrides = {"dataset.path": str(data), "pipeline": {"device": "cpu", "threads": 1}}
        config = planned_config("hopper_iql", overrides)
        source = assemble(config, to_train=True).feed(fit_statistics=True).source
        source.next_batch(0)
        return source

    ready(warm_up)
    seconds, megabytes, source = measured(lambda: ready(path))
    batches = [timed(lambda: source.next_batch(0)) for _ in range(_BATCHES)]
    return timed(lambda: dingen.load_dataset(path)), seconds, megabytes, 1e6 * statistics.median(batches)


def read_whole(path: Path) -> tuple[None, float, float, None]:
    """Return the seconds and megabytes that the baseline takes."""
    with h5py.File(path) as file:
        return None, *measured(lambda: [array[:] for array in file.values()])[:2], None


def timed(work: Callable[[], object]) -> float:
    """Return the seconds that it takes."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_fresh_process(measure: Callable[..., Any], *arguments: Path) -> Any:
    """Call it where nothing has been loaded yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


@click.command(help=__doc__)
@click.option(
    "--json", "as_json", is_flag=True, help="End with a line of JSON: our speed over the baseline's."
)
@click.option(
    "--steps", "sizes", multiple=True, default=[1e6, 1e7], type=float, help="Repeat it for several sizes."
)
def main(as_json: bool, sizes: Sequence[float]) -> None:
    """Measure each size."""
    rows: list[tuple[Any, ...]] = []
    for steps in (max(1, round(size / _EPISODE)) * _EPISODE for size in sizes):
        with tempfile.TemporaryDirectory() as folder:
            small, file, converted = (Path(folder, name) for name in ("small.hdf5", "data.hdf5", "data"))
            write_d4rl_file(small, 2 * _EPISODE)
            megabytes = write_d4rl_file(file, steps) / 1e6
            dingen.save_dataset(dingen.load_dataset(file), converted)
            rows += [
                (steps, megabytes, "baseline", *in_fresh_process(read_whole, file)),
                (steps, megabytes, "d4rl", *in_fresh_process(to_first_batch, file, small)),
                (steps, megabytes, "dingen", *in_fresh_process(to_first_batch, converted, small)),
            ]
    header = "steps", "arrays, MB", "format", "open, s", "ready, s", "added, MB", "batch, µs"
    click.echo(tabulate(rows, header, floatfmt=("", ".0f", "", ".3f", ".2f", ".0f", ".0f"), intfmt=","))
    if as_json:
        click.echo(json.dumps({"ready": rows[0][4] / rows[1][4]}))


if __name__ == "__main__":
    main()
