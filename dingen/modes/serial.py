"""The `serial_pipeline` mode: train and evaluate in one process."""

import logging
import os
import shlex
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from dingen.cluster.world import ALONE, World
from dingen.errors import Interrupted, UserError
from dingen.modes.assembly import Assembly, assemble
from dingen.modes.base import Job, Pipeline
from dingen.modes.pretraining import starting_checkpoint
from dingen.modes.resume import check_same_result, check_same_run, checkpoint_to_resume, resumed_progress
from dingen.policies.algorithm import Algorithm
from dingen.registry import PIPELINE_REGISTRY, POLICY_REGISTRY
from dingen.report.run_page import write_report
from dingen.run.checkpoint import Checkpoint, set_aside_after
from dingen.run.clips import ClipFolder
from dingen.run.folder import RunFolder
from dingen.run.restore import load_weights
from dingen.run.result import Result, Status, finished_result
from dingen.sources.base import Source
from dingen.tasks.base import EarlierTasks, Feed
from dingen.train.hooks import build_hooks
from dingen.train.loop import Training
from dingen.train.progress import Progress, stage_ends
from dingen.utils.files import write_json
from dingen.utils.system.threads import take_cores
from dingen.utils.text import listed

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opening:
    """What rank 0 sends the others to start from, so that they need not see the run folder."""

    folder: Path
    spec: Any
    progress: Progress
    parts: dict[str, dict[str, torch.Tensor]]


@PIPELINE_REGISTRY.register("serial_pipeline")
class SerialPipeline(Pipeline):
    """Trains, evaluates and reports, in one process."""

    # Where seeds share the machine, this is told that training is about to begin, and returns its threads.
    _on_loaded: Callable[[], int] | None = None

    def check(self, jobs: list[Job]) -> None:
        """Refuse to be each of torchrun's processes, which would all do the same run."""
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise UserError(
                "torchrun has started several processes, but this mode uses one. Use -m distributed_pipeline."
            )
        if self.config.shard and not jobs[0].resume:
            raise UserError(
                "pipeline.shard divides a model among processes, but this mode uses one. Use -m "
                "distributed_pipeline --nproc N, or set it to false."
            )
        self.check_folders(jobs)

    def check_folders(self, jobs: list[Job]) -> None:
        """Refuse a folder that holds a run, unless it is this one and is to be resumed."""
        for job in jobs:
            if folder := _given_folder(job):
                _check_folder(job, folder)

    def run(self, job: Job) -> Result:
        """Train one seed."""
        return self.lead(job, ALONE, None)

    def lead(self, job: Job, world: World, device: torch.device | None) -> Result:
        """Train as rank 0, which may be the only one. No folder is made until everything has been checked."""
        started, config = time.perf_counter(), job.config
        folder = _given_folder(job)
        with ExitStack() as claim:
            checkpoint = earlier = None
            if resuming := bool(job.resume and folder and folder.holds_run()):
                assert folder is not None
                claim.enter_context(folder.claimed())
                earlier = finished_result(folder)
                checkpoint = checkpoint_to_resume(folder, is_finished=earlier is not None)
            elif job.resume:
                _log.info("There is no run to resume, so a new one starts.")
            start = checkpoint or starting_checkpoint(config)
            trained_for = start and start.spec_for(POLICY_REGISTRY.get(config.policy.type))
            tasks = EarlierTasks.of(start.progress) if start else None
            assembly = assemble(config, True, trained_for, world, device, tasks, fine_tunes=not checkpoint)
            source, progress = self._prepare(assembly, start, checkpoint)
            hooks = build_hooks(config)
            folder = folder or RunFolder.new(config.folder_name, config.seed)
            if not resuming:
                claim.enter_context(folder.claimed())
                folder.check_free()
            # Once it is sharded, this rank holds too little of the policy to send it.
            whole = _starting_parts(assembly, source, checkpoint) if assembly.execution.shard_on else None
            training = Training(assembly, source, hooks, folder, progress, started)
            if checkpoint:
                training.restore(checkpoint.tensors)
                set_aside_after(folder, checkpoint)
            if earlier and (training.finished or not checkpoint):
                check_same_result(folder, earlier, assembly, has_checkpoint=checkpoint is not None)
                if not folder.report.exists():
                    write_report(folder, earlier)
                _log.info("The run had already finished.")
                world.leaders(None)
                return earlier
            if world.size > 1:
                world.leaders(Opening(folder.path, assembly.policy.spec, progress, whole or training.parts()))
            del whole
            overrides = dict(job.overrides)
            if self._on_loaded:
                # They are stored, so that the run resumes to the same bits on its own too.
                config.pipeline.threads = overrides["pipeline.threads"] = self._on_loaded()
                take_cores(config.pipeline.threads)
            folder.write_overrides(overrides)
            return _train(training, assembly)

    def feed(self, assembly: Assembly, fit_statistics: bool) -> Feed:
        """Build what the run learns from."""
        return assembly.feed(fit_statistics)

    def _prepare(
        self, assembly: Assembly, start: Checkpoint | None, checkpoint: Checkpoint | None
    ) -> tuple[Source, Progress]:
        """Give the policy its starting weights, and work out the run's length."""
        if start:
            load_weights(assembly.policy, start)
        feed = self.feed(assembly, fit_statistics=start is None)
        if self.config.has_default_length and feed.usual_length:
            # The stored config then has the length that was used.
            self.config.train_iter = assembly.config.pipeline.train_iter = feed.usual_length
        _warn_of_unused_epochs(assembly.policy, feed.usual_length, self.config.train_iter)
        if self.config.env_step and not feed.source.is_online:
            raise UserError(
                "--env-step (pipeline.env_step) is set, but this policy learns from logged data and takes no "
                "environment steps. Use --train-iter."
            )
        limits = [
            self.config.train_iter,
            self.config.env_step and feed.source.iterations_for(self.config.env_step),
        ]
        ends = stage_ends(assembly.policy.stages(), min(limit for limit in limits if limit))
        _warn_of_what_never_trains(assembly.policy, ends)
        trained_tasks = sorted({*feed.tasks, *(start.progress["trained_tasks"] if start else ())})
        progress = Progress(ends, trained_tasks, feed.fingerprint, task_ids=assembly.task.ids_by_name())
        progress.test_tasks = list(assembly.task.split("test").evaluation)
        return feed.source, resumed_progress(checkpoint, progress) if checkpoint else progress


