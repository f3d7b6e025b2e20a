"""`--nproc`: starting the ranks on this machine, and leaving none of them behind.

torch's elastic launcher ends all ranks as soon as one fails, before rank 0 has said why, and reports that as
a traceback with status 1. A user's mistake must give one message and status 2. `torchrun` still works.
"""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence

from torch import distributed

from dingen.cluster.place import HOSTED_BY_LAUNCHER
from dingen.errors import TrainingError
from dingen.utils.system.signals import SIGNALLED, StopSignals

# Once one rank has ended, the others have this long to notice and to say why.
GRACE_SECONDS = 8.0
_POLL_SECONDS = 0.05
_LOOPBACK = "127.0.0.1"


def run_ranks(command: Sequence[str], count: int) -> int:
    """Run the command as each of `count` ranks, and return the job's exit status.

    The store lives here, so the ranks notice if this process is killed.
    """
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = dict(MASTER_ADDR=_LOOPBACK, MASTER_PORT=store.port, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    ranks: list[subprocess.Popen[bytes]] = []
    with StopSignals() as signals:
        try:
            for rank in range(count):
                variables = {**shared, "RANK": rank, "LOCAL_RANK": rank, HOSTED_BY_LAUNCHER: True}
                ranks.append(
                    subprocess.Popen(command, env=os.environ | {k: str(v) for k, v in variables.items()})
                )
            statuses = _wait(ranks, signals)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    ended = {rank: status for rank, status in enumerate(statuses) if status is not None}
    if signals.received and all(
        status in (-signals.received, SIGNALLED + signals.received, 1) for status in ended.values()
    ):
        return SIGNALLED + signals.received
    if killed := [rank for rank, status in ended.items() if status < 0]:
        raise TrainingError(f"Rank {killed[0]} was ended by {signal.Signals(-ended[killed[0]]).name}.")
    return max(ended.values())


def _wait(ranks: Sequence[subprocess.Popen[bytes]], signals: StopSignals) -> list[int | None]:
    deadline, has_forwarded = float("inf"), False
    while None in (statuses := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if signals.received and not has_forwarded:
            has_forwarded = True
            for process in ranks:
                process.send_signal(signals.received)
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)
    return statuses
