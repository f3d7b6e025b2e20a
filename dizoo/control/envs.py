"""gymnasium's own environments, unchanged, with stored actors that make random, medium and expert data."""

from pathlib import Path

from dingen import ENV_REGISTRY
from dingen.tasks.control.single import SingleTask
from dizoo.actors import ShippedActorFamily


class _ControlTask(SingleTask, ShippedActorFamily):
    actor_folder = Path(__file__).with_name("actors")


@ENV_REGISTRY.register("gym_pendulum")
class Pendulum(_ControlTask):
    """Swing a pendulum up and hold it there."""

    class Config(SingleTask.Config):
        """Settings of `gym_pendulum`."""

        id: str | None = "Pendulum-v1"
        """The name for `gymnasium.make`."""

    actor_name = "pendulum"


@ENV_REGISTRY.register("gym_hopper")
class Hopper(_ControlTask):
    """Hop forwards on one leg."""

    class Config(SingleTask.Config):
        """Settings of `gym_hopper`."""

        id: str | None = "Hopper-v5"
        """The name for `gymnasium.make`."""

    actor_name = "hopper"


@ENV_REGISTRY.register("gym_halfcheetah")
class HalfCheetah(_ControlTask):
    """Run forwards as a planar cheetah."""

    class Config(SingleTask.Config):
        """Settings of `gym_halfcheetah`."""

        id: str | None = "HalfCheetah-v5"
        """The name for `gymnasium.make`."""

    actor_name = "halfcheetah"


@ENV_REGISTRY.register("gym_walker2d")
class Walker2d(_ControlTask):
    """Walk forwards on two legs."""

    class Config(SingleTask.Config):
        """Settings of `gym_walker2d`."""

        id: str | None = "Walker2d-v5"
        """The name for `gymnasium.make`."""

    actor_name = "walker2d"
