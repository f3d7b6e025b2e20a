"""The `eval` mode: score a trained policy again."""

import logging
import time
from pathlib import Path

from dingen.tasks.episodes.dataset import TrainingData, is_same_data
from dingen.tasks.logs.task import LoggedTasks
from dingen.tasks.episodes.task_names import EarlierTasks, family_id
from dingen.errors import UserError, cause_of
from dingen.modes.assembly import Assembly, assemble
from dingen.modes.base import Job, Pipeline
from dingen.modes.pretraining import starting_point
from dingen.registry import PIPELINE_REGISTRY
from dingen.run.checkpoint import open_checkpoint
from dingen.run.folder import RunFolder
from dingen.run.restore import load_weights
from dingen.run.result import Result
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
        assembly = assemble(config, to_train=False, trained_for=checkpoint.spec, earlier=earlier)
        load_weights(assembly.policy, checkpoint)
        evaluation = assembly.evaluate()
        result = Result(
            Path(path),
            "finished",
            config.seed,
            score=evaluation.score,
            normalised_score=evaluation.normalised_score,
            scored_on=_scored_on(assembly, earlier, checkpoint.progress["data_fingerprint"]),
            per_task=evaluation.per_task,
            table=evaluation.table,
            by_episode=evaluation.by_episode,
            train_iter=checkpoint.progress["train_iter"],
            wall_seconds=time.perf_counter() - started,
            task_names=assembly.family.names(),
            data_digest=assembly.data_digest,
        )
        folder = RunFolder(Path(path))
        if folder.holds_run():
            try:
                with folder.later_evaluations.open("a", encoding="utf-8") as file:
                    file.write(to_json({**result.to_dict(), "config": config.to_dict()}) + "\n")
            except OSError as error:
                _log.warning("The score was not added to %s: %s.", folder.later_evaluations, cause_of(error))
        return result


def _scored_on(assembly: Assembly, earlier: EarlierTasks, fingerprint: str) -> str:
    """Say what was scored, and call nothing held out that the policy may have learned from."""
    family, store = assembly.family, assembly.store
    if not isinstance(family, LoggedTasks):
        # A run on logs numbered its tasks itself, so their names count too.
        named = (family_id(name, family) for name, task in earlier.ids.items() if task in earlier.trained)
        trained = {task for task in named if task is not None}
        return assembly.scored_on(trained if len(trained) == len(earlier.trained) else earlier.trained)
    assert store is not None
    label, goes_by_rank = (
        assembly.scored_on(earlier.trained),
        family.holds_out_episodes or family.logged_names,
    )
    if label.startswith("seen") or earlier.ids or not (goes_by_rank or earlier.test):
        return label
    trained_here = tuple(task for task in earlier.trained if task in store.tasks)
    if trained_here and is_same_data(TrainingData.of(store, trained_here).fingerprint(), fingerprint):
        return label
    return f"{label.split()[-1]} of other data, which may have been seen"
