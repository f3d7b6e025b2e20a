"""Train every method on every family, and write the comparison as table.md and table.csv.

Finished runs are skipped and stopped ones resumed, so the same command continues where it ended.
Name families to run those alone: `python entry/comparison_table.py point_robot --jobs 2`.
"""

import csv
import io
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

import dingen
from dingen.cli.messages import errors_as_messages
from dingen.config.overrides import parse_overrides
from dingen.modes.launch import plan
from dingen.run.folder import RunFolder
from dingen.run.result import finished_result
from dingen.tasks.episodes.generate import behaviour_rollouts
from dingen.utils.files import write_json, write_text

_MAIN_METHODS = {"prompt_dt": "Prompt-DT", "metadiffuser": "MetaDiffuser"}
_BASELINES = {"mt_dt": "MT-DT", "mt_bc": "MT-BC", "prompt_bc": "Prompt-BC", "mt_bc_finetune": "Fine-tuned BC"}
_METHODS = _MAIN_METHODS | _BASELINES
# Each family, with the papers' returns where their environment is comparable with ours.
_PUBLISHED: dict[str, dict[str, float]] = {
    "point_robot": {"metadiffuser": -4.48},
    "cheetah_vel": {"prompt_dt": -34.4, "metadiffuser": -45.9},
    "cheetah_dir": {"prompt_dt": 927, "metadiffuser": 936},
    "ant_dir": {"prompt_dt": 410},
    "hopper_param": {},
    "walker_param": {},
    "ml1_reach": {},
    "ml1_pick_place": {},
}
_REFERENCE_EPISODES = 10
_REFERENCES: dict[str, Any] = {"behaviour": "expert", "random": "random"}


@dataclass(frozen=True)
class Run:
    """One seed of one cell."""

    family: str
    method: str
    job: dingen.Job
    folder: RunFolder

    def result(self) -> dingen.Result | None:
        """Return the result if the run has finished."""
        return finished_result(self.folder)


def planned(
    out: Path, families: Sequence[str], seeds: Sequence[int], assignments: Sequence[str]
) -> list[Run]:
    """Check every run before the first starts. A folder that was made with other settings is refused."""
    runs = []
    for seed in seeds:
        for method in _METHODS:
            for family in families:
                if (name := f"{family}_{method}") not in dingen.CONFIG_REGISTRY.names():
                    continue
                folder = RunFolder(out / name / f"seed{seed}")
                (job,) = plan("serial_pipeline", name, [seed], parse_overrides(assignments), None, False)
                if folder.holds_run() and _settings(_stored_job(folder), job) != _settings(job, job):
                    raise dingen.UserError(
                        f"{folder.path} was made with other settings. Remove it, or choose another --out."
                    )
                runs.append(Run(family, method, job, folder))
    return runs


def _stored_job(folder: RunFolder) -> dingen.Job:
    """Plan from the folder's own config, so that settings added since then take their defaults."""
    return plan("serial_pipeline", None, [], {}, folder.path, True)[0]


def _settings(job: dingen.Job, planned_job: dingen.Job) -> dict[str, Any]:
    """Leave out the threads, and a length that the policy is to take from the data."""
    config, is_open = job.config.to_dict(), planned_job.config.pipeline.has_default_length
    derives = dingen.POLICY_REGISTRY.get(job.config.policy.type).chooses_length(job.config.policy)
    left_out = {"threads": None} | ({"train_iter": None} if is_open and derives else {})
    return {**config, "pipeline": config["pipeline"] | left_out}


def train(runs: Sequence[Run], assignments: Sequence[str], jobs: int) -> None:
    """Run those that have not finished, each in a process of its own. One that fails stops no other."""
    shares = [f"pipeline.threads={max(1, (os.cpu_count() or 1) // jobs)}"] if jobs > 1 else []
    options = [word for assignment in (*shares, *assignments) for word in ("-o", assignment)]

    def start(run: Run) -> None:
        command = [sys.executable, "-m", "dingen", "-m", "serial_pipeline", "-c", run.folder.path.parent.name]
        command += ["-s", str(run.job.config.seed), f"--run-dir={run.folder.path}", "--resume", *options]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        result, last_line = run.result(), ended.stderr.strip().rpartition("\n")[2]
        click.echo(f"{run.folder.path}: {f'{result.score:.2f}' if result else last_line}")

    waiting = [run for run in runs if not run.result()]
    click.echo(f"{len(runs) - len(waiting)} of {len(runs)} runs have finished already.")
    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(start, waiting))
    finally:
        pool.shutdown(cancel_futures=True)


