"""How many cores a process has, and how many of them a run takes. It does not import torch."""

import math
import os

from dingen.utils.system.cgroups import limits_in

# In weights times samples, an update so small that a second thread costs what it saves.
_WORK_OF_ONE_THREAD = 5e5


def usable_cores() -> int:
    """Return how many cores this process may run on, or fewer if a container gives it the time of fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*limits_in("cpu.max"), *limits_in("cpu.cfs_quota_us", "cpu.cfs_period_us", controller="cpu")]
    return max(1, min([allowed, *(round(quota / period) for quota, period in quotas if quota > 0)]))


def threads_for(work: float) -> int:
    """Return the most threads that an update of so many weights times samples keeps busy."""
    return math.ceil(math.sqrt(max(work / _WORK_OF_ONE_THREAD, 1)))
