"""Deciding whether, and from where, a stopped run may continue."""

import logging

from dingen.config.incidental import INCIDENTAL
from dingen.config.schema import LENGTH_KEYS, RunConfig
from dingen.config.validate import source_settings
from dingen.data.training import is_same_data
from dingen.errors import UserError
from dingen.modes.assembly import Assembly
from dingen.run.checkpoint import Checkpoint, checkpoint_paths, open_checkpoint
from dingen.run.folder import RunFolder
from dingen.run.restore import differences
from dingen.run.result import Result
from dingen.train.progress import Progress

# Once a run has finished, only these can change without a new score being due.
_NO_EFFECT_ON_THE_SCORE = (*INCIDENTAL, "dataset.test_path")
# None of these changes what is learned, apart from the run's length.
_MAY_CHANGE = (*_NO_EFFECT_ON_THE_SCORE, "pipeline", "hooks", "evaluator")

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
    # A config with no collector section has the policy's default one.
    default = source_settings(config.model_copy(update={"collector": None})).model_dump(mode="json")
    stored, given = (side | {"collector": side.get("collector") or default} for side in (stored, given))
    changed = differences(stored, given, ignore=_MAY_CHANGE)
    changed += [change for change in differences(stored, given, ()) if change.startswith("evaluator.split")]
    if changed:
        raise UserError(
            f"Cannot resume {folder.path} with other settings: {'; '.join(changed)}. Leave out -c, -s and -o "
            "to use the run's own, or start a new run with -o policy.init_from."
        )


def check_same_result(folder: RunFolder, earlier: Result, assembly: Assembly, has_checkpoint: bool) -> None:
    """Raise UserError unless a finished run's result is the answer to this command too."""
    ignored = (*_NO_EFFECT_ON_THE_SCORE, *LENGTH_KEYS * has_checkpoint)
    changed = differences(folder.read_config(), assembly.config.to_dict(), ignored)
    if earlier.data_digest not in (None, assembly.data_digest):
        changed.append("the data is not what it was")
    if not changed:
        return
    fix = (
        "To score it again, use -m eval with the same -o. To train on, raise --train-iter."
        if has_checkpoint
        else "Its checkpoints are gone, so it cannot go on. Choose another --run-dir."
    )
    raise UserError(f"{folder.path} has finished, and its result is kept, but {'; '.join(changed)}. {fix}")


def checkpoint_to_resume(folder: RunFolder, is_finished: bool) -> Checkpoint | None:
    """Return the newest sound checkpoint, or None if the run has not saved one."""
    if not checkpoint_paths(folder):
        if is_finished:
            _log.warning("The checkpoints of %s are gone, so its policy cannot be loaded.", folder.path)
        else:
            _log.info("%s has no checkpoint yet, so the run starts from the beginning.", folder.path)
        return None
    return open_checkpoint(folder.path, ("policy", "learner", "source"))


def resumed_progress(checkpoint: Checkpoint, planned: Progress) -> Progress:
    """Return the checkpoint's progress, with the last stage fitted to the length now asked for."""
    progress = Progress(**checkpoint.progress)
    if not is_same_data(progress.data_fingerprint, planned.data_fingerprint):
        raise UserError(
            f"The training data is not what {checkpoint.path} was trained on. Set dataset.path to that data, "
            "or start a new run with -o policy.init_from."
        )
    progress.data_fingerprint = planned.data_fingerprint
    progress.task_ids, progress.test_tasks = planned.task_ids, planned.test_tasks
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
