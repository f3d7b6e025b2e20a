"""Train the meta-RL policies at their defaults, and write the table of docs/adaptation.md.

Some runs are scored in further ways, such as under a control. Finished work is skipped, so the same
command continues where it ended.
"""

import json
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import click
from tabulate import tabulate

import dingen
from dingen.cli.messages import errors_as_messages
from dingen.modes.launch import plan, run_job
from dingen.utils.files import write_json, write_text

_ADAPTING = {"evaluator.type": "adaptation"}
_SHOWN = {"evaluator.type": "meta"}
# Each way of scoring a run, as the overrides of `dingen -m eval`.
_SCORINGS: dict[str, dict[str, Any]] = {
    "no demonstration": _ADAPTING,
    "demonstration": _SHOWN,
    "shuffled rewards": _ADAPTING | {"evaluator.shuffle_rewards": True},
    "no guide": _SHOWN | {"policy.guide.reward_weight": 0, "policy.guide.dynamics_weight": 0},
}


class Cell(NamedTuple):
    """A policy on one set of logs, with the scorings that it gets besides its default one."""

    policy: str
    family: str
    quality: str
    further: tuple[str, ...] = ()


_CELLS = (
    Cell("belief", "cheetah_vel", "expert", ("demonstration",)),
    Cell("belief", "cheetah_vel", "mixed", ("demonstration", "shuffled rewards")),
    Cell("belief", "cheetah_vel", "medium"),
    Cell("belief", "point_robot", "mixed", ("demonstration", "shuffled rewards")),
    Cell("belief", "point_robot", "random"),
    Cell("belief", "ant_dir", "mixed", ("shuffled rewards",)),
    Cell("belief", "hopper_param", "mixed"),
    Cell("belief", "ml1_reach", "mixed"),
    Cell("metadiffuser", "cheetah_vel", "expert", ("no demonstration",)),
    Cell("metadiffuser", "cheetah_vel", "mixed", ("no demonstration", "shuffled rewards")),
    Cell("metadiffuser", "point_robot", "mixed", ("no demonstration",)),
    Cell("metadiffuser", "point_robot", "random", ("no guide",)),
    Cell("metadiffuser", "ml1_reach", "medium", ("no guide",)),
    Cell("metadiffuser", "ml1_reach", "expert"),
    Cell("metadiffuser", "ml1_pick_place", "expert"),
    Cell("prompt_dt", "cheetah_vel", "expert", ("no demonstration",)),
    Cell("prompt_dt", "cheetah_vel", "mixed", ("no demonstration", "shuffled rewards")),
    Cell("prompt_dt", "point_robot", "mixed", ("no demonstration",)),
)


def measure(cell: Cell, seed: int, out: Path, train_iter: int | None) -> dict[str, Any]:
    """Train one seed on one thread, and score it in each way."""
    folder = out / "-".join(cell[:3]) / f"seed{seed}"
    if (stored := folder / "scores.json").exists():
        return json.loads(stored.read_bytes())
    config = {
        "env": {"type": cell.family},
        "dataset": {"quality": cell.quality},
        "policy": {"type": cell.policy},
        "pipeline": {"threads": 1, "eval_freq": 0},
    }
    run = dingen.serial_pipeline(config, seed, run_dir=folder, train_iter=train_iter, resume=True)
    results = {"no demonstration" if run.by_episode else "demonstration": run}
    for name in cell.further:
        results[name] = run_job(plan("eval", None, [], _SCORINGS[name], folder, False)[0])
    scores = {name: result.score for name, result in results.items()} | {"minutes": run.wall_seconds / 60}
    if "no demonstration" in results:
        scores["first episode"] = results["no demonstration"].by_episode[0]
    for key in ("logs", "best of logs"):
        # A column that would repeat the demonstrations' is left out of a table.
        scores[key] = statistics.fmean(row[key if key in row else "demonstrations"] for row in run.table)
    write_json(stored, scores)
    return scores


def as_markdown(measured: Mapping[Cell, Sequence[Mapping[str, Any]]]) -> str:
    """Give each cell a row of means and standard deviations over its seeds."""
    columns = ("logs", "best of logs", "first episode", *_SCORINGS)
    lines = []
    for cell, seeds in measured.items():
        size = abs(seeds[0]["best of logs"])
        decimals = 2 if size < 15 else 1 if size < 100 else 0
        figures = [_figure([scores[key] for scores in seeds if key in scores], decimals) for key in columns]
        minutes = statistics.median(scores["minutes"] for scores in seeds)
        lines.append([f"`{cell.policy}`", f"`{cell.family}`, {cell.quality}", *figures, f"{minutes:.1f}"])
    headers = [
        "Policy",
        "Data",
        "Logs",
        "Their best",
        "Episode 1",
        "Last episode",
        "Shown",
        "Shuffled",
        "Unguided",
    ]
    return tabulate(lines, [*headers, "Minutes"], tablefmt="github", disable_numparse=True) + "\n"


def _figure(values: Sequence[float], decimals: int) -> str:
    if not values:
        return ""
    std = f" ± {statistics.stdev(values):.{decimals}f}" if len(set(values)) > 1 else ""
    return f"{statistics.fmean(values):.{decimals}f}{std}"


@click.command(help=__doc__)
@click.argument("words", nargs=-1, metavar="[POLICY | FAMILY | QUALITY]...")
@click.option(
    "--out", type=Path, default="runs/adaptation", metavar="DIR", help="Holds the runs and table.md."
)
@click.option("-s", "--seed", "seeds", type=int, multiple=True, default=(0, 1, 2), help="Repeatable.")
@click.option("--train-iter", type=click.IntRange(3), help="Shorten every run, to try the script.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Runs at a time, each on one thread.")
def main(words: Sequence[str], out: Path, seeds: Sequence[int], train_iter: int | None, jobs: int) -> None:
    """Measure the cells that have all of these words, and write their table."""
    cells = [cell for cell in _CELLS if set(words) <= set(cell[:3])]
    if not cells:
        raise click.UsageError(
            f"No cell has all of {', '.join(words)}. Name a policy, a family or a quality."
        )
    with errors_as_messages(debug=False):
        with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
            work = {
                cell: [pool.submit(measure, cell, s, out, train_iter) for s in set(seeds)] for cell in cells
            }
            table = as_markdown({cell: [each.result() for each in futures] for cell, futures in work.items()})
        write_text(out / "table.md", table)
    click.echo(f"\n{table}\nWrote {out / 'table.md'}")


if __name__ == "__main__":
    main()
