"""Environment steps a second under sebulba_pipeline, beside serial_pipeline with one thread.

Both are whole runs of the same config through the command line. The rate leaves out the first fifth of a
run, in which processes start, and the evaluations before and after it.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
from tabulate import tabulate

from dingen.run.folder import RunFolder

_MODES = ("serial_pipeline", "sebulba_pipeline")
_SETTINGS = ("pipeline.threads=1", "pipeline.eval_freq=0", "pipeline.log_freq=1")


def measure(mode: str, words: Sequence[str]) -> tuple[float, float, float]:
    """Return a run's steps a second, its mean training return, and its score."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "dingen", "-m", mode, "--run-dir", folder, *words]
        outcome = subprocess.run(command, capture_output=True, text=True, check=False)
        if outcome.returncode:
            raise click.ClickException(f"{mode} failed: {outcome.stderr.strip()}")
        lines = RunFolder(Path(folder)).read_metrics()
    if len(lines) < 3:
        raise click.ClickException("The run is too short to time. Raise --env-step.")
    first, last = lines[len(lines) // 5], lines[-2]
    rate = (last["env_step"] - first["env_step"]) / (last["wall_seconds"] - first["wall_seconds"])
    returns = [line["train_return"] for line in lines if "train_return" in line]
    return rate, statistics.mean(returns or [float("nan")]), lines[-1]["score"]


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON: the speed-up.")
@click.option("-c", "--config", default="lbf_5x5_sable", help="Any on-policy config.")
@click.option("--seeds", default=3, help="Runs of each mode.")
@click.option("--env-step", type=int, help="The length of a run. By default, the config's.")
@click.option("-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change the config.")
def main(as_json: bool, config: str, seeds: int, env_step: int | None, assignments: Sequence[str]) -> None:
    """Run both modes in turn for each seed."""
    words = [
        "-c",
        config,
        *(word for assignment in (*_SETTINGS, *assignments) for word in ("-o", assignment)),
    ]
    words += ["--env-step", str(env_step)] if env_step else []
    runs = {
        (seed, mode): measure(mode, [*words, "-s", str(seed)]) for seed in range(seeds) for mode in _MODES
    }
    rows = [(mode, seed, *runs[seed, mode]) for mode in _MODES for seed in range(seeds)]
    click.echo(
        tabulate(rows, (config, "seed", "steps a second", "mean training return", "score"), floatfmt=".3f")
    )
    ratio = statistics.median(runs[seed, _MODES[1]][0] / runs[seed, _MODES[0]][0] for seed in range(seeds))
    click.echo(f"Speed-up: {ratio:.2f}")
    if as_json:
        click.echo(json.dumps({"env_steps": ratio}))


if __name__ == "__main__":
    main()
