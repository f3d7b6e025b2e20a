"""Sable (Mahjoub et al., 2025): a team as a sequence of agents, under retention and PPO."""

import math
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from dingen.config.base import ComponentConfig, part
from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.distributions import Categorical, SquashedGaussian
from dingen.models.sequence.retention import Past, chunkwise, recurrent
from dingen.models.sequence.sable_network import Retain, SableNetwork
from dingen.models.team import masked
from dingen.policies.on_policy import Choice, OnPolicy, PolicyGradientLearnConfig
from dingen.policies.updates import Loss, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.rl.surrogate import value_errors

_TIE_BREAKER = 1e-20


class SableLearnConfig(PolicyGradientLearnConfig):
    """How the learner optimises Sable, whose one network gives both actions and values."""

    max_grad_norm: float | None = Field(0.5, gt=0)
    """Gradient clipping: longer gradients are scaled down to this norm."""


@POLICY_REGISTRY.register("sable")
class Sable(OnPolicy):
    """Encodes all agents' observations, then picks their actions one by one. It is linear in their number."""

    class Config(OnPolicy.Config):
        """Settings of `sable`."""

        model: ComponentConfig = part(MODEL_REGISTRY, "sable_network", SableNetwork)
        """The encoder and the decoder."""
        memory: bool = False
        """Whether it remembers the episode's earlier steps. Minibatches are then of whole sequences."""
        use_step_count: bool = False
        """Whether every retention layer is told the step of the episode."""
        chunk_size: int = Field(64, ge=1)
        """Tokens that training relates in parallel. It changes time and memory, and no result."""
        agent_order: Literal["rollout", "fixed", "minibatch"] = "rollout"
        """The order in which agents choose. rollout draws one for each environment and rollout, to act and
        train in. minibatch acts in a fixed order and shuffles it in training, as the authors' code does."""
        clip: float = Field(0.2, gt=0)
        """Clip range ε: how far an agent's probability ratio may leave 1. Higher allows larger steps."""
        value_clip: float | None = Field(0.2, gt=0)
        """If set, the clip range of the value loss: how far a value gains by leaving the rollout's."""
        value_weight: float = Field(0.5, ge=0)
        """The coefficient of the value loss."""
        entropy_weight: float = Field(0.01, ge=0)
        """The entropy coefficient. Higher explores for longer."""
        learn: SableLearnConfig = Field(default_factory=SableLearnConfig)
        """How it is optimised."""

    config: Config
    takes_discrete_actions = takes_agents = True

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        if config.use_step_count and not spec.agents:
            raise UserError(
                "policy.use_step_count needs a multi-agent env, which counts steps. Set it to false."
            )
        agents, features = self.team.size, self.state_size - spec.agents
        self.network: SableNetwork = MODEL_REGISTRY.build(config.model, agents, features, spec.action_size)
        self.distribution = Categorical() if spec.discrete else SquashedGaussian(spec.action_size)
        self.memory_size = math.prod(self.network.state_shape) if config.memory else 0
        # The agents' order is that of the last column, and the others decide the actions.
        self.noise_shape = agents, spec.action_size + 1

    def rollout_noise(self, generator: np.random.Generator, length: int) -> np.ndarray:
        """Keep one order for the whole rollout."""
        noise = super().rollout_noise(generator, length)
        noise[..., -1] = noise[0, :, -1]
        return noise

    def explore(self, observations: Tensor, memory: Tensor, noise: Tensor) -> Choice:
        """Encode once, then decode agent by agent in the recurrent form."""
        retain, states = self.recurrent_form(memory)
        encoded, values, positions = self._encode(observations[:, None], retain)
        keys = noise[..., -1] if self.config.agent_order == "rollout" else torch.zeros_like(values)
        # The ramp keeps the env's order among equal keys. ONNX has no stable sort.
        ramp = _TIE_BREAKER * torch.arange(self.team.size, device=keys.device)
        order, legal = (keys + ramp).argsort(dim=1), self.team.legal(observations)
        encoded, legal = _in_order(encoded, order), None if legal is None else _in_order(legal, order)
        previous = functional.pad(torch.zeros_like(noise[:, :1, 1:]), (1, 0), value=1.0)
        # All agents of a step have the same position.
        position = None if positions is None else positions[:, :1]
        outputs, draws = [], []
        for place in (slice(index, index + 1) for index in range(self.team.size)):
            decoded = self.network.decode(previous, encoded[:, place], position, retain)
            outputs.append(masked(decoded, None if legal is None else legal[:, place]))
            draws.append(self.distribution.draw(outputs[-1], noise[:, place, :-1]))
            previous = functional.pad(self._action(draws[-1]), (1, 0))
        output, drawn = (_in_order(torch.cat(rows, dim=1), order.argsort(dim=1)) for rows in (outputs, draws))
        kept = {"drawn": drawn, "log_probs": self.distribution.log_prob(output, drawn), "order": order}
        actions = self.action_scaler.restore(self._action(drawn)).view(-1, 1, *self.spec.action_shape)
        if self.memory_size:
            memory = torch.stack([states[layer] for layer in sorted(states)], dim=1).flatten(1)
        return Choice(actions, values, kept, memory)

    def values(self, observations: Tensor, memory: Tensor) -> Tensor:
        """Return each agent's value, [B, N]."""
        return self._encode(observations[:, None], self.recurrent_form(memory)[0])[1]

    def replay(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits or means [..., N, A] and values [..., N] of stored steps, in the chunkwise form.

        Each agent is given the stored actions of those before it, so one pass serves all.
        """
        observations, drawn, order = (
            batch[key] if self.memory_size else batch[key][:, None]
            for key in ("observations", "drawn", "order")
        )
        encoded, values, positions = self._encode(observations, self.chunkwise_form(batch, causal=False))
        encoded = _in_order(encoded.unflatten(1, order.shape[1:]), order).flatten(1, 2)
        earlier = functional.pad(_in_order(self._action(drawn), order)[:, :, :-1], (1, 0, 1, 0))
        earlier[:, :, 0, 0] = 1.0
        causal = self.chunkwise_form(batch, causal=True)
        outputs = self.network.decode(earlier.flatten(1, 2), encoded, positions, causal)
        outputs = _in_order(outputs.view_as(drawn), order.argsort(dim=-1))
        outputs = masked(outputs, self.team.legal(observations))
        return outputs.view_as(batch["drawn"]), values.view_as(batch["values"])

    def minibatch(self, rollout: Batch, samples: Tensor) -> Batch:
        """Shuffle the agents if that is asked for. The ratio then differs from 1 before any update."""
        batch = super().minibatch(rollout, samples)
        if self.config.agent_order == "minibatch":
            batch["order"] = batch["order"][..., torch.randperm(self.team.size, device=samples.device)]
        return batch

    def rescore(self, batch: Batch) -> Batch:
        """Return each agent's value, and the log-probability of its kept action."""
        outputs, values = self.replay(batch)
        return {"log_probs": self.distribution.log_prob(outputs, batch["drawn"]), "values": values}

    def loss(self, batch: Batch) -> Loss:
        """Return PPO's combined loss (its eq. 9), with a ratio, an advantage and a value for each agent."""
        config, (outputs, values) = self.config, self.replay(batch)
        log_probs = self.distribution.log_prob(outputs, batch["drawn"])
        surrogate = self.surrogate(batch, log_probs, batch["advantages"], config.clip)
        errors = value_errors(values, batch["values"], batch["returns"], config.value_clip)
        entropy = self.distribution.entropy(outputs)
        terms = surrogate.terms + config.value_weight * errors - config.entropy_weight * entropy
        return Loss.mean(terms, None, value_error=errors.mean(), entropy=entropy.mean(), **surrogate.means())

    def updates(self) -> list[Update]:
        """Train everything with one optimiser."""
        return [Update("policy", self.loss, list(self.parameters()), limits=self.limits)]

    def _action(self, drawn: Tensor) -> Tensor:
        return drawn if self.spec.discrete else drawn.tanh()

    def _encode(self, observations: Tensor, retain: Retain) -> tuple[Tensor, Tensor, Tensor | None]:
        """Map observations [B, T, ...] to tokens [B, T * N, E], their values, and their position codes."""
        positions = None
        if self.config.use_step_count:
            positions = self.network.positions(self.team.step_counts(observations))
            positions = positions.repeat_interleave(self.team.size, dim=1)
        features = self.observation_scaler.features(observations)
        features = features if self.spec.agents else features.unsqueeze(-2)
        return *self.network.encode(features, positions, retain), positions

    def recurrent_form(self, memory: Tensor) -> tuple[Retain, dict[int, Tensor]]:
        """Return the form for acting, and the states that it updates in one step."""
        states: dict[int, Tensor] = {}
        if self.memory_size:
            decayed = memory.unflatten(1, self.network.state_shape) * self.network.decays[:, None, None]
            states |= enumerate(decayed.unbind(1))

        def retain(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            outputs, states[layer] = recurrent(queries, keys, values, states.get(layer))
            return outputs

        return retain, states

    def chunkwise_form(self, batch: Batch, causal: bool) -> Retain:
        """Return the form for training on this minibatch."""
        past = Past(self.network.decays, batch["starts"]) if self.memory_size else None

        def retain(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            state = None if past is None else batch["memory"].unflatten(1, self.network.state_shape)[:, layer]
            return chunkwise(queries, keys, values, state, past, causal, self.config.chunk_size)[0]

        return retain


def _in_order(rows: Tensor, order: Tensor) -> Tensor:
    """Rearrange the agents of [..., N, X] by `order` [..., N]."""
    return rows.gather(-2, order[..., None].expand_as(rows))
