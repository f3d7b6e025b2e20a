"""The base class of algorithms that act in an environment."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.store import STEP_COLUMNS, EpisodeStore, Provenance
from dingen.data.training import TrainingData, fitted_to
from dingen.data.windows import Batch, Sampler, Windows
from dingen.envs.episode import Episode
from dingen.envs.nested import flat_observation, leaves, parts_of
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.encoders.base import ImageEncoder
from dingen.models.encoders.observations import CameraObservations
from dingen.models.observations import ObservationEncoder
from dingen.models.scalers import WIDE_BOUND, ActionScaler, OneHotActions
from dingen.policies.actor import Actor, Briefing, Portable, StatelessActor, example_inputs
from dingen.policies.algorithm import Algorithm
from dingen.policies.context_actor import ContextActor
from dingen.policies.updates import Stage
from dingen.registry import ENCODER_REGISTRY

Demonstration: TypeAlias = Episode | Mapping[str, Any] | Iterable[Episode | Mapping[str, Any]]

_NO_BOUND = 1e15
_RESCALED = (
    "%s go beyond the range that the checkpoint acts in. Its outputs are rescaled, and must be relearned."
)

_log = logging.getLogger(__name__)


class Policy(Algorithm):
    """An algorithm for control, with scalers for its observations and actions.

    The simplest subclass builds its networks in `__init__` and writes `loss` and `decide`. Override
    `updates` or `stages` for several losses, `sampler` for other batches, and `actor` for memory.
    """

    class Config(Algorithm.Config):
        """Settings of every policy for control."""

        image_encoder: ComponentConfig | None = part(ENCODER_REGISTRY, "cnn", ImageEncoder, nullable=True)
        """What turns each image of an observation into features. With null, pixels are plain numbers."""

    spec_type = Spec
    spec: Spec
    default_evaluator: ClassVar[str] = "meta"
    """What scores it on a family of tasks, where the config names no evaluator."""
    takes_discrete_actions: ClassVar[bool] = False
    """Whether it also serves a Discrete action space. `action_scaler` then gives one-hot actions."""
    joins_choices: ClassVar[bool] = True
    """Whether several logged columns of whole numbers are by default one choice among their combinations."""
    takes_agents: ClassVar[bool] = False
    """Whether it also serves a multi-agent env. `observation_scaler` is then for one agent's features."""
    sees_images: ClassVar[bool] = False
    """Whether images are encoded for it. It must then read observations only through `states`. A
    plugin's class does not inherit it from one of dingen's."""
    plans_observations: ClassVar[bool] = False
    """Whether it generates observations, which it cannot do of images."""
    needs_demonstrations = False
    needs_task_parameters = False
    needs_rewards = False
    """Whether its actions depend on the rewards received so far."""
    learns_from_rewards: ClassVar[bool] = True
    """Whether it reads the rewards of the logs that it trains on or is shown. If not, they may have none."""
    adapts = False
    """Whether its actor carries what it has seen from one episode of a task into the next."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A plugin that builds on one of dingen's policies may read pixels in its own way.
        source = next(base for base in cls.__mro__ if "sees_images" in vars(base))
        if source.__module__.startswith("dingen.") and not cls.__module__.startswith("dingen."):
            cls.sees_images = False

    def __init__(self, config: Algorithm.Config, spec: Spec) -> None:
        super().__init__(config, spec)
        if spec.agents and not self.takes_agents:
            raise UserError(
                f"The policy '{config.type}' is for one agent, but the env has {spec.agents}. "
                "Choose sable or ppo."
            )
        if spec.discrete and not self.takes_discrete_actions:
            raise UserError(
                f"The policy '{config.type}' needs continuous actions, but the env's are discrete. "
                "Choose bc, dt, iql, prompt_dt, meta_dt, ad, belief or ppo."
            )
        self.observation_scaler: ObservationEncoder
        if spec.cameras:
            self.observation_scaler = cameras = CameraObservations(spec, config.image_encoder)  # type: ignore[attr-defined]
            self.exemptions = {**cameras.exemptions, **self.exemptions}
        else:
            self.observation_scaler = ObservationEncoder(spec)
        self.action_scaler = OneHotActions(spec) if spec.discrete else ActionScaler(spec)
        self._episode_actor: Actor | None = None
        self._episode_begun = self._was_shown = False
        self._missed_rewards = 0

    def states(self, observations: Tensor) -> Tensor:
        """Return the features [..., S] that networks see of raw observations [..., *shape]."""
        return self.observation_scaler.features(observations)

    def stages(self) -> list[Stage]:
        """List the stages of a run. An image encoder that no update lists is trained by them all."""
        (stage,) = super().stages()
        if not self.spec.cameras:
            return [stage]
        listed = {id(parameter) for update in stage.updates for parameter in update.parameters}
        idle = [p for p in self.observation_scaler.parameters() if p.requires_grad and id(p) not in listed]
        return [
            replace(stage, updates=[replace(u, parameters=[*u.parameters, *idle]) for u in stage.updates])
        ]

    def fit_to_logs(self, data: TrainingData, is_new: bool) -> None:
        """Get ready to train on logs. Trained weights keep their statistics, where those still serve."""
        scaler, actions = self.action_scaler, data.episodes.actions
        if isinstance(scaler, ActionScaler) and (is_new or not scaler.covers(actions)):
            scaler.fit(actions)
            if not is_new:
                _log.warning(_RESCALED, "The logged actions")
        if is_new:
            self.observation_scaler.fit(data.episodes.observations)
            self.fit_statistics(data)
        self.prepare(data)

    def fit_to_bounds(self, trained_for: Spec | None) -> None:
        """Get ready to explore with no logs to take the scale of actions from."""
        scaler, bounds = self.action_scaler, np.array([self.spec.action_low, self.spec.action_high])
        if not isinstance(scaler, ActionScaler):
            return
        earlier = trained_for or self.spec
        if not (np.array_equal(bounds, [earlier.action_low, earlier.action_high]) or scaler.covers(bounds)):
            scaler.span(*bounds)
            _log.warning(_RESCALED, "The env's bounds")
        radius, fix = float(scaler.radius.max()), "Give the env's Box the range that actions really have."
        if radius > _NO_BOUND:
            raise UserError(
                f"The env's actions reach {radius:.3g}, which is too wide a range to explore. {fix}"
            )
        if radius > WIDE_BOUND:
            _log.warning(
                "The env's actions reach %.3g, and the policy explores all of that range. %s", radius, fix
            )

    def fit_statistics(self, data: TrainingData) -> None:
        """Compute more from the data, once `observation_scaler` is fitted. Keep it in buffers."""

    def prepare(self, data: TrainingData) -> None:
        """Get ready to train on this data. Unlike `fit_statistics`, it also runs for trained weights."""

    def usual_length(self, data: TrainingData) -> int | None:
        """Return the iterations to train for on this data, where the config leaves that open."""
        return None

    @classmethod
    def chooses_length(cls, config: Any) -> bool:
        """Tell whether it has a `usual_length` with these settings. That is not known before the data."""
        return cls.usual_length is not Policy.usual_length

    def fit_first_steps(self, steps: Batch) -> None:
        """Do what `fit_statistics` does for an online policy, from the steps collected before training."""

    def sampler(self, data: TrainingData) -> Sampler:
        """Return what draws its batches: by default single raw steps, evenly from all training tasks."""
        windows = Windows(data.episodes, 1, self.device)
        return lambda size: {key: rows[:, 0] for key, rows in windows.draw(windows.even_tasks(size)).items()}

    def decide(self, observations: Tensor) -> Tensor:
        """Return raw actions [N, A] for raw observations [N, ...], for a policy with no memory."""
        raise self.not_written("decide")

    def actor(self, briefing: Briefing) -> Actor:
        """Return what acts in a batch of environments, from the start of their episodes."""
        return StatelessActor(self.device, self.decide)

    def portable(self) -> Portable:
        """Return its way of acting as a pure function of tensors, for `dingen export`."""
        if type(self).actor is not Policy.actor:
            raise UserError(
                f"The policy '{self.config.type}' cannot be exported: it has an actor of its own, and no "
                "`portable` method. Act through dingen.load_policy."
            )
        return Portable(self.decide, example_inputs(self.spec))

    def task_vectors(
        self, demonstrations: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]
    ) -> Tensor | None:
        """Return what it infers [N, Z] from these tasks' demonstrations, if anything, for the report."""
        return None

    def reset(
        self,
        demonstration: Demonstration | None = None,
        *,
        task: Any = None,
        seed: int = 0,
        explore: bool = False,
    ) -> None:
        """Begin a task in your own environment loop, forgetting all that was seen before.

        `demonstration` is one or more episodes of the task, each an `Episode` or a dict of raw
        `observations`, `actions` and `rewards`; with `[]` the policy acts without one. `task` gives
        the task's parameters to a policy that is conditioned on them. `seed` decides which steps of the
        demonstration are used, and a diffusion policy's noise. With `explore`, a stochastic policy samples.
        """
        name = f"The policy '{self.config.type}'"
        store = parameters = None
        if self.needs_demonstrations:
            if demonstration is None and self.default_evaluator != "adaptation":
                raise UserError(
                    f"{name} must be shown its task. "
                    "Call policy.reset(demonstration), or reset([]) to try without."
                )
            if store := _as_store([] if demonstration is None else demonstration):
                store = fitted_to(store, self.spec, "the policy")
                if self.learns_from_rewards and not store.has_rewards:
                    raise UserError(f"{name} reads its demonstration's rewards. Pass one that has them.")
        if self.needs_task_parameters:
            task = task if self.spec.task_size else ()
            if task is None or np.size(task) != self.spec.task_size:
                raise UserError(
                    f"{name} needs {self.spec.task_size} task parameters. Call policy.reset(task=...)."
                )
            parameters = np.reshape(task, (1, self.spec.task_size))
        self.eval()
        with torch.no_grad():
            self._episode_actor = self.actor(Briefing([0], [seed], store, parameters, explore))
        self._episode_begun, self._was_shown, self._missed_rewards = False, store is not None, 0

    def act(self, observation: Any, reward: Any = None) -> Any:
        """Return the action for one raw observation: an array, or an int for one agent's discrete action.

        `reward` is what the previous action earned.
        """
        if self._episode_actor is None:
            self.reset()
        assert self._episode_actor is not None
        observation = self._checked(observation)
        if reward is None and self.needs_rewards and self._episode_begun:
            raise UserError(
                f"The policy '{self.config.type}' needs the last reward. Call "
                "policy.act(observation, reward), or policy.reset(...) if a new episode begins."
            )
        if reward is None and self._episode_begun:
            self._missed_rewards += 1
            if isinstance(self._episode_actor, ContextActor):
                reward = np.nan
                if self._missed_rewards == 1 and not self._was_shown:
                    _log.warning("The policy cannot infer its task without rewards. Pass them to policy.act.")
        self._episode_begun = True
        chosen = self._episode_actor(observation[None], np.reshape(0.0 if reward is None else reward, 1))
        action = self.spec.checked(chosen, 1)[0]
        if not self.spec.discrete:
            fits_int32 = self.spec.whole_actions and np.abs(action).max() < 2**31
            return action.astype(np.int32) if fits_int32 else action
        if self.spec.agents:
            return action[:, 0].astype(int)
        return int(action[0]) if len(action) == 1 else action.astype(int)

    def end_episode(self, observation: Any, reward: float) -> None:
        """Give it an episode's last observation and reward. The next `act` begins another on the same task.

        A policy that adapts keeps all that it has seen, until `reset` tells it that a new task begins.
        """
        if self._episode_actor is None or not self._episode_begun:
            raise UserError(
                "No episode is under way. Call policy.end_episode once, after an episode's last act."
            )
        if self.adapts and (reward is None or self._missed_rewards):
            raise UserError(
                f"The policy '{self.config.type}' adapts by its rewards, and was not given them all. Call "
                "policy.act(observation, reward) and policy.end_episode(observation, reward)."
            )
        last = (self._checked(observation)[None], np.reshape(0.0 if reward is None else reward, 1))
        with torch.no_grad():
            self._episode_actor.end_episode(
                torch.ones(1, dtype=torch.bool, device=self.device),
                *(torch.tensor(array, dtype=torch.float32, device=self.device) for array in last),
            )
        self._episode_begun = False

    def _checked(self, observation: Any) -> np.ndarray:
        if self.spec.cameras:
            observation = self.spec.layout.with_images_fitted(observation)
        parts = parts_of(observation) if isinstance(observation, Mapping) else self.spec.observation_parts
        if parts != self.spec.observation_parts and sorted(parts) == sorted(self.spec.observation_parts):
            # Keys that were listed beside an image keep the order of that list.
            by_name, parts = dict(leaves(observation)), self.spec.observation_parts
            observation = tuple(by_name[name] for name, _ in parts)
        if parts != self.spec.observation_parts:
            raise UserError(
                f"The observation has the parts {dict(parts)}, but the policy was trained on "
                f"{dict(self.spec.observation_parts) or 'plain arrays'}. Pass one from the same environment."
            )
        observation = flat_observation(
            observation if self.spec.observation_parts else np.asarray(observation)
        )
        if observation.shape != self.spec.observation_shape:
            raise UserError(
                f"The observation has shape {observation.shape}, but the policy was trained on "
                f"{self.spec.observation_shape}. Pass one observation from the same environment."
            )
        return observation


def _as_store(demonstration: Demonstration) -> EpisodeStore | None:
    episodes = []
    for entry in [demonstration] if isinstance(demonstration, Episode | Mapping) else demonstration:
        if isinstance(entry, Mapping) and all(key in entry for key in STEP_COLUMNS):
            entry = Episode(*(entry[key] for key in STEP_COLUMNS))
        if not isinstance(entry, Episode):
            raise UserError(f"A demonstration needs {', '.join(STEP_COLUMNS)}. Pass a dict with those keys.")
        episodes.append(entry)
    if not episodes:
        return None
    if len(tasks := sorted({episode.task for episode in episodes})) > 1:
        raise UserError(f"The demonstration mixes the tasks {tasks}. Pass data.demonstrations(task).")
    return EpisodeStore.from_episodes(
        (replace(episode, task=0, is_prompt=False) for episode in episodes), Provenance("The demonstration")
    )
