"""The one training loop: batches from the source, the learner's steps on them, then the hooks."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor

from dingen.config.base import Component
from dingen.config.schema import RunConfig
from dingen.data.windows import Batch
from dingen.errors import TrainingError
from dingen.run.checkpoint import save_checkpoint, update_progress
from dingen.run.evaluation import Evaluation
from dingen.run.folder import RunFolder
from dingen.run.metrics import Meter
from dingen.sources.base import Source
from dingen.sources.dataset import can_draw_ahead
from dingen.train.execution import Execution
from dingen.train.learner import Learner
from dingen.train.progress import Progress
from dingen.train.sharding import Shards, gathered, local_part
from dingen.utils.seeds import derive_seed
from dingen.utils.system.devices import seed_torch
from dingen.utils.system.signals import StopSignals

Value = TypeVar("Value")

# Odd, so that no two iterations share the low 32 bits that torch's CPU generator takes.
_SEED_STRIDE = 0x9E3779B1
# What rank 0 tells the others to do next. They answer with 0.
_STEP, _EVALUATE, _END, _GATHER = 1, 2, 3, 4
# More would gain little, and their batches all wait in memory.
_LONGEST_BURST = 16


class Hook(Component):
    """Called by the loop. Override any of these methods, and name the hook under `hooks` in a config.

    Of several processes, only rank 0 has hooks. So there a hook must not change the weights.
    """

    kind = "hook"
    only_watches: ClassVar[bool] = False
    """Set it if the hook leaves the policy as it is. Otherwise a CPU does not compile whole updates."""

    def __init__(self, config: Component.Config) -> None:
        self.config = config

    def on_start(self, training: "Training") -> None:
        """Run before the first iteration, also of a resumed run."""

    def after_step(self, training: "Training") -> None:
        """Run after each iteration. `training.due(n)` tells every n-th."""

    def after_step_every(self, training: "Training") -> int:
        """Return n if `after_step` has work only when `training.due(n)`, so that other calls may be left out.

        A compiled run then makes several updates at a time. An `after_step` without this sees every one.
        """
        return 0

    def on_evaluation(self, training: "Training", evaluation: Evaluation) -> None:
        """Run after each evaluation."""

    def on_end(self, training: "Training") -> None:
        """Run after the last iteration, also of an interrupted run."""

    def close(self) -> None:
        """Release what `on_start` opened. It is called however the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """Return JSON values for a checkpoint to keep."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""


class Components(Protocol):
    """What the loop needs of an assembled run."""

    config: RunConfig
    policy: Any
    execution: Execution

    def evaluate(self) -> Evaluation:
        """Score the policy."""


class Training:
    """A run under way, as hooks see it."""

    def __init__(
        self,
        assembly: Components,
        source: Source,
        hooks: dict[str, Hook],
        folder: RunFolder,
        progress: Progress,
        started: float,
    ) -> None:
        self.config = assembly.config
        self.policy = assembly.policy
        self.folder = folder
        self.source = source
        self.progress = progress
        self.meter = Meter(progress.meter)
        self.signals = StopSignals()
        self.step_metrics: dict[str, Tensor | float] = {}
        """What the last iteration gave, `loss` among it."""
        self.evaluation: Evaluation | None = None
        """The evaluation of the present weights, if there has been one."""
        self._assembly = assembly
        self._world = assembly.execution.world
        self._hooks = hooks
        self._shards: Shards | None = None
        if device := assembly.execution.shard_on:
            self._shards = Shards(self.policy, self._world, device, self.config.pipeline.gather_to_sample)
        self._stages = self.policy.stages()
        self._learner = self._learner_for_stage()
        self._step_seed = derive_seed(self.config.seed, "training")
        self._clock_zero = started - progress.wall_seconds
        self._saved_at: int | None = None

    @property
    def train_iter(self) -> int:
        """Iterations done, over all stages."""
        return self.progress.train_iter

    @property
    def total_iter(self) -> int:
        """Iterations planned."""
        return self.progress.stage_ends[-1]

    @property
    def stage(self) -> str:
        """The name of the present stage."""
        return self._stages[self.progress.stage].name

    @property
    def finished(self) -> bool:
        """Whether no iteration is left to do."""
        return self.train_iter >= self.total_iter or self.progress.stop_reason is not None

    @property
    def wall_seconds(self) -> float:
        """Time spent on this run, over all its resumptions."""
        return time.perf_counter() - self._clock_zero

    def due(self, every: int) -> bool:
        """Tell whether this iteration is a multiple of `every`, or is the last."""
        return self.finished or (every > 0 and self.train_iter % every == 0)

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number. Its mean goes into the next line of metrics.jsonl, TensorBoard and the report."""
        self.meter.add(self.train_iter, name, value)

    def stop(self, reason: str) -> None:
        """End the run after this iteration. It is still evaluated and saved, and counts as finished."""
        self.progress.stop_reason = reason

    def evaluate(self) -> Evaluation | None:
        """Score the present policy. Returns None if a signal to stop comes first."""
        if self.evaluation is None and self.signals.received is None:
            self._check_finite()
            self._exchange(_EVALUATE)
            with self._learner.averaged(), self._abandonable():
                self.evaluation = self._apart(self._assembly.evaluate)
            for hook in self._hooks.values() if self.evaluation else ():
                hook.on_evaluation(self, self.evaluation)
        return self.evaluation

    def save(self) -> None:
        """Write a checkpoint. If this iteration has one, only what hooks and logs have changed is written."""
        self._check_finite()
        self.progress.meter, self.progress.wall_seconds = self.meter.state(), self.wall_seconds
        self.progress.hooks = {name: hook.state_dict() for name, hook in self._hooks.items()}
        if self._saved_at == self.train_iter:
            update_progress(self.folder, asdict(self.progress))
            return
        if self._shards:
            self._exchange(_GATHER)
        parts, keep = self.parts(), self.config.pipeline.keep_checkpoints
        if self._shards:
            self._check_finite(parts["policy"].values())
        save_checkpoint(
            self.folder, self.config.to_dict(), self.policy.spec, asdict(self.progress), parts, keep
        )
        self._saved_at = self.train_iter

    def parts(self) -> dict[str, dict[str, Tensor]]:
        """Return the tensors of a checkpoint, on the CPU. If they are sharded, all ranks must call it."""

        def kept(tensors: Mapping[str, Tensor], copy: bool = False) -> dict[str, Tensor]:
            whole = ((name, gathered(tensor.detach())) for name, tensor in tensors.items())
            return {name: tensor.to("cpu", copy=copy) for name, tensor in whole if self._world.leads}

        with self._learner.averaged():
            acting = kept(self.policy.state_dict(), copy=True)
        return {
            "policy": acting,
            "learner": kept(self._learner.state_dict()),
            "source": kept(self.source.state_dict()),
        }

    def restore(self, tensors: Callable[[str], Mapping[str, Tensor]]) -> None:
        """Take the state that is not in the policy's weights or in `progress` from a checkpoint's parts."""
        self._learner.load_state_dict(tensors("learner"))
        self.source.load_state_dict(tensors("source"))
        for name, state in self.progress.hooks.items():
            if name in self._hooks:
                self._hooks[name].load_state_dict(state)
        self._saved_at = self.train_iter

    def run(self) -> None:
        """Train until the end, a hook's `stop`, or a signal."""
        with self.signals, ExitStack() as cleanup:
            cleanup.callback(self.source.close)
            cleanup.callback(lambda: self._learner.close())
            self.source.open(self.train_iter, self.total_iter)
            for hook in self._hooks.values():
                cleanup.callback(hook.close)
                hook.on_start(self)
            while not self.finished and self.signals.received is None:
                self._exchange(_STEP)
                if self._step():
                    self._call_hooks("after_step")
            self._call_hooks("on_end")
            self._exchange(_END)

    def follow(self) -> None:
        """Take the steps and the shares of evaluations that rank 0 calls for, until it ends."""
        with self.signals, closing(self.source):
            self.source.open(self.train_iter, self.total_iter)
            while (order := self._exchange(0)) != _END:
                if order == _STEP:
                    self._step()
                elif order == _GATHER:
                    self.parts()
                else:
                    with self._learner.averaged():
                        self._apart(self._assembly.evaluate)

    def _apart(self, work: Callable[[], Value]) -> Value:
        """Do what runs the policy, but trains nothing."""
        return self._shards.apart(work) if self._shards else work()

    def _exchange(self, order: int) -> int:
        """Pass rank 0's order to all, and a signal that any has had back to it."""
        order, signal_number = self._world.greatest(order, self.signals.received or 0)
        self.signals.received = self.signals.received or signal_number or None
        return order

    def _abandonable(self) -> AbstractContextManager[None]:
        """A rank that left its work early would leave the others waiting for it."""
        return self.signals.abandonable() if self._world.size == 1 else nullcontext()

    def _step(self) -> bool:
        """Do one iteration or a burst of them, unless a signal comes while the batches are awaited."""
        progress = self.progress
        if progress.train_iter == progress.stage_ends[progress.stage]:
            self._learner.finish()
            progress.stage += 1
            self._learner = self._learner_for_stage()
        if (length := self._burst_length()) > 1:
            return self._burst(length)
        self._seed(progress.train_iter)
        with self._saving_on_failure():
            if (batches := self._apart(self._await_batches)) is None:
                return False
        if progress.train_iter == 0 and self.source.is_online and self._world.size > 1 and not self._shards:
            # Each rank has just fitted its statistics to the steps of its own environments.
            weights = {name: tensor.cpu() for name, tensor in self.policy.state_dict().items()}
            self.policy.load_state_dict(self._world.leaders(weights))
        metrics = self._learner.learn(batches, progress.train_iter - self._stage_start())
        self.source.after_updates()
        self._count_iteration(metrics)
        return True

    def _await_batches(self) -> Iterable[Batch] | None:
        with self._abandonable():
            self.source.gather(self.train_iter)
        return (
            None if self.signals.received and self._world.size == 1 else self.source.batches(self.train_iter)
        )

    def _burst_length(self) -> int:
        """Return how many iterations can be done at once: up to the next that a hook must see."""
        done = self.train_iter
        if not (self._learner.is_compiled(done - self._stage_start()) and can_draw_ahead(self.source)):
            return 1
        periods = [self._period_of(hook) for hook in self._hooks.values()]
        left = self.progress.stage_ends[self.progress.stage] - done
        return min(_LONGEST_BURST, left, *(every - done % every for every in periods if every))

    def _period_of(self, hook: Hook) -> int:
        """An inherited period says nothing of a subclass's own `after_step`."""
        levels = map(vars, (hook, *type(hook).__mro__))
        nearest = next(names for names in levels if "after_step" in names or "after_step_every" in names)
        return hook.after_step_every(self) if "after_step_every" in nearest else 1

    def _burst(self, length: int) -> bool:
        """Do that many iterations, or those before a signal, to the same bits as one at a time.

        An update pushes Python's code and data out of the processor's cache, so all else is done apart.
        """
        first, batches, draws = self.train_iter, [], []
        with self._saving_on_failure():
            for done in range(first, first + length):
                self._seed(done)
                batches.append(self.source.next_batch(done))
                draws.append(torch.get_rng_state())

        def turns() -> Iterator[int]:
            for turn, state in enumerate(draws):
                if self.signals.received:
                    return
                torch.set_rng_state(state)
                yield turn

        for metrics in self._learner.burst(batches, first - self._stage_start(), turns()):
            self._count_iteration(metrics)
        return self.train_iter > first

    def _seed(self, done: int) -> None:
        """Seeding each iteration leaves no state for evaluation to disturb or for a checkpoint to keep."""
        seed_torch(self._step_seed + done * _SEED_STRIDE, self.policy.device)

    def _count_iteration(self, metrics: dict[str, Tensor | float]) -> None:
        self.progress.train_iter += 1
        self.step_metrics, self.evaluation = metrics, None
        for name, value in (*metrics.items(), *self.source.take_metrics()):
            if self._world.leads:
                self.log(name, value)

    def _call_hooks(self, event: str) -> None:
        with self._saving_on_failure():
            for hook in self._hooks.values():
                getattr(hook, event)(self)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Between updates the weights are sound, so a failing hook or environment need not cost them."""
        try:
            yield
        except Exception:
            # Ranks that are still sampling cannot give their shards to a checkpoint.
            if self._world.leads and (not self._shards or self._shards.is_at_rest):
                with suppress(Exception):
                    self.save()
            raise

    def _stage_start(self) -> int:
        return [0, *self.progress.stage_ends][self.progress.stage]

    def _learner_for_stage(self) -> Learner:
        stage = self.progress.stage
        length = self.progress.stage_ends[stage] - self._stage_start()
        return Learner(self.policy, self._stages[stage], length, self._assembly.execution, self._shards)

    def _check_finite(self, weights: Iterable[Tensor] | None = None) -> None:
        self.meter.state()
        if not all(local_part(each).isfinite().all() for each in weights or self.policy.parameters()):
            raise TrainingError(
                f"The weights are not finite after iteration {self.train_iter}. Lower "
                "policy.learn.learning_rate or set policy.learn.max_grad_norm."
            )
