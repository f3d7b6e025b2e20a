"""The `eval` mode: score a trained policy again."""

import logging
import time
from pathlib import Path

from dingen.errors import UserError, cause_of
from dingen.modes.assembly import assemble
from dingen.modes.base import Job, Pipeline
from dingen.modes.pretraining import starting_point
from dingen.registry import PIPELINE_REGISTRY, POLICY_REGISTRY
from dingen.run.checkpoint import open_checkpoint
from dingen.run.folder import RunFolder
from dingen.run.restore import load_weights
from dingen.run.result import Result
from dingen.tasks.base import EarlierTasks
from dingen.utils.files import to_json

_log = logging.getLogger(__name__)


@PIPELINE_REGISTRY.register("eval")
class EvaluatePipeline(Pipeline):
    """Scores the newest checkpoint of --run-dir, or policy.init_from. The run's own result stays as it is."""

    def run(self, job: Job) -> Result:
        """Evaluate, and add the outcome to the run folder's eval.jsonl."""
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
        folder = RunFolder(Path(path))
        if folder.holds_run():
            try:
                with folder.later_evaluations.open("a", encoding="utf-8") as file:
                    file.write(to_json({**result.to_dict(), "config": config.to_dict()}) + "\n")
            except OSError as error:
                _log.warning("The score was not added to %s: %s.", folder.later_evaluations, cause_of(error))
        return result
