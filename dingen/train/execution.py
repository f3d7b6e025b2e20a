"""How a run uses its hardware: the `auto` settings of the `pipeline` section, decided."""

import os
import shutil
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Self

import torch

from dingen.cluster.world import ALONE, World
from dingen.errors import UserError
from dingen.models.encoders.base import ImageEncoder
from dingen.policies.algorithm import Algorithm
from dingen.train.settings import TrainSettings
from dingen.train.sharding import shardable_models

# Compiling takes about a minute, which a short stage does not earn back. On a GPU a small update that is
# replayed as a graph has so little left to gain that it needs far longer.
_ITERATIONS_TO_COMPILE, _SMALL_ITERATIONS_TO_COMPILE = 20_000, 300_000
# In weights times samples.
_SMALL_UPDATE = 2e8
# So that a run shows its first losses, or its first fault, at once.
_ITERATIONS_BEFORE_COMPILING = 1000


@dataclass(frozen=True)
class Execution:
    """The defaults are one process in plain float32."""

    world: World = ALONE
    bf16: bool = False
    tf32: bool = False
    fused_optimiser: bool = True
    compile: bool = False
    """Whether each loss is compiled."""
    compile_steps: bool = False
    """Whether whole steps are, in its place."""
    graph_updates: bool = False
    graph_plans: bool = False
    shard_on: torch.device | None = None
    """If the policy is to be divided among the ranks once training begins, where this rank's part goes."""
    compile_from: int = 0
    """A stage of fewer iterations is not compiled."""
    plain_iterations: int = 0
    """A stage's first iterations, which `compile_steps` leaves alone."""
    proves: bool = True
    """Whether bf16 and compilation must match the plain path before they are used."""
    dropped: set[str] = field(default_factory=set, compare=False)
    """The settings that have failed in this run, so that later updates and stages do not try them again."""

    def for_stage(self, length: int) -> Self:
        """Return the settings of a stage of so many iterations."""
        return replace(
            self,
            compile=self.compile and length >= self.compile_from,
            compile_steps=self.compile_steps
            and length >= self.compile_from
            and "compile" not in self.dropped,
            graph_updates=self.graph_updates and "graph_updates" not in self.dropped,
        )


def choose_execution(
    config: TrainSettings,
    policy: Algorithm,
    device: torch.device,
    world: World,
    is_online: bool = False,
    is_hooked: bool = False,
) -> Execution:
    """Decide each setting, and refuse one that was asked for but cannot work.

    A policy `is_hooked` if a hook may change it.
    """
    on_gpu = device.type == "cuda"
    capability = torch.cuda.get_device_capability(device) if on_gpu else (0, 0)
    is_recent = capability >= (8, 0)
    # bf16 has three digits, too few for the small differences between bootstrapped values.
    # The same goes for the ratios of probabilities that an online policy clips.
    bootstraps = is_online or any(update.targets for stage in policy.stages() for update in stage.updates)

    def decide(key: str, given: bool | str, usual: bool, check: Literal["meta", "fullgraph", "bf16"]) -> bool:
        reason = policy.exemptions.get(check)
        if given is True and reason:
            raise UserError(
                f"pipeline.{key} does not suit the policy '{policy.config.type}': {reason} Set it to auto."
            )
        return usual and not reason if given == "auto" else bool(given)

    if config.cuda_graphs is True and not on_gpu:
        raise UserError(f"pipeline.cuda_graphs is true, but the device is {device}. Set it to auto.")
    if config.shard:
        _check_sharding(config, policy, is_hooked)
    shards = config.shard and world.size > 1
    wants_bf16 = {"bf16": True, "fp32": False}.get(config.precision, "auto")
    is_small = work_of(policy) < _SMALL_UPDATE
    # On a CPU the casts of a small update cost what its products gain.
    has_bf16 = is_recent if on_gpu else not is_small and _cpu_has_bf16()
    bf16 = decide("precision", wants_bf16, has_bf16 and not bootstraps, "bf16")
    fused = config.fused_optimiser is not False
    is_undivided = world.size == 1 and policy.config.learn.micro_batch_on(device) is None
    traces = (
        device.type == "cpu" and is_undivided and fused and not (bf16 or is_hooked) and _is_traceable(policy)
    )
    can_compile = (traces and _has_compiler()) or (capability >= (7, 0) and find_spec("triton") is not None)
    compiles, waits = (
        decide("compile", config.compile, can_compile and not shards, "fullgraph"),
        config.compile == "auto",
    )
    compile_from = _SMALL_ITERATIONS_TO_COMPILE if on_gpu and is_small else _ITERATIONS_TO_COMPILE
    graphs = decide("cuda_graphs", config.cuda_graphs, on_gpu and not shards, "meta")
    return Execution(
        world,
        bf16=bf16,
        # An online policy acts in fp32, and its updates must find the same probabilities.
        tf32=is_recent and (not is_online if config.tf32 == "auto" else config.tf32),
        fused_optimiser=fused,
        compile=compiles and not traces,
        compile_steps=compiles and traces,
        # The sum of gradients over ranks is watched from the host, which a graph cannot hold.
        graph_updates=graphs and world.size == 1,
        graph_plans=graphs,
        shard_on=device if shards else None,
        # A trial that one rank gave up would leave the others waiting for its shards.
        proves=not shards,
        compile_from=compile_from if compiles and waits else 0,
        plain_iterations=_ITERATIONS_BEFORE_COMPILING if compiles and traces and waits else 0,
    )


def _check_sharding(config: TrainSettings, policy: Algorithm, is_hooked: bool) -> None:
    for model in shardable_models(policy):
        model.check_sharding()
    for key in ("compile", "cuda_graphs"):
        if getattr(config, key) is True:
            raise UserError(f"pipeline.shard does not work with pipeline.{key}=true. Set that to auto.")
    if is_hooked:
        raise UserError(
            "pipeline.shard does not work with a hook that uses the policy, since rank 0 holds only a part "
            "of it. If your hooks do not, set `only_watches = True` in their classes."
        )


def work_of(policy: Algorithm) -> int:
    """Return the size of an update, as weights times samples. A convolution's weight counts at each use."""
    weights = sum(weight.numel() for weight in policy.parameters())
    uses = sum(module.multiplications for module in policy.modules() if isinstance(module, ImageEncoder))
    return (weights + uses) * policy.config.learn.batch_size


def _has_compiler() -> bool:
    """Tell whether torch will find a C++ compiler, and Python's headers."""
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return any(map(shutil.which, compilers)) and Path(sysconfig.get_path("include"), "Python.h").exists()


def _is_traceable(policy: Algorithm) -> bool:
    """Tell whether its steps are known to depend on nothing but tensors and its config."""
    packages = {type(module).__module__.partition(".")[0] for module in policy.modules()}
    return packages <= {"dingen", "torch"} and not {"meta", "fullgraph"} & policy.exemptions.keys()


def _cpu_has_bf16() -> bool:
    """Elsewhere bf16 is emulated, and slower. An older torch does not tell."""
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
