"""The learner: the one owner of optimisers, schedules, clipping, accumulation and averaging."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.policies.algorithm import Algorithm
from dingen.policies.updates import LearnConfig, Schedule, Stage, Update
from dingen.train.compiled_step import CompiledStep, Metrics, Step
from dingen.train.execution import Execution
from dingen.train.gradients import Gradients, ShardedGradients
from dingen.train.sharding import Shards, divided_like, gathered
from dingen.utils.system.devices import in_tf32
from dingen.utils.system.graphs import Graphed, weakly

_PLAIN = Execution()


def rate_factor(config: LearnConfig, done: int, length: int, schedule: Schedule | None = None) -> float:
    """Return the share of the learning rate to use after `done` of a stage's `length` iterations."""
    if done < config.warmup_iter:
        return (done + 1) / config.warmup_iter
    progress = (done - config.warmup_iter) / (length - config.warmup_iter)
    schedule = schedule or config.schedule
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if schedule == "linear" else 1.0


class Optimiser:
    """`torch.optim.AdamW` for one update, with a rate for each step and a state that safetensors can hold."""

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float, fused: bool = True) -> None:
        device = parameters[0].device
        self._adamw = torch.optim.AdamW(
            parameters,
            weight_decay=weight_decay,
            fused=fused and device.type != "meta",
            capturable=device.type == "cuda",
        )

    @property
    def has_state(self) -> bool:
        """Whether it has taken a step."""
        return bool(self._adamw.state)

    def step(self, rate: float | Tensor) -> None:
        """Move each parameter that has a gradient."""
        self._adamw.param_groups[0]["lr"] = rate
        self._adamw.step()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the moments and the step count of each parameter that has had a step, by its position."""
        states = self._adamw.state_dict()["state"]
        return {f"{index}/{name}": value for index in states for name, value in states[index].items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Undo `state_dict`."""
        groups = self._adamw.state_dict()["param_groups"]
        states = {
            index: {
                name: divided_like(parameter, state[f"{index}/{name}"])
                for name in ("step", "exp_avg", "exp_avg_sq")
            }
            for index, parameter in enumerate(self._adamw.param_groups[0]["params"])
            if f"{index}/step" in state
        }
        self._adamw.load_state_dict({"state": states, "param_groups": groups})