def reference_rows(run: Run, out: Path) -> list[dict[str, Any]]:
    """Play the behaviour policy and a random one on the run's scored tasks, or read what they got before."""
    family = dingen.ENV_REGISTRY.build(run.job.config.env)
    tasks = list(family.split(run.job.config.evaluator.split).evaluation)
    identity = [run.job.config.to_dict()["env"], tasks, family.data_version("expert")]
    path = out / f"{run.family}_references.json"
    if path.exists() and (stored := json.loads(path.read_bytes()))["identity"] == identity:
        return stored["rows"]
    rows = []
    for name, quality in _REFERENCES.items():
        played = behaviour_rollouts(family, quality, tasks, _REFERENCE_EPISODES)
        mean = statistics.fmean(rollout.episode.rewards.sum() for rollout in played)
        success = statistics.fmean(bool(each.succeeded) for each in played) if family.success_key else None
        rows.append({"family": run.family, "method": name, "mean": mean, "success": success})
    write_json(path, {"identity": identity, "rows": rows})
    return rows


def method_row(family: str, method: str, results: Sequence[dingen.Result]) -> dict[str, Any]:
    """Sum up one cell's seeds."""
    scores = [result.score for result in results if result.score is not None]
    successes = [row["success"] for result in results for row in result.table if "success" in row]
    return {
        "family": family,
        "method": method,
        "mean": statistics.fmean(scores),
        "std": statistics.stdev(scores) if len(scores) > 1 else None,
        "seeds": len(scores),
        "success": statistics.fmean(successes) if successes else None,
        "minutes": statistics.median(result.wall_seconds for result in results) / 60,
        "paper": _PUBLISHED[family].get(method),
        "scored_on": results[0].scored_on,
    }


def table_rows(runs: Sequence[Run], out: Path) -> list[dict[str, Any]]:
    """Return a row for each cell whose seeds have all finished, and for each family's references."""
    rows = []
    for family in dict.fromkeys(run.family for run in runs):
        family_runs, cells = [run for run in runs if run.family == family], []
        for method in dict.fromkeys(run.method for run in family_runs):
            results = [run.result() for run in family_runs if run.method == method]
            if all(results):
                cells.append(method_row(family, method, list(filter(None, results))))
        rows += [*cells, *reference_rows(family_runs[0], out)] if cells else []
    return rows


def as_markdown(rows: Sequence[Mapping[str, Any]]) -> str:
    """Lay the rows out with a family on each line and a method in each column."""
    lines = []
    for family in dict.fromkeys(row["family"] for row in rows):
        cells = {row["method"]: row for row in rows if row["family"] == family}
        behaviour, random = cells["behaviour"]["mean"], cells["random"]["mean"]
        best = max((cells[method]["mean"] for method in _MAIN_METHODS if method in cells), default=None)
        decimals = 2 if abs(behaviour) < 10 else 1 if abs(behaviour) < 100 else 0
        published = [f"{_METHODS[method]} {value:g}" for method, value in _PUBLISHED[family].items()]
        lines.append(
            [
                f"`{family}`",
                *(_cell(cells[name], decimals) if name in cells else "" for name in _METHODS | _REFERENCES),
                "" if best is None else f"{(best - random) / (behaviour - random):.0%}",
                ", ".join(published),
            ]
        )
    headers = ["Family", *_METHODS.values(), "Behaviour", "Random", "Gap closed", "The papers"]
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True) + "\n"


def _cell(row: Mapping[str, Any], decimals: int) -> str:
    text = f"{row['mean']:.{decimals}f}"
    text += "" if row.get("std") is None else f" ± {row['std']:.{decimals}f}"
    text += "" if row["success"] is None else f", {row['success']:.0%} solved"
    return text + (f" ({row['minutes']:.1f} min)" if "minutes" in row else "")


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Write the rows as they are, unrounded."""
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@click.command(help=__doc__)
@click.argument("families", nargs=-1, type=click.Choice(list(_PUBLISHED)), metavar="[FAMILY]...")
@click.option("--out", type=Path, default="runs/comparison", metavar="DIR", help="Holds the runs and tables.")
@click.option("-s", "--seed", "seeds", type=int, multiple=True, default=(0, 1, 2), help="Repeatable.")
@click.option("-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting of every run.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Runs at a time. They share the cores out.")
def main(
    families: Sequence[str], out: Path, seeds: Sequence[int], assignments: Sequence[str], jobs: int
) -> None:
    """Train what is missing, and write the tables."""
    with errors_as_messages(debug=False):
        runs = planned(out, list(dict.fromkeys(families or _PUBLISHED)), sorted(set(seeds)), assignments)
        out.mkdir(parents=True, exist_ok=True)
        train(runs, assignments, jobs)
        if rows := table_rows(runs, out):
            write_text(out / "table.csv", as_csv(rows))
            write_text(out / "table.md", as_markdown(rows))
            click.echo(f"\n{as_markdown(rows)}\nWrote table.md and table.csv in {out}")
        if failed := sum(not run.result() for run in runs):
            raise dingen.UserError(
                f"{failed} runs did not finish. Mend the errors above, and run this again."
            )


if __name__ == "__main__":
    main()
