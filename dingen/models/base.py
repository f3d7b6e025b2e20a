"""The base classes of registered networks."""

from torch import Tensor, nn

from dingen.config.base import Component


class Model(nn.Module, Component):
    """A network with a config. A policy says which kind it needs, and passes it the sizes."""

    kind = "model"


class VectorModel(Model):
    """Maps [..., inputs] to [..., outputs]. It is built as `cls(config, inputs, outputs)`."""


class ContextModel(Model):
    """Predicts rewards and dynamics under a task's vector z. It is built as `cls(config, spec)`."""

    size: int
    """The length of z."""

    def predict(self, states: Tensor, actions: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return rewards [B, T] and next states [B, T, S] for T steps of each task `context` [B, Z]."""
        raise self.not_written("predict")
