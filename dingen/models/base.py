"""The base classes of registered networks."""

from torch import nn

from dingen.config.base import Component


class Model(nn.Module, Component):
    """A network with a config. A policy says which kind it needs, and passes it the sizes."""

    kind = "model"


class VectorModel(Model):
    """Maps [..., inputs] to [..., outputs]. It is built as `cls(config, inputs, outputs)`."""
