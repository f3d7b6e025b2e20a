"""Updates a second of two single-thread processes beside one, for Prompt-DT at the paper's size.

Each is a real run, on a GPU each if there are two. A third measure is two separate runs at once, with
half the batch each and nothing to exchange: the most that this machine could give.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import torch
from tabulate import tabulate

import dingen
from dingen.config.load import load_config
from dingen.config.overrides import apply_overrides, parse_overrides

_WARM_UP = 2


@dingen.HOOK_REGISTRY.register("clock")
class Clock(dingen.Hook):
    """Notes when each update has ended."""

    def after_step(self, training: dingen.Training) -> None:
        """Wait for the loss, then add the time to a file."""
        float(training.step_metrics["loss"])
        with (training.folder.path / "clock").open("a") as file:
            print(time.perf_counter(), file=file)


def seconds_of_updates(config: Path, commands: Sequence[Sequence[str]]) -> list[float]:
    """Run these commands at once, and return how long each update took after the first few."""
    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(folder, str(number)) for number in range(len(commands))]
        start = [sys.executable, "-m", "dingen", "-c", str(config), "--run-dir"]
        options: dict[str, Any] = {
            "cwd": Path(__file__).parent,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        processes = [
            subprocess.Popen([*start, str(run), *command], **options)
            for run, command in zip(runs, commands, strict=True)
        ]
        for process, errors in [(process, process.communicate()[1]) for process in processes]:
            if process.returncode:
                raise click.ClickException(errors)
        ends = [list(map(float, (run / "clock").read_text().split()))[_WARM_UP - 1 :] for run in runs]
    return [later - earlier for times in ends for earlier, later in pairwise(times)]


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON: two processes' speed-up.")
@click.option("--rounds", default=2, help="Runs of each kind, in turn.")
@click.option("--updates", default=6, help="Timed updates in a run.")
@click.option("-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change the config.")
def main(as_json: bool, rounds: int, updates: int, assignments: Sequence[str]) -> None:
    """Measure all three."""
    values, on_gpus = load_config("cheetah_vel_prompt_dt_paper"), torch.cuda.device_count() > 1
    changes = {
        "dataset.episodes_per_task": 20,
        "env.test_tasks": [2, 7],
        "evaluator.episodes_per_task": 1,
        "pipeline": {"threads": 1, "device": "auto" if on_gpus else "cpu", "train_iter": _WARM_UP + updates},
        "hooks.clock.import_names": [Path(__file__).stem],
    }
    apply_overrides(values, changes | parse_overrides(assignments))
    half = [
        "-m",
        "serial_pipeline",
        "-o",
        f"policy.learn.batch_size={values['policy']['learn']['batch_size'] // 2}",
    ]
    kinds = {
        "one process": [["-m", "serial_pipeline"]],
        "two processes": [["-m", "distributed_pipeline", "--nproc", "2"]],
        "two separate halves": [
            [*half, "-o", f"pipeline.device={f'cuda:{n}' if on_gpus else 'cpu'}"] for n in (0, 1)
        ],
    }
    seconds: dict[str, list[float]] = {name: [] for name in kinds}
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(values))
        for _ in range(rounds):
            for name, commands in kinds.items():
                seconds[name] += seconds_of_updates(config, commands)
    rates = {name: 1 / statistics.median(times) for name, times in seconds.items()}
    rows = [(name, rate, rate / rates["one process"]) for name, rate in rates.items()]
    click.echo(tabulate(rows, ("GPUs" if on_gpus else "CPU", "updates a second", "speed-up"), floatfmt=".2f"))
    if as_json:
        click.echo(json.dumps({"two_processes": rates["two processes"] / rates["one process"]}))


if __name__ == "__main__":
    main()
