"""The `eval` mode: score a trained policy again."""

import logging
import time
from pathlib import Path

from dingen.errors import UserError, cause_of
from dingen.modes.assembly import Assembly, assemble
from dingen.modes.base import Job, Pipeline
from dingen.modes.pretraining import starting_point
from dingen.registry import PIPELINE_REGISTRY, POLICY_REGISTRY
from dingen.report.run_page import write_report
from dingen.run.checkpoint import open_checkpoint
from dingen.run.clips import ClipFolder
from dingen.run.evaluation import Evaluation
from dingen.run.folder import RunFolder
from dingen.run.later import add_later, new_clip_folder
from dingen.run.restore import load_weights
from dingen.run.result import Result
from dingen.tasks.base import EarlierTasks

_log = logging.getLogger(__name__)


@PIPELINE_REGISTRY.register("eval")
class EvaluatePipeline(Pipeline):
    """Scores the newest checkpoint of --run-dir, or policy.init_from. The run's own result stays as it is."""

    def run(self, job: Job) -> Result:
        """Evaluate, and add the outcome to the run folder's eval.jsonl and report."""
        started, config = time.perf_counter(), job.config
        path = job.run_dir or (config.policy.init_from and starting_point(config))
        if path is None:
            raise UserError(
                "There is no trained policy to evaluate. Add --run-dir DIR or -o policy.init_from=DIR."
            )
        checkpoint = open_checkpoint(path)
        earlier = EarlierTasks.of(checkpoint.progress)
        spec = checkpoint.spec_for(POLICY_REGISTRY.get(config.policy.type))
        assembly = assemble(config, to_train=False, trained_for=spec, earlier=earlier)
        load_weights(assembly.policy, checkpoint)
        evaluation = assembly.evaluate()
        facts = {
            "train_iter": checkpoint.progress["train_iter"],
            "wall_seconds": time.perf_counter() - started,
        }
        result = assembly.result(Path(path), "finished", earlier.trained, evaluation, **facts)
        if (folder := RunFolder(Path(path))).holds_run():
            _add_to_run(folder, job, assembly, result, evaluation)
        elif assembly.evaluator.makes_clips:
            # A bare checkpoint has no place for them.
            ClipFolder(RunFolder.new(config.folder_name, config.seed).video).write(assembly.evaluator.clips())
        return result


def _add_to_run(
    folder: RunFolder, job: Job, assembly: Assembly, result: Result, evaluation: Evaluation
) -> None:
    clips = new_clip_folder(folder) if assembly.evaluator.makes_clips else None
    try:
        add_later(folder, result, evaluation, job.config.to_dict(), job.overrides, clips)
    except OSError as error:
        _log.warning("The score was not added to %s: %s.", folder.later_evaluations, cause_of(error))
    if clips:
        clips.write(assembly.evaluator.clips())
    # A run that is under way writes its report when it ends.
    if (own_result := Result.read(folder)) and folder.config.exists():
        try:
            write_report(folder, own_result)
        except OSError as error:
            _log.warning("The score was not added to %s: %s.", folder.report, cause_of(error))
