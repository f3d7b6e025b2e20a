"""The base class of all algorithms, whatever they generate."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.config.base import Component, PathOrZooName
from dingen.data.windows import Batch
from dingen.policies.updates import LearnConfig, Loss, Stage, Update


class Algorithm(nn.Module, Component):
    """Networks and the losses that train them, for the kind of task that gives a `spec_type`.

    A subclass builds its networks in `__init__` and writes `loss`, or `updates` or `stages` for several
    losses. It never calls `backward` and never touches a file.
    """

    kind = "policy"

    class Config(Component.Config):
        """Settings of every policy."""

        init_from: PathOrZooName | None = None
        """A run folder or checkpoint whose weights and statistics to start from, or a zoo config, which is
        then trained once and cached."""
        learn: LearnConfig = Field(default_factory=LearnConfig)
        """How it is optimised."""

    spec_type: ClassVar[type]
    """The dataclass of shapes that it is built from. It trains on the tasks that give this type."""
    sources: ClassVar[tuple[str, ...]] = ("dataset",)
    """The built-in values of `collector.type` that it can learn from, its default first."""
    online: ClassVar[bool] = False
    """Whether that default is not the dataset. Setting it is short for `sources = ("replay",)`."""
    run_defaults: ClassVar[Mapping[str, Any]] = {}
    """Dotted keys of other sections, with the values that suit it where a config gives none."""
    starts_from: ClassVar[tuple[str, ...]] = ()
    """Other policies whose checkpoints `init_from` may name. `inherit` takes over their weights."""
    needs_pretraining: ClassVar[bool] = False
    """Whether a run without `init_from` is refused."""
    settings_of_weights: ClassVar[tuple[str, ...]] = ()
    """Keys of its config that a checkpoint must share, even where the shapes would fit."""
    exemptions: Mapping[str, str] = MappingProxyType({})
    """What its loss cannot do, as when it wraps another library's model, each with the reason: run with no
    host synchronisation ("meta"), trace as one graph ("fullgraph"), or stay finite in "bf16"."""
    uses_cuda_graphs = False
    """Set by the run. A loop of many small steps, such as denoising, may then be replayed as a graph."""
    uses_bf16 = False
    """Set by the run, for as long as losses are computed under bf16 autocast."""
    _place: Tensor

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "sources" not in vars(cls) and cls.online != (cls.sources[0] != "dataset"):
            cls.sources = ("replay",) if cls.online else ("dataset",)
        cls.online = cls.sources[0] != "dataset"

    def __init__(self, config: Config, spec: Any) -> None:
        super().__init__()
        self.config = config
        self.spec = spec
        self.register_buffer("_place", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """Where its parameters are."""
        return self._place.device

    def train(self, mode: bool = True) -> Self:
        """Keep a policy gradient in eval mode: with dropout, its ratio would not start at 1."""
        return super().train(mode and self.sources[0] not in ("on_policy", "groups"))

    def loss(self, batch: Batch) -> Loss:
        """Return the loss of a policy that has only one."""
        raise self.not_written("loss")

    def updates(self) -> list[Update]:
        """List the updates of one training iteration, in order."""
        return [Update("policy", self.loss, [p for p in self.parameters() if p.requires_grad])]

    def stages(self) -> list[Stage]:
        """List the stages of a run, in order."""
        return [Stage("train", self.updates())]

    def idle_parameters(self) -> list[str]:
        """Return the names of the parameters that take a gradient, but that no update trains or moves."""
        updates = [update for stage in self.stages() for update in stage.updates]
        moved = {id(p) for update in updates for p in update.parameters}
        moved |= {id(p) for update in updates for target in update.targets for p in target.copy.parameters()}
        return [name for name, p in self.named_parameters() if p.requires_grad and id(p) not in moved]

    def inherit(self, pretrained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return its starting weights, given those of a policy in `starts_from`. By default, by name."""
        return {**self.state_dict(), **pretrained}
