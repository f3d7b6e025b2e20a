"""`dingen -m MODE`: run each seed and print its result."""

import statistics
from collections.abc import Sequence
from typing import Any

import click

from dingen.config.overrides import parse_overrides
from dingen.errors import TrainingError
from dingen.pipelines.launch import length_overrides, plan, run_job
from dingen.run.folder import RunFolder
from dingen.run.result import Result
from dingen.utils.figures import column_formats, figure


def run_mode(
    mode: str,
    config: str | None,
    seeds: Sequence[int],
    assignments: Sequence[str],
    run_dir: str | None,
    train_iter: int | None,
    env_step: int | None,
    resume: bool,
) -> None:
    """Run the mode once for each seed, and after several print their mean and spread."""
    overrides = parse_overrides(assignments) | length_overrides(train_iter, env_step)
    if mode == "benchmark":
        return _run_benchmark(config, seeds, overrides, run_dir)
    scores = {}
    for job in plan(mode, config, seeds, overrides, run_dir, resume):
        result = run_job(job)
        _print_result(result)
        if result.score is not None:
            scores[result.seed] = result.score
    if len(scores) > 1:
        each = ", ".join(f"seed {seed}: {figure(score)}" for seed, score in scores.items())
        mean, spread = figure(statistics.mean(scores.values())), figure(statistics.stdev(scores.values()))
        click.echo(f"\nMean score over {len(scores)} seeds: {mean} ± {spread} standard deviation ({each})")


def _run_benchmark(
    config: str | None, seeds: Sequence[int], overrides: dict[str, Any], run_dir: str | None
) -> None:
    from dingen.compare.tables import as_text
    from dingen.pipelines.benchmark import RESULTS, Benchmark

    outcome = Benchmark(config, seeds, overrides, run_dir).run()
    if outcome.comparison:
        click.echo(f"\n{as_text(outcome.comparison)}\nWrote {', '.join(RESULTS)} in {outcome.root}")
    if outcome.failures:
        count = f"{len(outcome.failures)} of {outcome.cells} cells failed"
        raise TrainingError(
            "\n".join([f"{count}. Run the same command to try those again.", *outcome.failures])
        )


def _print_result(result: Result) -> None:
    from tabulate import tabulate  # A mistyped config should not wait for this import.

    if rows := result.rows():
        click.echo("\n" + tabulate(rows, headers="keys", floatfmt=column_formats(rows)) + "\n")
    if result.reason:
        click.echo(f"Ended at iteration {result.train_iter}: {result.reason}")
    if result.score is not None:
        before = "" if result.initial_score is None else f" ({figure(result.initial_score)} before training)"
        facts = f"seed {result.seed}, {result.wall_seconds:.0f} s"
        click.echo(f"Score on {result.scored_on}: {figure(result.score)}{before}, {facts}")
    if result.initial_score is not None:
        click.echo(f"Report: {RunFolder(result.run_dir).report}")
