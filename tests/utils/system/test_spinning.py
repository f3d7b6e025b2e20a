import os
import platform
import subprocess
import sys

import pytest

from dingen.utils.system.spinning import Crowding

# The main thread shares its one core with a busy process.
BESIDE_A_BUSY_PROCESS = """
import os, subprocess, sys, time, torch
from dingen.utils.system.spinning import yield_cores_when_crowded

def threads_when(holds):
    deadline = time.time() + 60
    while not holds(count := len(os.listdir("/proc/self/task"))) and time.time() < deadline:
        pass
    return count

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
try:
    before = threads_when(bool)
    yield_cores_when_crowded()
    print(threads_when(lambda count: count >= before + 3) - before)
finally:
    busy.kill()
"""


def test_cores_are_scarce_at_once_and_free_only_after_a_calm_spell():
    crowding, running, waiting, verdicts = Crowding(0, 0), 0, 0, []
    for waited in [5, 30, 5, *[1] * 8, 5]:
        running, waiting = running + 100, waiting + waited
        verdicts.append(crowding.update(running, waiting))
    assert verdicts == [False, *[True] * 9, False, False]


@pytest.mark.skipif(platform.system() != "Linux", reason="It reads /proc.")
def test_a_crowded_process_gains_a_watcher_a_holder_and_an_idle_thread():
    env = {
        key: value for key, value in os.environ.items() if key not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
    }
    ended = subprocess.run(
        [sys.executable, "-c", BESIDE_A_BUSY_PROCESS], capture_output=True, text=True, env=env, check=True
    )
    assert ended.stdout.strip() == "3"