class Learner:
    """Runs the updates of one stage."""

    def __init__(
        self,
        policy: Algorithm,
        stage: Stage,
        length: int,
        execution: Execution = _PLAIN,
        shards: Shards | None = None,
    ) -> None:
        execution = execution.for_stage(length)
        self._policy, self._precision = policy, in_tf32 if execution.tf32 else nullcontext
        self._gradients = {
            update.name: ShardedGradients(policy, update, execution, shards)
            if shards
            else Gradients(policy, update, execution)
            for update in stage.updates
        }
        self._graphed = None
        if execution.graph_updates:
            give_up = partial(execution.dropped.add, "graph_updates")
            self._graphed = Graphed(weakly(self._run_all), "The update", weakly(self._changing), give_up)
        self._compiled, self._plain_iterations = None, execution.plain_iterations
        if execution.compile_steps:
            self._compiled = CompiledStep(
                weakly(self._run_all), weakly(self._changing), policy, execution.dropped
            )
        self._config = config = policy.config.learn
        self._updates = stage.updates
        self._length = length
        # Updates whose rates follow the same course share one factor.
        courses = {update.name: (update.start, update.schedule) for update in stage.updates}
        self._courses = list(dict.fromkeys(courses.values()))
        self._course_of = {name: self._courses.index(course) for name, course in courses.items()}
        self._limits = {self._logged_as(u, name): u.limits[name] for u in stage.updates for name in u.limits}
        self._optimisers = {
            update.name: Optimiser(list(update.parameters), config.weight_decay, execution.fused_optimiser)
            for update in stage.updates
        }
        self._targets: dict[str, list[tuple[list[Tensor], list[Tensor], float]]] = {
            update.name: [([*t.copy.parameters()], [*t.source.parameters()], t.rate) for t in update.targets]
            for update in stage.updates
        }
        trained = {id(parameter) for update in stage.updates for parameter in update.parameters}
        self._trained = {name: value for name, value in policy.named_parameters() if id(value) in trained}
        self._averages = {
            name: value.detach().clone() for name, value in self._trained.items() if config.ema_decay
        }

    def learn(self, batches: Iterable[Batch], done: int) -> Metrics:
        """Take a step on each batch of an iteration until a limit is passed, and return the mean metrics."""
        steps = []
        for batch in batches:
            steps.append(metrics := self.step(batch, done))
            if any(metrics.get(name, limit) > limit for name, limit in self._limits.items()):
                break
        if len(steps) < 2:
            return steps[0] if steps else {"loss": 0.0}
        return {name: sum(step[name] for step in steps) / len(steps) for name in steps[0]}

    def step(self, batch: Batch, done: int) -> Metrics:
        """Run the updates due after `done` iterations of the stage, and return what to log."""
        if not self._policy.training:
            self._policy.train()
        factors, due, ema_rate = self._schedule(done)
        quick: Step | None = self._compiled if self.is_compiled(done, due) else self._graphed
        with self._precision():
            if quick is None:
                metrics = self._run_all(batch, factors, due, ema_rate)
            else:
                metrics = quick(batch, self._as_tensors(factors), due, ema_rate)
        return self._with_rate(metrics, factors)

    def is_compiled(self, done: int, updates: Iterable[str] | None = None) -> bool:
        """Tell whether from `done` on a step of these updates, or of any, is one compiled function."""
        if self._compiled is None or done < self._plain_iterations:
            return False
        # A first step makes the optimiser's state, which a trace must find there.
        names = self._optimisers if updates is None else updates
        return all(self._optimisers[name].has_state for name in names)

    def burst(self, batches: Sequence[Batch], done: int, turns: Iterable[int]) -> list[Metrics]:
        """Do what `step` would with each batch in turn, while `turns` counts on. It must be compiled."""
        assert self._compiled
        if not self._policy.training:
            self._policy.train()
        schedules = [self._schedule(done + turn) for turn in range(len(batches))]
        steps = [
            (batch, self._as_tensors(factors), due, ema_rate)
            for batch, (factors, due, ema_rate) in zip(batches, schedules, strict=True)
        ]
        found = self._compiled.in_turn(steps, turns)
        return [self._with_rate(metrics, schedules[turn][0]) for turn, metrics in enumerate(found)]

    def _schedule(self, done: int) -> tuple[dict[int, float], tuple[str, ...], float]:
        """Return each course's share of the learning rate, the updates that are due, and the EMA's rate."""
        config = self._config
        due = tuple(u.name for u in self._updates if done >= u.start and (done + 1) % u.every == 0)
        factors = {
            index: rate_factor(config, done - start, self._length - start, schedule) if done >= start else 0.0
            for index, (start, schedule) in enumerate(self._courses)
        }
        ema_rate = 1 - config.ema_decay if config.ema_decay and done >= config.ema_warmup_iter else 1.0
        return factors, due, ema_rate

    def _as_tensors(self, factors: Mapping[int, float]) -> dict[int, Tensor]:
        """A graph would keep a plain number for good."""
        device = self._policy.device
        return {index: torch.full((), factor, device=device) for index, factor in factors.items()}

    def _with_rate(self, metrics: Metrics, factors: Mapping[int, float]) -> Metrics:
        return metrics | {"learning_rate": self._config.learning_rate * factors[0]}

    def _run_all(
        self, batch: Batch, factors: Mapping[int, float | Tensor], due: tuple[str, ...], ema_rate: float
    ) -> Metrics:
        metrics: Metrics = {"loss": 0.0}
        for update in (update for update in self._updates if update.name in due):
            rate = (update.learning_rate or self._config.learning_rate) * factors[
                self._course_of[update.name]
            ]
            update_metrics = self._run(update, batch, rate)
            metrics["loss"] += update_metrics["loss"]
            metrics |= {self._logged_as(update, name): value for name, value in update_metrics.items()}
        if self._averages:
            _move(list(self._averages.values()), list(self._trained.values()), ema_rate)
        return metrics

    def _changing(self) -> list[Tensor]:
        """Return every tensor that a step may change."""
        moments = [tensor for each in self._optimisers.values() for tensor in each.state_dict().values()]
        return [*self._policy.parameters(), *self._policy.buffers(), *self._averages.values(), *moments]

    def _logged_as(self, update: Update, metric: str) -> str:
        return f"{update.name}/{metric}" if len(self._updates) > 1 else metric

    def _run(self, update: Update, batch: Batch, rate: float | Tensor) -> dict[str, Tensor]:
        metrics = self._gradients[update.name](batch)
        if self._config.max_grad_norm is not None:
            norm = torch.nn.utils.clip_grad_norm_(update.parameters, self._config.max_grad_norm)
            metrics["grad_norm"] = gathered(norm)
        self._optimisers[update.name].step(rate)
        for followers, leaders, target_rate in self._targets[update.name]:
            _move(followers, leaders, target_rate)
        return metrics

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the policy its averaged weights for a while, if it keeps any."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def finish(self) -> None:
        """End the stage, leaving the policy with its averaged weights."""
        self._swap()
        self._averages = {}
        self.close()

    def close(self) -> None:
        """Free its CUDA graphs now, and not at a moment of chance."""
        if self._graphed:
            self._graphed.close()

    @torch.no_grad()
    def _swap(self) -> None:
        """Exchange the values and not the tensors, whose addresses a CUDA graph holds."""
        for name, average in self._averages.items():
            trained = self._trained[name].clone()
            self._trained[name].copy_(average)
            average.copy_(trained)

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that a checkpoint needs beside the weights that act, which are the averaged ones."""
        state: dict[str, Tensor] = {f"unaveraged/{name}": self._trained[name] for name in self._averages}
        for name, optimiser in self._optimisers.items():
            state |= {f"optimiser/{name}/{key}": value for key, value in optimiser.state_dict().items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Undo `state_dict`, in a learner built on the checkpoint's acting weights."""
        for name in self._averages if state else ():
            self._trained[name].copy_(divided_like(self._trained[name], state[f"unaveraged/{name}"]))
        for name, optimiser in self._optimisers.items():
            optimiser.load_state_dict({key.removeprefix(f"optimiser/{name}/"): state[key] for key in state})


@torch.no_grad()
def _move(followers: list[Tensor], leaders: list[Tensor], rate: float) -> None:
    torch._foreach_lerp_(followers, leaders, rate)
