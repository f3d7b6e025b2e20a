"""Deciding whether, and from where, a stopped run may continue."""

import logging

from dingen.config.schema import RunConfig
from dingen.errors import UserError
from dingen.pipelines.loop import Progress
from dingen.run.checkpoint import Checkpoint, checkpoint_paths, open_checkpoint
from dingen.run.folder import RunFolder
from dingen.run.restore import differences

# None of these changes what is learned, apart from the run's length. Moved data is known by its content.
_MAY_CHANGE = (
    "exp_name",
    "pipeline.",
    "hooks.",
    "loggers.",
    "evaluator.",
    "dataset.path",
    "dataset.test_path",
    "collector.worker",
    "policy.learn.micro_batch_size",
)

_log = logging.getLogger(__name__)


def check_same_run(folder: RunFolder, config: RunConfig) -> None:
    """Raise UserError if the folder holds a run with other settings."""
    if not folder.holds_run():
        return
    stored, given = folder.read_config(), config.to_dict()
    if not isinstance(stored.get("pipeline"), dict) or "keep_checkpoints" not in stored["pipeline"]:
        raise UserError(
            f"{folder.config} was not written by a run, and would be lost. Choose another --run-dir."
        )
    changed = differences(stored, given, ignore=_MAY_CHANGE)
    changed += [change for change in differences(stored, given, ()) if change.startswith("evaluator.split")]
    if changed:
        raise UserError(
            f"Cannot resume {folder.path} with other settings: {'; '.join(changed)}. Leave out -c, -s and -o "
            "to use the run's own, or start a new run with -o policy.init_from."
        )


def checkpoint_to_resume(folder: RunFolder) -> Checkpoint | None:
    """Return the newest sound checkpoint, or None if the run has not saved one."""
    if not checkpoint_paths(folder):
        _log.info("%s has no checkpoint yet, so the run starts from the beginning.", folder.path)
        return None
    return open_checkpoint(folder.path, ("policy", "learner", "source"))


def resumed_progress(checkpoint: Checkpoint, planned: Progress) -> Progress:
    """Return the checkpoint's progress, with the last stage fitted to the length now asked for."""
    progress = Progress(**checkpoint.progress)
    if progress.data_fingerprint != planned.data_fingerprint:
        raise UserError(
            f"The training data is not what {checkpoint.path} was trained on. Set dataset.path to that data, "
            "or start a new run with -o policy.init_from."
        )
    before, total = progress.stage_ends[-1], planned.stage_ends[-1]
    if total != before:
        least = max(progress.train_iter, [0, *progress.stage_ends][-2] + 1)
        if total < least:
            raise UserError(
                f"The run would end at iteration {total}, but needs {least} or more. Raise --train-iter."
            )
        _log.warning(
            "The run now ends at iteration %d, not %d. Its learning-rate schedule follows.", total, before
        )
        progress.stage_ends[-1], progress.stop_reason = total, None
    _log.info("Resuming from iteration %d.", progress.train_iter)
    return progress
