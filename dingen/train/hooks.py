"""The hooks that every run has. Their schedules are in the `pipeline` section."""

import base64
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from operator import methodcaller
from typing import Any

from tqdm import tqdm

from dingen.config.schema import RunConfig
from dingen.registry import HOOK_REGISTRY, LOGGER_REGISTRY
from dingen.run.evaluation import Evaluation
from dingen.run.loggers import Logger, check_loggers
from dingen.train.loop import Hook, Training
from dingen.utils.figures import figure
from dingen.utils.progress import progress_bar

# They follow the config's own hooks, in this order, so that what one logs or decides is saved.
_ALWAYS = ("evaluate", "log", "save", "progress")
_ESSENTIAL_LOGGER = "jsonl"
# As a share of the score that fine-tuning started from.
_NOTABLE_FALL = 0.25

_log = logging.getLogger(__name__)


def build_hooks(config: RunConfig) -> dict[str, Hook]:
    """Return the config's hooks and then the built-in ones."""
    check_loggers(config.loggers)
    sections = {name: section for name, section in config.hooks.items() if name not in _ALWAYS}
    sections |= {name: config.hooks.get(name) or Hook.Config(type=name) for name in _ALWAYS}
    return {name: HOOK_REGISTRY.build(section) for name, section in sections.items()}


def may_change_policy(config: RunConfig) -> bool:
    """Tell whether the config has a hook from elsewhere that does not say that it only watches."""
    hooks = [HOOK_REGISTRY.get(section.type) for section in config.hooks.values()]
    return not all(hook.only_watches or hook.__module__.startswith("dingen.") for hook in hooks)


@HOOK_REGISTRY.register("evaluate")
class EvaluateHook(Hook):
    """Scores the policy before training, every pipeline.eval_freq iterations, and at the end. Always on."""

    def on_start(self, training: Training) -> None:
        """Score the untrained policy."""
        if training.train_iter == 0 and (evaluation := training.evaluate()):
            training.progress.initial_score = evaluation.score
            # An untrained generator's pictures are only noise.
            has_pictures = evaluation.pictures and training.config.policy.init_from
            kept = ("examples", "pictures", "table") if has_pictures else ("examples",)
            training.progress.initial_evaluation = {key: asdict(evaluation)[key] for key in kept}

    def after_step_every(self, training: Training) -> int:
        """Return the iterations between evaluations."""
        return training.config.pipeline.eval_freq

    def after_step(self, training: Training) -> None:
        """Add a point to the learning curve. The finished weights are saved first, in case that crashes."""
        if training.finished:
            training.save()
        if training.due(training.config.pipeline.eval_freq):
            training.evaluate()

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        """Warn if fine-tuning has ended well below its start."""
        start = training.progress.initial_score
        if not (training.finished and training.config.policy.init_from and start is not None):
            return
        if evaluation.score < start - _NOTABLE_FALL * abs(start):
            evaluation.warnings.append(
                f"Fine-tuning lowered the score from {figure(start)} to {figure(evaluation.score)}. Keep the "
                "policy that it started from, or try a lower policy.learn.learning_rate."
            )

    def on_end(self, training: Training) -> None:
        """Score a run that was stopped during its last evaluation and then resumed."""
        if training.finished:
            training.evaluate()


