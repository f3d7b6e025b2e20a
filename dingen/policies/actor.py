"""How a policy acts in a batch of environments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dingen.data.store import EpisodeStore
from dingen.envs.spec import Spec
from dingen.utils.seeds import derive_seed


@dataclass(frozen=True)
class Briefing:
    """What an actor is told about the N environments that it is about to act in."""

    tasks: Sequence[int]
    """For each environment, the id of its episodes in `demonstrations`."""
    seeds: Sequence[int]
    """For each environment, the seed of any choice made for it, so that none depends on the batch."""
    demonstrations: EpisodeStore | None = None
    """Given only to a policy with `needs_demonstrations`, and withheld in the first episode of its own."""
    task_parameters: np.ndarray | None = None
    """[N, P]. Given only to a policy with `needs_task_parameters`."""
    explore: bool = False
    """Whether to sample actions, as for collecting data, and not take the best guess."""


@dataclass(frozen=True)
class Portable:
    """A step of acting in N environments with no state of its own. Any memory passes in and out."""

    step: Callable[..., Tensor | tuple[Tensor, ...]]
    """From `inputs`, in order, to raw actions [N, A] and then the other `outputs`."""
    inputs: dict[str, Tensor]
    """An example of each input, for two environments."""
    outputs: tuple[str, ...] = ("actions",)
    facts: dict[str, float] = field(default_factory=dict)
    """What a caller should know, to be stored in the file."""


def example_inputs(spec: Spec, **shapes: tuple[int, ...]) -> dict[str, Tensor]:
    """Return the `inputs` of a `Portable` that takes observations, and then tensors of these shapes."""
    shapes = {"observations": spec.observation_shape, **shapes}
    return {name: torch.zeros(2, *shape) for name, shape in shapes.items()}


class Actor:
    """Acts in N environments, and holds what it remembers of their episodes."""

    has_memory = True
    """Whether an action may depend on earlier steps. `fqe` scores only an actor that says it does not."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Return raw actions [N, A] for raw observations [N, ...] and the previous step's rewards [N]."""
        raise NotImplementedError

    def overrule(self, actions: Tensor) -> None:
        """Learn that these raw actions [N, A] were taken in place of those that `act` last returned."""

    def new_plans(self) -> Tensor | None:
        """Return the raw observations [N, H, ...] that the last `act` planned for, if it made plans."""
        return None

    def end_episode(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        """Learn how the episodes that `which` [N] marks ended. The next are on the same tasks.

        `observations` [N, ...] and `rewards` [N] followed the last actions. By default, it resets.
        """
        self.reset(which)

    def reset(self, which: Tensor) -> None:
        """Forget the episodes of the environments that the boolean mask `which` [N] marks."""

    def __call__(self, observations: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Run `act` on NumPy arrays, with no gradient."""
        inputs = (
            torch.tensor(array, dtype=torch.float32, device=self.device) for array in (observations, rewards)
        )
        with torch.no_grad():
            return self.act(*inputs).cpu().numpy()


class StatelessActor(Actor):
    """Acts on the present observation alone."""

    has_memory = False

    def __init__(self, device: torch.device, decide: Callable[[Tensor], Tensor]) -> None:
        super().__init__(device)
        self._decide = decide

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Return the decisions for `observations`."""
        return self._decide(observations)


class SamplingActor(StatelessActor):
    """Acts on the present observation and on standard normal noise, from each environment's own generator."""

    def __init__(
        self,
        device: torch.device,
        generate: Callable[[Tensor, Tensor], Tensor],
        seeds: Sequence[int],
        size: int,
    ) -> None:
        generators = action_generators(seeds)

        def decide(observations: Tensor) -> Tensor:
            noise = np.stack([rng.standard_normal(size, np.float32) for rng in generators])
            return generate(observations, torch.from_numpy(noise).to(device))

        super().__init__(device, decide)


class HistoryActor(Actor):
    """Shows another actor the last `steps` observations [N, steps, ...]. An episode's first fills all."""

    def __init__(self, actor: Actor, steps: int) -> None:
        super().__init__(actor.device)
        self._actor, self._steps = actor, steps
        self._history: Tensor | None = None
        self._is_new = torch.zeros((), dtype=torch.bool, device=self.device)

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Add the observations, and ask the other actor."""
        history = observations[:, None].repeat_interleave(self._steps, 1)
        if self._history is not None:
            goes_on = ~self._is_new.expand(len(history))
            history[goes_on, :-1] = self._history[goes_on, 1:]
        self._history, self._is_new = history, torch.zeros_like(self._is_new)
        return self._actor.act(history, rewards)

    def end_episode(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        """Forget those environments' observations."""
        self._is_new = self._is_new | which
        self._actor.end_episode(which, observations, rewards)

    def reset(self, which: Tensor) -> None:
        """Forget those environments' observations."""
        self._is_new = self._is_new | which
        self._actor.reset(which)


def action_generators(seeds: Iterable[int]) -> list[np.random.Generator]:
    """Return a generator for each environment, so that its actions do not depend on the rest of the batch."""
    return [np.random.default_rng(derive_seed(seed, "actions")) for seed in seeds]