def _starting_parts(
    assembly: Assembly, source: Source, checkpoint: Checkpoint | None
) -> dict[str, dict[str, torch.Tensor]]:
    return {
        "policy": assembly.policy.state_dict(),
        "learner": checkpoint.tensors("learner") if checkpoint else {},
        "source": checkpoint.tensors("source") if checkpoint else source.state_dict(),
    }


def _warn_of_unused_epochs(policy: Algorithm, in_epochs: int | None, train_iter: int | None) -> None:
    if (epochs := getattr(policy.config, "epochs", None)) and in_epochs not in (None, train_iter):
        _log.warning(
            "policy.epochs=%d would be %d iterations, but it has no effect where `pipeline` gives a length. "
            "To use it, add -o pipeline.train_iter=null.",
            epochs,
            in_epochs,
        )


def _warn_of_what_never_trains(policy: Algorithm, ends: Sequence[int]) -> None:
    if idle := policy.idle_parameters():
        _log.warning(
            "No update trains %s. Add them to one, or freeze them with requires_grad_.", listed(idle)
        )
    for stage, (start, end) in zip(policy.stages(), pairwise([0, *ends]), strict=True):
        for update in (update for update in stage.updates if update.start >= end - start):
            _log.warning(
                "The update '%s' sits out the first %d iterations, and the run has %d, so it never trains.",
                update.name,
                update.start,
                end - start,
            )


def _given_folder(job: Job) -> RunFolder | None:
    if job.run_dir is not None:
        return RunFolder(job.run_dir)
    return RunFolder.newest(job.config.folder_name, job.config.seed) if job.resume else None


def _check_folder(job: Job, folder: RunFolder) -> None:
    if job.resume:
        check_same_run(folder, job.config)
    else:
        folder.check_free()


def _train(training: Training, assembly: Assembly) -> Result:
    folder, world, device = training.folder, assembly.execution.world, training.policy.device
    write_json(folder.config, training.config.to_dict())
    for outdated in (folder.result, folder.evaluation, folder.report):
        outdated.unlink(missing_ok=True)
    ClipFolder(folder.video).clear()
    size = sum(parameter.numel() for parameter in training.policy.parameters())
    _log.info(
        "Training %s (%s weights) on %s, in %s",
        training.config.policy.type,
        f"{size:,}",
        f"{world.size} processes ({device.type})" if world.size > 1 else device,
        folder.path,
    )
    if world.watchdog:
        world.watchdog.on_loss = lambda reason: _record(training, assembly, "failed", reason)
    try:
        training.run()
    except BaseException as error:
        # The first error is the one to show, even if a full disk stops its record too.
        with suppress(OSError):
            status: Status = "failed" if isinstance(error, Exception) else "interrupted"
            _conclude(training, assembly, status, f"{type(error).__name__}: {error}")
        raise
    number = training.signals.received
    if number is None or (training.finished and training.evaluation):
        result = _conclude(training, assembly, "finished", training.progress.stop_reason)
    else:
        result = _conclude(training, assembly, "interrupted", f"Stopped by {signal.Signals(number).name}")
    if number is not None:
        mode = training.config.pipeline.type + (f" --nproc {world.size}" if world.size > 1 else "")
        raise Interrupted(
            f"Stopped at iteration {training.train_iter}, and saved. Continue with:\n"
            f"dingen -m {mode} --resume --run-dir {shlex.quote(str(folder.path))}",
            number,
        )
    return result


def _conclude(training: Training, assembly: Assembly, status: Status, reason: str | None) -> Result:
    result = _record(training, assembly, status, reason)
    try:
        # The result is on the disk by now, so nothing that happens while drawing can cost it.
        if status == "finished" and assembly.evaluator.makes_clips and training.signals.received is None:
            ClipFolder(training.folder.video).write(assembly.evaluator.clips())
    finally:
        write_report(training.folder, result)
    return result


def _record(training: Training, assembly: Assembly, status: Status, reason: str | None) -> Result:
    folder, progress = training.folder, training.progress
    if evaluation := training.evaluation if status == "finished" else None:
        write_json(folder.evaluation, asdict(evaluation) | {"initial": progress.initial_evaluation})
    facts: dict[str, Any] = {
        "train_iter": training.train_iter,
        "env_step": training.source.env_step,
        "reason": reason,
    }
    facts |= {"initial_score": progress.initial_score, "wall_seconds": training.wall_seconds}
    result = assembly.result(folder.path, status, progress.trained_tasks, evaluation, **facts)
    write_json(folder.result, result.to_dict())
    return result
