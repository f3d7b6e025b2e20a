"""Plot online runs' scores by environment steps and by time, and print the scores as a table.

Each argument is LABEL=FOLDER, where the folder holds one run, or one for each seed. A line is the mean
over seeds, and its band spans their lowest and highest. Time counts from the first training step.
"""

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from dingen.run.folder import RunFolder
from dingen.run.result import finished_result
from dingen.utils.figures import figure

_AXES = ("millions of environment steps", "seconds")


def curve(folder: RunFolder) -> np.ndarray:
    """Return rows of steps, seconds and score, starting before training."""
    result, lines = finished_result(folder), folder.read_metrics()
    if result is None or not result.env_step:
        raise click.UsageError(f"{folder.path} holds no finished online run. Name the folder of one.")
    began = lines[0]["wall_seconds"] - lines[0]["env_step"] / lines[0]["steps_per_second"]
    rows = [
        (line["env_step"] / 1e6, line["wall_seconds"] - began, line["score"])
        for line in lines
        if "score" in line
    ]
    return np.array([(0.0, 0.0, result.initial_score), *rows])


def curves(path: Path) -> np.ndarray:
    """Return [seeds, evaluations, 3]."""
    found = [curve(RunFolder(folder)) for folder in RunFolder(path).seed_folders().values() or [path]]
    if any(not np.array_equal(points[:, 0], found[0][:, 0]) for points in found):
        raise click.UsageError(
            f"The seeds in {path} were scored at different steps. Run them with one config."
        )
    return np.stack(found)


def summary(scores: np.ndarray) -> str:
    """Return the mean, with the standard deviation if there are several."""
    return figure(scores.mean()) + (f" ± {figure(scores.std(ddof=1))}" if len(scores) > 1 else "")


@click.command(help=__doc__)
@click.argument("runs", metavar="LABEL=FOLDER...", nargs=-1, required=True)
@click.option("--out", type=Path, required=True, help="The .png file to write.")
def main(runs: Sequence[str], out: Path) -> None:
    """Draw the curves."""
    groups = {label or path: curves(Path(path)) for label, _, path in (run.rpartition("=") for run in runs)}
    drawing = Figure(figsize=(9, 3.2), layout="constrained")
    for index, axes in enumerate(drawing.subplots(1, 2, sharey=True)):
        for label, seeds in groups.items():
            places, scores = seeds[:, :, index].mean(0), seeds[:, :, 2]
            (line,) = axes.plot(places, scores.mean(0), ".-", label=label.replace("$", r"\$"))
            axes.fill_between(
                places, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.15, linewidth=0
            )
        axes.set(xlabel=_AXES[index], ylabel="" if index else "return", xlim=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    drawing.savefig(out, dpi=110)
    for label, seeds in groups.items():
        rows = [
            (f"{at[0, 0]:.2f}", f"{at[:, 1].mean():.0f}", summary(at[:, 2])) for at in seeds.swapaxes(0, 1)
        ]
        click.echo(
            f"\n{label}, {len(seeds)} seeds\n{tabulate(rows, (*_AXES, 'return'), disable_numparse=True)}"
        )


if __name__ == "__main__":
    main()
