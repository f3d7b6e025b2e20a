"""The checks that every policy must pass, for dingen's own tests and for a plugin's."""

import copy
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dingen.config.load import ConfigSource
from dingen.config.validate import source_settings
from dingen.data.windows import Batch
from dingen.errors import UserError, suggest
from dingen.models.layers import Dropout
from dingen.modes.assembly import assemble
from dingen.modes.base import Job
from dingen.modes.launch import plan, run_job
from dingen.policies.algorithm import Algorithm
from dingen.policies.updates import Update
from dingen.registry import COLLECTOR_REGISTRY
from dingen.run.checkpoint import checkpoint_paths, open_checkpoint
from dingen.run.folder import RunFolder
from dingen.run.restore import load_policy
from dingen.run.result import Result
from dingen.train.execution import Execution
from dingen.train.gradients import Gradients
from dingen.train.learner import Learner
from dingen.utils.text import listed

_ITERATIONS = 6
_SHORT_RUN = {
    "train_iter": _ITERATIONS,
    "env_step": None,
    "device": "cpu",
    "eval_freq": 0,
    "save_freq": _ITERATIONS // 2,
    "keep_checkpoints": 2,
}
# As a share of the gradient's norm. Rounding stays well below it.
_SPLIT_TOLERANCE = 1e-3

_log = logging.getLogger(__name__)


def check_policy(
    config: ConfigSource, *, overrides: Mapping[str, Any] | None = None, checks: Iterable[str] | None = None
) -> dict[str, str]:
    """Train a config's policy for a few iterations on the CPU, and raise AssertionError if it fails a check.

    The checks are update, split, load and resume, and those that stand in for a GPU: meta, fullgraph and
    bf16. split only warns, unless `checks` names it. Returns those that the policy is exempt from, with its
    reasons.
    """
    names = list(_CHECKS if checks is None else checks)
    for name in (name for name in names if name not in _CHECKS):
        raise UserError(f"There is no check named '{name}'. {suggest(name, _CHECKS)}")
    with tempfile.TemporaryDirectory() as folder:
        trial = _Trial(config, {**(overrides or {}), "pipeline": _SHORT_RUN}, Path(folder))
        exemptions = trial.trained.exemptions
        for name in (name for name in names if name not in exemptions):
            try:
                _CHECKS[name](trial)
            except Exception as error:
                complaint = f"The policy '{trial.job.config.policy.type}' fails the check '{name}': {error}"
                # Such a policy is sound in one process with no micro-batches.
                if name != "split" or checks is not None:
                    raise AssertionError(complaint) from error
                _log.warning("%s", complaint)
    return {name: exemptions[name] for name in names if name in exemptions}


class _Trial:
    """One short run, which all the checks look at."""

    def __init__(self, source: ConfigSource, overrides: Mapping[str, Any], folder: Path) -> None:
        self.folder = folder
        (self.job,) = plan("serial_pipeline", source, [], overrides, folder / "run", False)
        self.result: Result = run_job(self.job)
        self.trained: Algorithm = load_policy(self.result.run_dir)

    @cached_property
    def batch(self) -> Batch:
        assembly = assemble(self.job.config, True, self.trained.spec)
        assembly.policy.load_state_dict(self.trained.state_dict())
        with closing(assembly.feed(fit_statistics=False).source) as source:
            # Where no group carries a signal, an iteration has no batch.
            return next(batch for done in range(_ITERATIONS) for batch in source.batches(done))

    def policy(self) -> Algorithm:
        return copy.deepcopy(self.trained).train()


def _updates(policy: Algorithm) -> list[Update]:
    return [update for stage in policy.stages() for update in stage.updates]


