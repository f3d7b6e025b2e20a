"""Meta-DT (Wang et al., 2024): a prompted Decision Transformer whose states carry a world model's z."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler, Windows
from dingen.envs.spec import Spec
from dingen.models.context.recurrent_context import RecurrentContext
from dingen.models.observations import shown_columns
from dingen.models.scalers import Standardizer
from dingen.models.sequence.prompt_transformer import Segment
from dingen.policies.meta.from_logs import length_for
from dingen.policies.meta.prompt_dt import PROMPT, PromptDT
from dingen.policies.updates import Loss, Stage, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY

_LOGGED = "logged_"
_USUAL_LENGTH = 4000
_WORLD_SHARE = 0.3


@POLICY_REGISTRY.register("meta_dt")
class MetaDT(PromptDT):
    """Meta-DT: reads its task from its last steps, and is prompted with what those do not explain."""

    class Config(PromptDT.Config):
        """Settings of `meta_dt`."""

        world_model: ComponentConfig = part(MODEL_REGISTRY, "recurrent_context", RecurrentContext)
        """The context encoder, with the decoder that trains it."""
        context_length: int = Field(6, ge=2)
        """Context length K: steps of history that it sees, the present one included."""
        use_rewards: bool = False
        """Whether a state's token also carries the reward that led to it. z already does."""
        prompt_length: int = Field(5, ge=2)
        """Steps in the prompt."""
        prompt_segments: int = Field(3, ge=1)
        """Segments that are drawn. The prompt is the one on which the world model errs most."""
        prompt_start: Literal["best", "random", "tail"] = "random"
        """Where a segment lies in its episode: among the best rewarded twentieth, anywhere, or at the end."""

    config: Config
    sees_images = False
    run_defaults: ClassVar = {"pipeline.eval_freq": 0, "pipeline.save_freq": 2000}

    def __init__(self, config: Config, spec: Spec) -> None:
        state_size = len(shown_columns(spec, config.ignore_columns))
        world_model = MODEL_REGISTRY.build(config.world_model, state_size, spec.action_size)
        super().__init__(config, spec, world_model.size)
        self.world_model: RecurrentContext = world_model
        self.context_reward_scaler = Standardizer(())
        self.needs_rewards = True

    def fit_statistics(self, data: TrainingData) -> None:
        """Also set the scale of the rewards that the world model sees."""
        super().fit_statistics(data)
        self.context_reward_scaler.fit(data.episodes.rewards)

    def usual_length(self, data: TrainingData) -> int:
        """Train longer on more data."""
        return length_for(data.episodes, _USUAL_LENGTH)

    def sampler(self, data: TrainingData) -> Sampler:
        """Add a window from all episodes, good or not, for the world model."""
        prompted = super().sampler(data)
        logged = Windows(data.episodes, self.config.context_length, self.device)
        return lambda size: (
            prompted(size)
            | {_LOGGED + key: rows for key, rows in logged.draw(logged.even_tasks(size)).items()}
        )

    def stages(self) -> list[Stage]:
        """Train the world model, then freeze it and train the transformer."""
        frozen = set(map(id, self.world_model.parameters()))
        world = Update("world_model", self.world_loss, self.world_model.parameters())
        policy = Update("policy", self.loss, [p for p in self.parameters() if id(p) not in frozen])
        return [Stage("world_model", [world], _WORLD_SHARE), Stage("policy", [policy], 1 - _WORLD_SHARE)]

    def world_inputs(self, batch: Batch, prefix: str, length: int) -> list[Tensor]:
        """Return scaled states, actions, rewards and the mask, as windows [B * W, length, ...].

        Rewards are differences of returns-to-go. A window's last is unknown, and the model never reads it.
        """
        observations, actions, returns, mask = (
            batch[prefix + key].unflatten(1, (-1, min(length, batch[prefix + key].shape[1]))).flatten(0, 1)
            for key in ("observations", "actions", "returns_to_go", "mask")
        )
        rewards = self.context_reward_scaler(returns - returns.roll(-1, 1))
        return [self.states(observations)[..., self.columns], self.action_scaler(actions), rewards, mask]

    def world_loss(self, batch: Batch) -> Loss:
        """Return the squared error of the predicted reward and next state, given z."""
        inputs = self.world_inputs(batch, _LOGGED, self.config.context_length)
        return Loss.mean(self.world_model.errors(*inputs), batch[_LOGGED + "mask"][:, :-1])

    def segment(self, batch: Batch, prefix: str = "") -> Segment:
        """Scale raw steps, and join to each state the z of the steps before it in its window."""
        segment = super().segment(batch, prefix)
        length = self.config.prompt_length if prefix else self.config.context_length
        with torch.no_grad():
            vectors = self.world_model(*self.world_inputs(batch, prefix, length))
        return segment._replace(states=torch.cat([segment.states, vectors.view(*segment.mask.shape, -1)], 2))

    def prompt(self, batch: Batch) -> Segment | None:
        """Of each sample's segments, take the one with the largest prediction error."""
        if not self.config.use_prompt:
            return None
        count, length = self.config.prompt_segments, self.config.prompt_length
        with torch.no_grad():
            errors = self.world_model.errors(*self.world_inputs(batch, PROMPT, length))
        chosen = errors.sum(1).view(-1, count).argmax(1)
        samples = torch.arange(chosen.shape[0], device=chosen.device)
        return super().prompt(
            {
                key: rows.unflatten(1, (count, length))[samples, chosen]
                for key, rows in batch.items()
                if key.startswith(PROMPT)
            }
        )
