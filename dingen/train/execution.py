"""How a run uses its hardware: the `auto` settings of the `pipeline` section, decided."""

import importlib.util
from dataclasses import dataclass
from typing import Literal

import torch

from dingen.cluster.world import ALONE, World
from dingen.errors import UserError
from dingen.policies.algorithm import Algorithm
from dingen.train.settings import TrainSettings

# Compiling takes about a minute, which a short run does not earn back.
_LEAST_ITERATIONS_TO_COMPILE = 20_000


@dataclass(frozen=True)
class Execution:
    """The defaults are one process in plain float32."""

    world: World = ALONE
    bf16: bool = False
    tf32: bool = False
    fused_optimiser: bool = True
    compile: bool = False
    graph_updates: bool = False
    graph_plans: bool = False


def choose_execution(
    config: TrainSettings, policy: Algorithm, device: torch.device, world: World, is_online: bool = False
) -> Execution:
    """Decide each setting, and refuse one that was asked for but cannot work."""
    on_gpu = device.type == "cuda"
    is_recent = on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)
    # bf16 has three digits, too few for the small differences between bootstrapped values.
    # The same goes for the ratios of probabilities that an online policy clips.
    bootstraps = is_online or any(update.targets for stage in policy.stages() for update in stage.updates)
    is_long = (config.train_iter or 0) >= _LEAST_ITERATIONS_TO_COMPILE

    def decide(key: str, given: bool | str, usual: bool, check: Literal["meta", "fullgraph", "bf16"]) -> bool:
        reason = policy.exemptions.get(check)
        if given is True and reason:
            raise UserError(
                f"pipeline.{key} does not suit the policy '{policy.config.type}': {reason} Set it to auto."
            )
        return usual and not reason if given == "auto" else bool(given)

    if config.cuda_graphs is True and not on_gpu:
        raise UserError(f"pipeline.cuda_graphs is true, but the device is {device}. Set it to auto.")
    wants_bf16 = {"bf16": True, "fp32": False}.get(config.precision, "auto")
    can_compile = on_gpu and importlib.util.find_spec("triton") is not None
    graphs = decide("cuda_graphs", config.cuda_graphs, on_gpu, "meta")
    return Execution(
        world,
        bf16=decide("precision", wants_bf16, is_recent and not bootstraps, "bf16"),
        tf32=is_recent and config.tf32 is not False,
        fused_optimiser=config.fused_optimiser is not False,
        compile=decide("compile", config.compile, can_compile and is_long, "fullgraph"),
        # The sum of gradients over ranks is watched from the host, which a graph cannot hold.
        graph_updates=graphs and world.size == 1,
        graph_plans=graphs,
    )