def _require(holds: Any, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


def _update(trial: _Trial) -> None:
    policy = trial.policy()
    _require(not (idle := policy.idle_parameters()), f"no update trains {listed(idle)}")
    twice = {key: torch.cat([rows, rows]) for key, rows in trial.batch.items()}
    for update in _updates(policy):
        count, doubled = (int(update.loss(batch).count) for batch in (trial.batch, twice))
        _require(
            doubled == 2 * count,
            f"the loss '{update.name}' has {count} terms, and {doubled} for twice the batch. Look for shapes "
            "that broadcast, as [B] and [B, 1] do to [B, B].",
        )
        Gradients(policy, update, Execution())(trial.batch)
        gradients = [parameter.grad for parameter in update.parameters if parameter.grad is not None]
        _require(any(gradient.any() for gradient in gradients), f"the loss '{update.name}' gives no gradient")
        _require(
            all(gradient.isfinite().all() for gradient in gradients),
            f"'{update.name}' has a gradient with NaN",
        )


def _split(trial: _Trial) -> None:
    policy, batch = trial.policy(), trial.batch
    for update in (update for update in _updates(policy) if not update.whole_batch):
        found, gradients = [], Gradients(policy, update, Execution())
        state = copy.deepcopy(policy.state_dict())
        policy.config.learn.cpu_micro_batch_size = None
        for policy.config.learn.micro_batch_size in (None, max(len(next(iter(batch.values()))) // 3, 1)):
            torch.manual_seed(0)
            gradients(batch)
            parts = [
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                for parameter in update.parameters
            ]
            found.append(torch.nn.utils.parameters_to_vector(parts))
            policy.load_state_dict(state)
        # With other noise, as dropout's is, the two cannot be compared.
        if gradients.noise and gradients.noise.is_exact:
            gap = float((found[1] - found[0]).norm() / found[0].norm().clamp(min=1e-6))
            _require(
                gap < _SPLIT_TOLERANCE,
                f"micro-batches move the gradient of '{update.name}' by {gap:.1%}, as ranks would. "
                "If its loss uses a statistic of the batch, give its Update whole_batch=True.",
            )


def _load(trial: _Trial) -> None:
    settings = trial.job.config.to_dict()
    score = run_job(plan("eval", settings, [], {}, trial.result.run_dir, False)[0]).score
    _require(
        score == trial.result.score,
        f"it scored {trial.result.score}, and {score} once loaded. Keep all that it learns in parameters or "
        "buffers.",
    )


def _resume(trial: _Trial) -> None:
    folder = RunFolder(shutil.copytree(trial.result.run_dir, trial.folder / "resumed"))
    shutil.rmtree(checkpoint_paths(folder)[-1])
    folder.result.unlink()
    result = run_job(Job(trial.job.config, folder.path, resume=True))
    _require(
        (result.train_iter, result.env_step) == (trial.result.train_iter, trial.result.env_step),
        "the resumed run has another length",
    )
    # An online run resumes with fresh episodes.
    if not COLLECTOR_REGISTRY.get(source_settings(trial.job.config).type).is_online:
        resumed, whole = open_checkpoint(folder.path).tensors("policy"), trial.trained.state_dict()
        _require(
            all(torch.equal(resumed[name], whole[name]) for name in whole),
            "a resumed run ends with other weights. Draw from torch's global generator, and keep any state "
            "in buffers.",
        )


def _meta(trial: _Trial) -> None:
    """A tensor made on the CPU fails here as it would on a GPU, and so does a read that waits for one."""
    policy, batch = trial.policy().to("meta"), {key: rows.to("meta") for key, rows in trial.batch.items()}
    for stage in policy.stages():
        # The first iteration in which each update runs.
        due = {update.start + (update.every - 1 - update.start) % update.every for update in stage.updates}
        learner = Learner(policy, stage, max(due) + policy.config.learn.warmup_iter + 1)
        for done in sorted(due):
            learner.step(batch, done)


def _fullgraph(trial: _Trial) -> None:
    policy = trial.policy()
    # Compiled dropout draws other numbers.
    is_exact = not any(isinstance(module, Dropout) and module.rate for module in policy.modules())
    torch.compiler.reset()
    for update in _updates(policy):
        found = []
        for compute in (update.loss, torch.compile(update.loss, fullgraph=True, backend="aot_eager")):
            batch = trial.batch
            torch.manual_seed(0)
            total = compute(batch).total
            found.append((total, torch.autograd.grad(total, list(update.parameters), materialize_grads=True)))
        _require(found[1][0].isfinite(), f"the compiled loss '{update.name}' is not finite")
        if is_exact:
            torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def _bf16(trial: _Trial) -> None:
    policy, batch = trial.policy(), trial.batch
    for update in _updates(policy):
        losses = []
        for execution in (Execution(), Execution(bf16=True, proves=False)):
            torch.manual_seed(0)
            losses.append(Gradients(policy, update, execution)(batch)["loss"].float())
        is_finite = all(
            parameter.grad is None or parameter.grad.isfinite().all() for parameter in update.parameters
        )
        _require(is_finite, f"the gradient of '{update.name}' is not finite")
        torch.testing.assert_close(losses[1], losses[0], rtol=0.3, atol=0.05)


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "update": _update,
    "split": _split,
    "load": _load,
    "resume": _resume,
    "meta": _meta,
    "fullgraph": _fullgraph,
    "bf16": _bf16,
}
