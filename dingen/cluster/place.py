"""Where this process stands in a job, as torchrun, Slurm or `--nproc` has told it."""

import os
import re
from dataclasses import dataclass

from dingen.errors import UserError

# Set by torchrun, and by `--nproc`, when the launcher and not rank 0 hosts the store.
HOSTED_BY_LAUNCHER = "TORCHELASTIC_USE_AGENT_STORE"
_SLURM_PORTS = range(20_000, 30_000)


@dataclass(frozen=True)
class Place:
    """One process of a job."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int
    hosts_store: bool
    restarted: bool


def find_place() -> Place | None:
    """Read the launcher's variables. Returns None outside a job."""
    env = os.environ
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
            local = int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", 1))
            address, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
            # Slurm has already given each task its own cores.
            local = int(env["SLURM_LOCALID"]), 1
            address = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
            port = int(env.get("MASTER_PORT") or _SLURM_PORTS[int(env["SLURM_JOB_ID"]) % len(_SLURM_PORTS)])
        else:
            return None
    except (KeyError, ValueError) as error:
        raise UserError(
            f"The launcher's variables are incomplete or not numbers ({error}). Set RANK, WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT, or start the job with torchrun or --nproc."
        ) from error
    if not 0 <= rank < size:
        raise UserError(f"RANK is {rank} and WORLD_SIZE is {size}. Number the ranks from 0 to {size - 1}.")
    restarted = any(env.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("TORCHELASTIC", "SLURM"))
    return Place(
        rank, size, *local, address, port, rank == 0 and env.get(HOSTED_BY_LAUNCHER) != "True", restarted
    )


def first_host(hosts: str) -> str:
    """Return the first of a Slurm list such as gpu[07-09,12],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
