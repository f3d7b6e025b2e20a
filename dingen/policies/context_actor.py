"""An actor that learns its task from the transitions that it sees."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dingen.data.store import EpisodeStore
from dingen.data.transitions import Transitions, transition_counts
from dingen.data.windows import Batch
from dingen.policies.actor import Actor, Briefing


class ContextActor(Actor):
    """Passes each transition of a trial to `observe`, after those of any demonstrations.

    A subclass writes `observe`, `decide` and `forget`. What it has observed lasts from episode to episode.
    """

    def __init__(self, device: torch.device, briefing: Briefing) -> None:
        super().__init__(device)
        self._demonstrated = demonstrated_steps(briefing.demonstrations, briefing.tasks, device)
        self._lacks_demos = torch.ones(len(briefing.tasks), dtype=torch.bool, device=device)
        self._has_acted = torch.zeros_like(self._lacks_demos)
        # A plain flag beside the mask, so that a step need not wait for a GPU to read it.
        self._any_lacks_demos = True
        self._last_step: Batch = {}

    def observe(self, steps: Batch) -> None:
        """Take in K raw transitions for each environment, of which those with a true `mask` [N, K] count.

        The other keys are `observations`, `actions`, `rewards` and `next_observations`, all [N, K, ...].
        """
        raise NotImplementedError

    def decide(self, observations: Tensor) -> Tensor:
        """Return raw actions [N, A] for raw observations [N, ...], given all that has been observed."""
        raise NotImplementedError

    def forget(self, which: Tensor) -> None:
        """Drop all that was observed in the environments that the boolean mask `which` [N] marks."""
        raise NotImplementedError

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Observe the step that led here, then decide."""
        if self._demonstrated and self._any_lacks_demos:
            mask = self._demonstrated["mask"] & self._lacks_demos[:, None]
            self.observe(self._demonstrated | {"mask": mask})
            self._lacks_demos, self._any_lacks_demos = torch.zeros_like(self._lacks_demos), False
        self._finish_step(self._has_acted, observations, rewards)
        actions = self.decide(observations)
        self._last_step = {"observations": observations, "actions": actions}
        self._has_acted = torch.ones_like(self._has_acted)
        return actions

    def overrule(self, actions: Tensor) -> None:
        """Observe those actions in place of its own."""
        self._last_step["actions"] = actions

    def end_episode(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        """Observe those episodes' last steps."""
        self._finish_step(which & self._has_acted, observations, rewards)
        self._has_acted = self._has_acted & ~which

    def reset(self, which: Tensor) -> None:
        """Go back to knowing only the demonstrations."""
        self.forget(which)
        self._any_lacks_demos = True
        self._lacks_demos, self._has_acted = self._lacks_demos | which, self._has_acted & ~which

    def _finish_step(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        if self._last_step:
            # A reward that the user's loop did not pass arrives as NaN.
            mask = which & ~rewards.isnan()
            step = self._last_step | {"rewards": rewards.nan_to_num(), "next_observations": observations}
            self.observe({key: rows[:, None] for key, rows in (step | {"mask": mask}).items()})


def demonstrated_steps(
    store: EpisodeStore | None, tasks: Sequence[int], device: torch.device, most: int = 256
) -> Batch:
    """Return each task's transitions [N, K, ...], evenly thinned if they are many, or {} if none has any."""
    if store is None or not transition_counts(store).any():
        return {}
    steps = Transitions(store, torch.device("cpu")).spread(torch.tensor(tasks), most)
    keys = "observations", "actions", "rewards", "next_observations", "mask"
    return {key: steps[key].to(device) for key in keys}