@HOOK_REGISTRY.register("log")
class LogHook(Hook):
    """Gives a line to each logger every pipeline.log_freq iterations. Always on."""

    def __init__(self, config: Hook.Config) -> None:
        super().__init__(config)
        self._loggers: dict[str, Logger] = {}
        self._mark = 0, 0.0

    def on_start(self, training: Training) -> None:
        """Open the loggers. One that cannot open stops the run now, before there is work to lose."""
        self._mark = training.source.env_step, training.wall_seconds
        usual = {name: Logger.Config(type=name) for name in (_ESSENTIAL_LOGGER, "tensorboard")}
        for name, section in (usual | training.config.loggers).items():
            if section.enabled or name == _ESSENTIAL_LOGGER:
                logger = LOGGER_REGISTRY.build(section)
                logger.open(training.folder.path, training.config.to_dict(), training.train_iter)
                self._loggers[name] = logger
        self._write_pictures(training)

    def after_step_every(self, training: Training) -> int:
        """Return the iterations between lines."""
        return training.config.pipeline.log_freq

    def after_step(self, training: Training) -> None:
        """Write the means since the last line. An evaluation and the end of a stage get a line too."""
        ends_stage = training.train_iter in training.progress.stage_ends
        if training.due(training.config.pipeline.log_freq) or training.evaluation or ends_stage:
            self._write_line(training)

    def on_end(self, training: Training) -> None:
        """Write the last line of a run that crashed in its last evaluation, and was then resumed."""
        if training.finished and training.meter.state():
            self._write_line(training)
        self._tell_each(lambda logger: logger.on_end(training.finished and training.evaluation is not None))

    def _write_line(self, training: Training) -> None:
        line: dict[str, Any] = {"train_iter": training.train_iter, **training.meter.take_means()}
        if len(training.progress.stage_ends) > 1:
            line["stage"] = training.stage
        if training.source.env_step:
            (steps, seconds), self._mark = self._mark, (training.source.env_step, training.wall_seconds)
            line["env_step"], line["wall_seconds"] = self._mark
            line["steps_per_second"] = (self._mark[0] - steps) / (self._mark[1] - seconds)
        if training.evaluation:
            line["score"] = training.evaluation.score
            line |= {f"evaluation/{name}": value for name, value in training.evaluation.measures.items()}
        self._tell_each(lambda logger: logger.write(dict(line)))
        self._write_pictures(training)

    def _write_pictures(self, training: Training) -> None:
        for picture in training.evaluation.pictures if training.evaluation else ():
            png = base64.b64decode(picture.png)
            self._tell_each(methodcaller("write_picture", picture.title, png, training.train_iter))

    def close(self) -> None:
        """Close the logs."""
        self._tell_each(lambda logger: logger.close())

    def _tell_each(self, tell: Callable[[Logger], object]) -> None:
        """A tracker whose server is down is not worth a run."""
        for name, logger in list(self._loggers.items()):
            try:
                tell(logger)
            except Exception as error:
                if name == _ESSENTIAL_LOGGER:
                    raise
                cause = f"{type(error).__name__}: {error}"
                _log.warning("The logger '%s' failed (%s). The run goes on without it.", name, cause)
                with suppress(Exception):
                    self._loggers.pop(name).close()


@HOOK_REGISTRY.register("save")
class SaveHook(Hook):
    """Writes a checkpoint every pipeline.save_freq iterations, and when the run stops. Always on."""

    def after_step_every(self, training: Training) -> int:
        """Return the iterations between checkpoints."""
        return training.config.pipeline.save_freq

    def after_step(self, training: Training) -> None:
        """Save on schedule."""
        if training.due(training.config.pipeline.save_freq):
            training.save()

    def on_end(self, training: Training) -> None:
        """Save wherever the run has stopped."""
        training.save()


@HOOK_REGISTRY.register("progress")
class ProgressHook(Hook):
    """Shows a progress bar with the time left, the loss and the last score. Always on."""

    _bar: "tqdm[Any] | None" = None
    _score = ""

    def on_start(self, training: Training) -> None:
        """Open the bar."""
        self._bar = progress_bar("Training", training.total_iter, training.train_iter)

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        """Remember the score."""
        self._score = f", score {figure(evaluation.score)}"

    def after_step_every(self, training: Training) -> int:
        """Return the iterations between readings of the loss."""
        return training.config.pipeline.log_freq

    def after_step(self, training: Training) -> None:
        """Advance the bar. The loss is read only at log steps, since reading it waits for the device."""
        assert self._bar is not None
        if training.due(training.config.pipeline.log_freq):
            loss = float(training.step_metrics["loss"])
            self._bar.set_postfix_str(f"loss {loss:.4g}{self._score}", refresh=False)
        self._bar.update(training.train_iter - self._bar.n)

    def close(self) -> None:
        """Close the bar."""
        if self._bar is not None:
            self._bar.close()
