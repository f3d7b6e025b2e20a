"""`dingen -m MODE`: run each seed and print its result."""

import logging
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from dingen.cli.detached import end_with_grid, outlive_readers
from dingen.cluster.place import find_place
from dingen.config.overrides import parse_overrides
from dingen.errors import TrainingError, UserError
from dingen.modes.base import Job
from dingen.modes.launch import plan, run_job, with_length
from dingen.registry import PIPELINE_REGISTRY
from dingen.run.folder import RunFolder
from dingen.run.result import Result
from dingen.utils.figures import column_formats, figure
from dingen.utils.limits import MOST_PROCESSES
from dingen.utils.system.cores import usable_cores
from dingen.utils.text import printable

_PROCESSES_ANYWHERE = 16


def run_mode(
    mode: str,
    config: str | None,
    seeds: Sequence[int],
    assignments: Sequence[str],
    run_dir: str | None,
    train_iter: int | None,
    env_step: int | None,
    resume: bool,
    nproc: int | None,
) -> None:
    """Run the mode once for each seed, and after several print their mean and standard deviation."""
    outlive_readers()
    end_with_grid()
    overrides = with_length(parse_overrides(assignments), train_iter, env_step)
    is_distributed = mode in ("distributed_pipeline", "sebulba_pipeline")
    place = find_place() if is_distributed else None
    if nproc and not is_distributed:
        raise UserError(
            f"--nproc is for -m distributed_pipeline and sebulba_pipeline, not {mode}. Change the mode, "
            "or leave it out."
        )
    if nproc and nproc > (most := min(MOST_PROCESSES, max(_PROCESSES_ANYWHERE, 2 * usable_cores()))):
        raise UserError(f"--nproc is {nproc}, and the limit on this machine is {most}. Lower it.")
    if nproc and place and nproc != place.size:
        raise UserError(
            f"--nproc is {nproc}, but this is one of a launcher's {place.size} processes. Leave it out."
        )
    if mode == "benchmark":
        return _run_benchmark(config, seeds, overrides, run_dir)
    jobs, scores = plan(mode, config, seeds, overrides, run_dir, resume), {}
    if is_distributed and place is None:
        options = {"-c": config, "--run-dir": run_dir, "--train-iter": train_iter, "--env-step": env_step}
        pairs = [
            ("-m", mode),
            *options.items(),
            *(("-s", s) for s in seeds),
            *(("-o", a) for a in assignments),
        ]
        words = [str(word) for pair in pairs if pair[1] is not None for word in pair]
        _start_ranks(
            jobs[0], nproc, words + ["--resume"] * resume + ["--debug"] * click.get_current_context().obj
        )
    if place and place.rank:
        logging.getLogger("dingen").setLevel(logging.ERROR)
    results: Iterable[Result] = map(run_job, jobs)
    if mode == "serial_pipeline" and len(jobs) > 1:
        results = _side_by_side(jobs)
    for result in results:
        if place and place.rank:
            continue
        _print_result(result)
        if result.score is not None:
            scores[result.seed] = result.score
    if len(scores) > 1:
        each = ", ".join(f"seed {seed}: {figure(score)}" for seed, score in scores.items())
        mean, std = figure(statistics.mean(scores.values())), figure(statistics.stdev(scores.values()))
        click.echo(f"\nMean score over {len(scores)} seeds: {mean} ± {std} standard deviation ({each})")


def _side_by_side(jobs: Sequence[Job]) -> Iterator[Result]:
    """Yield each seed's result. Those that cannot run side by side run here, in turn."""
    from dingen.cli.seeds import SideBySide, gains_from_processes

    apart = SideBySide(jobs, debug=click.get_current_context().obj)
    if gains_from_processes(jobs):
        apart.run()
    for job in jobs:
        if job.config.seed in apart.results:
            yield apart.results[job.config.seed]
        elif not apart.status:
            yield run_job(job)
    if apart.status:
        sys.exit(apart.status)


def _start_ranks(job: Job, count: int | None, words: list[str]) -> None:
    """Run this command again as each rank, and exit as they do. For one process, just return."""
    from dingen.cluster.launcher import run_ranks

    pipeline = PIPELINE_REGISTRY.build(job.config.pipeline)
    count = count or pipeline.usual_processes()
    if count > 1:
        pipeline.check_size(job.config, count, count)
        sys.exit(run_ranks([sys.executable, "-m", "dingen", *words], count))


def _run_benchmark(
    config: str | None, seeds: Sequence[int], overrides: dict[str, Any], run_dir: str | None
) -> None:
    from dingen.modes.benchmark import RESULTS, Benchmark
    from dingen.report.tables import as_text

    outcome = Benchmark(config, seeds, overrides, run_dir).run()
    if outcome.sweep:
        click.echo(f"\n{outcome.sweep}")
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
        rows = [
            {key: printable(cell) if isinstance(cell, str) else cell for key, cell in row.items()}
            for row in rows
        ]
        # A name such as 007 or 1e3 is no number.
        names = [index for index, key in enumerate(rows[0]) if key == "name"]
        click.echo(
            "\n" + tabulate(rows, "keys", floatfmt=column_formats(rows), disable_numparse=names) + "\n"
        )
    if result.reason:
        click.echo(f"Ended at iteration {result.train_iter}: {result.reason}")
    for warning in result.warnings:
        click.echo(f"Warning: {printable(warning)}")
    if result.by_episode:
        click.echo(f"Mean return by episode: {', '.join(map(figure, result.by_episode))}")
    if result.score is not None:
        before = "" if result.initial_score is None else f" ({figure(result.initial_score)} before training)"
        facts = f"seed {result.seed}, {result.wall_seconds:.0f} s"
        click.echo(f"Score on {result.scored_on}: {figure(result.score)}{before}, {facts}")
    if (report := RunFolder(result.run_dir).report).exists():
        click.echo(f"Report: {report}")
