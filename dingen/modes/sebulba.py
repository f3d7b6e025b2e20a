"""The `sebulba_pipeline` mode: actor processes play while one or more learners train."""

from dataclasses import replace

import torch

from dingen.cluster.place import Place
from dingen.cluster.world import ALONE
from dingen.config.validate import source_settings
from dingen.errors import UserError
from dingen.modes.assembly import Assembly
from dingen.modes.base import Job
from dingen.modes.distributed import DistributedPipeline
from dingen.registry import COLLECTOR_REGISTRY, PIPELINE_REGISTRY
from dingen.run.result import Result
from dingen.sources.actor_pool import ActorPool
from dingen.sources.rollouts import RolloutCollector
from dingen.tasks.base import Feed
from dingen.utils.system.cores import usable_cores
from dingen.utils.system.devices import choose_device

_LEARNER_DEVICES = "pipeline.sebulba.learner_devices"


@PIPELINE_REGISTRY.register("sebulba_pipeline")
class SebulbaPipeline(DistributedPipeline):
    """Trains an on-policy algorithm while actor processes play its next rollouts."""

    def check(self, jobs: list[Job]) -> None:
        """Refuse a policy that takes no rollouts, and devices that are not there."""
        config = jobs[0].config
        if not issubclass(COLLECTOR_REGISTRY.get(source_settings(config).type), RolloutCollector):
            raise UserError(
                f"sebulba_pipeline is for on-policy algorithms such as ppo, dppo, sable and grpo, and "
                f"'{config.policy.type}' is none. Use -m serial_pipeline or -m distributed_pipeline."
            )
        if self.config.shard:
            raise UserError(
                "pipeline.shard does not suit sebulba_pipeline, whose actors each hold the whole model. Use "
                "-m distributed_pipeline, or set it to false."
            )
        for key in ("actor_devices", "learner_devices"):
            for name in getattr(self.config.sebulba, key) or ():
                choose_device(name, f"An entry of pipeline.sebulba.{key}")
        super().check(jobs)

    def usual_processes(self) -> int:
        """Start a learner for each listed device, or else one."""
        return len(self.config.sebulba.learner_devices or ()) or 1

    def check_devices(self, local_size: int) -> None:
        """Refuse a list of devices that is not one for each learner."""
        names = self.config.sebulba.learner_devices
        if names is None:
            return super().check_devices(local_size)
        if len(names) != local_size:
            raise UserError(
                f"{_LEARNER_DEVICES} lists {len(names)}, but {local_size} learners run on this machine. List "
                "one for each, or leave out --nproc."
            )
        devices = [choose_device(name, _LEARNER_DEVICES) for name in names]
        if any(
            device.type != devices[0].type or (device.type == "cuda" and devices.count(device) > 1)
            for device in devices
        ):
            raise UserError(f"{_LEARNER_DEVICES} is {names}. List a GPU of its own for each, or cpu for all.")

    def rank_device(self, place: Place | None) -> torch.device:
        """Take this learner's entry of the list, if there is one."""
        if names := self.config.sebulba.learner_devices:
            return choose_device(names[place.local_rank if place else 0], _LEARNER_DEVICES)
        return super().rank_device(place)

    def rank_threads(self, local_size: int) -> int:
        """Leave a core to each actor."""
        return max(1, usable_cores() // local_size - self.config.sebulba.actors)

    def run_alone(self, job: Job) -> Result:
        """Be the only learner."""
        self.check_devices(1)
        torch.set_num_threads(self.config.threads or self.rank_threads(1))
        return self.lead(job, ALONE, self.rank_device(None))

    def feed(self, assembly: Assembly, fit_statistics: bool) -> Feed:
        """Hand the collector's playing to actors."""
        feed, settings = super().feed(assembly, fit_statistics), self.config.sebulba
        assert isinstance(feed.source, RolloutCollector)
        first = assembly.execution.world.rank * settings.actors
        names = (
            settings.actor_devices[(first + index) % len(settings.actor_devices)]
            for index in range(settings.actors)
        )
        devices = [choose_device(name, "pipeline.sebulba.actor_devices") for name in names]
        lag = settings.actors if settings.max_lag is None else settings.max_lag
        pool = ActorPool(feed.source, devices, lag, settings.actor_timeout, settings.actor_restarts)
        return replace(feed, source=pool)
