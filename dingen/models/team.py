"""Reading a team's flat observation. A single agent counts as a team of one."""

from torch import Tensor

from dingen.envs.spec import Spec

# Finite, since the entropy would take 0 * -inf.
_ILLEGAL_LOGIT = -1e9


class Team:
    """Cuts raw observations [..., *observation_shape] into the parts that `MultiAgentEnv` joined."""

    def __init__(self, spec: Spec) -> None:
        self.size = max(spec.agents, 1)
        self._spec = spec
        self._columns = spec.layout.columns if spec.agents else {}

    def features(self, observations: Tensor) -> Tensor:
        """Return what each agent observes, [..., N, *feature_shape]."""
        if not self._spec.agents:
            return observations.unsqueeze(-1 - len(self._spec.observation_shape))
        return observations[..., self._columns["observations"]].unflatten(-1, (self.size, -1))

    def legal(self, observations: Tensor) -> Tensor | None:
        """Return which actions [..., N, A] may be taken, if the environment says."""
        if "action_mask" not in self._columns:
            return None
        return observations[..., self._columns["action_mask"]].unflatten(-1, (self.size, -1)) > 0

    def step_counts(self, observations: Tensor) -> Tensor:
        """Return the steps [...] that the episodes have taken. Only a multi-agent env tells them."""
        return observations[..., self._columns["step_count"].start]


def masked(logits: Tensor, legal: Tensor | None) -> Tensor:
    """Return logits under which no illegal action is ever drawn."""
    return logits if legal is None else logits.masked_fill(~legal, _ILLEGAL_LOGIT)
