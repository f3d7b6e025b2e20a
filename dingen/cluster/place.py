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
    is_bound: bool = False
    """Whether the launcher has given it cores of its own, and perhaps a GPU that the others cannot see."""


def find_place() -> Place | None:
    """Read the launcher's variables. Returns None outside a job."""
    env = os.environ
    try:
        is_bound = not ("RANK" in env and "WORLD_SIZE" in env)
        if not is_bound:
            rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
            local = int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", 1))
            address, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
            by_node = tasks_by_node(env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
            local = int(env["SLURM_LOCALID"]), by_node[min(int(env.get("SLURM_NODEID", 0)), len(by_node) - 1)]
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
    hosts_store = rank == 0 and env.get(HOSTED_BY_LAUNCHER) != "True"
    return Place(rank, size, *local, address, port, hosts_store, restarted, is_bound)


def tasks_by_node(counts: str) -> list[int]:
    """Spell out a Slurm list such as 4(x2),3."""
    runs = (part.removesuffix(")").partition("(x") for part in counts.split(","))
    return [int(tasks) for tasks, _, nodes in runs for _ in range(int(nodes or 1))]


def first_host(hosts: str) -> str:
    """Return the first of a Slurm list such as gpu[07-09,12],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
