"""The `distributed_pipeline` mode: one run, with its batches and evaluations shared among processes."""

import time
from dataclasses import replace

import torch

from dingen.cluster.joining import joined
from dingen.cluster.place import Place, find_place
from dingen.cluster.world import World
from dingen.config.schema import RunConfig
from dingen.data.training import is_same_data
from dingen.errors import Interrupted, UserError
from dingen.modes.assembly import assemble
from dingen.modes.base import Job
from dingen.modes.serial import Opening, SerialPipeline
from dingen.registry import PIPELINE_REGISTRY
from dingen.run.folder import RunFolder
from dingen.run.result import Result
from dingen.tasks.base import EarlierTasks
from dingen.train.loop import Training
from dingen.utils.system.cores import usable_cores
from dingen.utils.system.devices import choose_device


@PIPELINE_REGISTRY.register("distributed_pipeline")
class DistributedPipeline(SerialPipeline):
    """Trains in several processes: those of --nproc, of torchrun, or of a Slurm step."""

    def check(self, jobs: list[Job]) -> None:
        """Let rank 0 look at the folders, which the others need not see."""
        if (place := find_place()) is None or place.rank == 0:
            self.check_folders([_restarted(job, place) for job in jobs])
        if place:
            self.check_size(jobs[0].config, place.size, place.local_size)

    def run(self, job: Job) -> Result:
        """Join the job. Rank 0 does what a serial run does, and the others follow it."""
        if (place := find_place()) is None:
            return self.run_alone(job)
        device = self.rank_device(place)
        sharing_cores = 1 if place.is_bound else place.local_size
        torch.set_num_threads(self.config.threads or self.rank_threads(sharing_cores))
        with joined(place, device, self.config.peer_timeout, self.config.stall_timeout) as world:
            try:
                led_result = self.lead(_restarted(job, place), world, device) if world.leads else None
            except Interrupted as interruption:
                world.leaders((None, interruption.signal_number))
                raise
            if not world.leads:
                self._follow(job, world, device)
            result, signal_number = world.leaders((led_result, 0))
            if result is None:
                raise Interrupted("", signal_number)
            return result

    def run_alone(self, job: Job) -> Result:
        """Train with no other process."""
        return super().run(job)

    def usual_processes(self) -> int:
        """Return how many processes to start when --nproc does not say: one for each GPU."""
        return torch.cuda.device_count() if self.config.device in ("auto", "cuda") else 1

    def check_size(self, config: RunConfig, size: int, local_size: int) -> None:
        """Raise UserError unless every process can have a sample, and a device."""
        if (samples := config.policy.learn.batch_size) < size:
            raise UserError(
                f"policy.learn.batch_size is {samples}, which leaves some of the {size} processes no sample. "
                f"It is the batch of all together, so raise it to {size} or more."
            )
        self.check_devices(local_size)

    def check_devices(self, local_size: int) -> None:
        """Raise UserError if processes on this machine would share a GPU."""
        name, place = self.config.device, find_place()
        gpus = 1 if ":" in name else torch.cuda.device_count()
        # Ranks that may each see other GPUs compare them as they join.
        sees_all = not (place and place.is_bound)
        if choose_device(name, "pipeline.device").type == "cuda" and sees_all and local_size > gpus:
            raise UserError(
                f"{local_size} processes on this machine would share the GPUs of pipeline.device={name}, of "
                f"which there are {gpus}. Start one for each GPU with device auto, or use cpu."
            )

    def rank_device(self, place: Place | None) -> torch.device:
        """Return this process's device."""
        device = choose_device(self.config.device, "pipeline.device")
        if place and device.type == "cuda" and ":" not in self.config.device:
            # Slurm may show each task its own GPU alone.
            return torch.device("cuda", place.local_rank % torch.cuda.device_count())
        return device

    def rank_threads(self, local_size: int) -> int:
        """Return this process's share of the cores."""
        return max(1, usable_cores() // local_size)

    def _follow(self, job: Job, world: World, device: torch.device) -> None:
        """Build what rank 0 has built, once it has filled the caches, and do as it says."""
        opening: Opening | None = world.leaders(None)
        if opening is None:
            return
        assembly = assemble(
            job.config, True, opening.spec, world, device, EarlierTasks.of(vars(opening.progress))
        )
        assembly.policy.load_state_dict(opening.parts["policy"])
        feed = self.feed(assembly, fit_statistics=False)
        if not is_same_data(feed.fingerprint, opening.progress.data_fingerprint):
            raise UserError(
                f"Rank {world.rank} has other training data than rank 0. Give every node the same files."
            )
        training = Training(
            assembly, feed.source, {}, RunFolder(opening.folder), opening.progress, time.perf_counter()
        )
        training.restore(opening.parts.__getitem__)
        opening.parts.clear()
        training.follow()


def _restarted(job: Job, place: Place | None) -> Job:
    return replace(job, resume=True) if place and place.restarted else job
