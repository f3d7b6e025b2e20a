"""The `pipeline` section, which every mode has. It does not import torch."""

from typing import Literal, Self, TypeAlias

from pydantic import Field, PrivateAttr, model_validator

from dingen.config.base import Component, Section

DEFAULT_TRAIN_ITER = 3000
Switch: TypeAlias = bool | Literal["auto"]


class SebulbaConfig(Section):
    """How `sebulba_pipeline` divides its work. Other modes ignore it."""

    actors: int = Field(2, ge=1)
    """Actor processes for each learner. They take turns, and each has all of that learner's env_num."""
    max_lag: int | None = Field(None, ge=0, le=100)
    """The most iterations by which a rollout's weights are behind the learner's, and so the most rollouts
    that wait in the queue. By default `actors`, the least that keeps all busy. 0 is lock-step."""
    actor_devices: list[str] = Field(default_factory=lambda: ["cpu"], min_length=1)
    """The devices that the actors take in turn."""
    learner_devices: list[str] | None = Field(None, min_length=1)
    """A device for each learner on this machine. By default there is one learner, on pipeline.device."""
    actor_timeout: float = Field(300.0, gt=0)
    """Seconds that the learner waits for a rollout before its actor counts as hung."""
    actor_restarts: int = Field(0, ge=0)
    """How many times in all a dead or hung actor is replaced before one ends the run."""


class TrainSettings(Component.Config):
    """The length of a run, its schedule and its hardware."""

    train_iter: int | None = Field(None, ge=1)
    """Training iterations, over all stages. If neither this nor env_step is set, the meta-RL policies
    choose by the size of the data, and others take 3000."""
    env_step: int | None = Field(None, ge=1)
    """Environment steps after which an online run ends. If train_iter is set too, the earlier counts."""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto, which takes CUDA if there is one."""
    threads: int | None = Field(None, ge=1)
    """CPU cores for the run: torch's threads, and processes that make data or step an evaluation's
    environments. By default all that it may use, with fewer threads for a small update."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Whether losses are computed under bf16 autocast. auto does so on a GPU that has bf16, and on such
    a CPU for a large update, unless the policy bootstraps values or learns online.
    Under bf16 a language model also samples in it. Weights and evaluation stay in fp32."""
    tf32: Switch = "auto"
    """Whether a GPU may round the inputs of an update's fp32 products to 10 bits. auto does, unless the
    policy learns online."""
    fused_optimiser: Switch = "auto"
    """Whether AdamW runs as one kernel. auto does, on the CPU too."""
    compile: Switch = "auto"
    """Whether updates go through torch.compile. auto does so where there is a compiler, in a stage that is
    long enough to repay it. If it fails, the run goes on without."""
    cuda_graphs: Switch = "auto"
    """Whether the denoising loop, and in one process the update, replay as CUDA graphs. auto does on a
    GPU."""
    data_on_device: Switch = "auto"
    """Whether the dataset is kept on the GPU, and not sent batch by batch. auto does so if it takes half
    of the free memory at most."""
    shard: bool = False
    """Whether distributed_pipeline divides the weights, their gradients and the optimiser's state among
    its processes, by FSDP2. It is for a language model that outgrows one device."""
    gather_to_sample: bool = False
    """With shard, whether each process holds the whole weights while it samples or evaluates. That is far
    quicker than gathering each layer for each token, if they fit."""
    peer_timeout: float = Field(30.0, ge=2)
    """Seconds of silence after which a rank counts as dead or frozen, and all ranks end."""
    stall_timeout: float = Field(3600.0, ge=1)
    """Seconds that ranks wait for one that is alive but busy, as with making data, before all end."""
    log_freq: int = Field(50, ge=1)
    """Iterations between lines of metrics.jsonl. Between them, the host never waits for a GPU."""
    eval_freq: int = Field(500, ge=0)
    """Iterations between evaluations for the learning curve. With 0, only before and after training."""
    save_freq: int = Field(500, ge=0)
    """Iterations between checkpoints. With 0, only when the run ends."""
    keep_checkpoints: int = Field(3, ge=1)
    """How many of the newest checkpoints stay on disk."""
    sebulba: SebulbaConfig = Field(default_factory=SebulbaConfig)
    """The actors and learners of sebulba_pipeline."""

    _has_default_length: bool = PrivateAttr(False)

    @property
    def has_default_length(self) -> bool:
        """Whether the config left the run's length open."""
        return self._has_default_length

    @model_validator(mode="after")
    def _default_length(self) -> Self:
        if self.train_iter is None and self.env_step is None:
            self.train_iter, self._has_default_length = DEFAULT_TRAIN_ITER, True
        return self
