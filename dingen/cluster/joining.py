"""Joining the job that a launcher has started."""

import ipaddress
import os
import socket
import struct
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

from dingen.cluster.place import HOSTED_BY_LAUNCHER, Place
from dingen.cluster.watchdog import Watchdog
from dingen.cluster.world import World
from dingen.errors import Interrupted, ReportedError, TrainingError, UserError, reason_of
from dingen.registry.blame import blame

_JOIN_TIMEOUT = timedelta(minutes=10)
_POLL_SECONDS = 0.05
_GET_INTERFACE_ADDRESS = 0x8915  # From Linux's sockios.h.


@contextmanager
def joined(place: Place, device: torch.device, peer_timeout: float, stall_timeout: float) -> Iterator[World]:
    """Yield the job's world: NCCL between GPUs, and Gloo for all else. A failure inside ends every rank."""
    _choose_interface(place)
    try:
        store = _store(place)
        attempt = _agree_on_attempt(store, place)
        host = "The launcher that keeps the job's store" if HOSTED_BY_LAUNCHER in os.environ else "Rank 0"
        heartbeats = distributed.PrefixStore(f"{attempt}/heartbeats", _connect(place, hosts=False))
        watchdog = Watchdog(heartbeats, place.rank, place.size, host, (peer_timeout, stall_timeout))
        # The watchdog gives up first, since it can say on whom.
        patience = timedelta(seconds=2 * stall_timeout + peer_timeout)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store.set(f"{attempt}/ready/{place.rank}", "")
        store.wait([f"{attempt}/ready/{rank}" for rank in range(place.size)])
        watchdog.start()
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=distributed.PrefixStore(f"{attempt}/group", store),
            rank=place.rank,
            world_size=place.size,
            timeout=patience,
        )
        host_group = (
            distributed.new_group(backend="gloo", timeout=patience) if device.type == "cuda" else None
        )
    except RuntimeError as error:
        raise TrainingError(
            f"Rank {place.rank} could not join the job at {place.address}:{place.port} "
            f"({reason_of(error)}). Check that every rank has started and can reach that address. "
            "GLOO_SOCKET_IFNAME chooses the network."
        ) from error
    try:
        world = World(place.rank, place.size, watchdog, host_group)
        if device.type == "cuda":
            refuse_shared_gpus(world.map(lambda _: _identity(device), range(place.size)))
        yield world
    except BaseException as error:
        if isinstance(error, Interrupted):
            _leave(watchdog, host_group)
            raise
        message = str(error) if isinstance(error, UserError | TrainingError | OSError) else blame(error)
        if watchdog.announce(message or f"{error!r}.") and message:
            raise ReportedError(message) from error
        raise
    _leave(watchdog, host_group)


def refuse_shared_gpus(gpus: Sequence[str]) -> None:
    """Take each rank's GPU. A count cannot tell, since a launcher may show each rank other ones."""
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) < rank:
            raise UserError(
                f"Ranks {first} and {rank} would share a GPU: {len(gpus)} processes have {len(set(gpus))}. "
                "Start one for each GPU, as with Slurm's --ntasks-per-node, or set pipeline.device=cpu."
            )


def _identity(device: torch.device) -> str:
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"


def _leave(watchdog: Watchdog, host_group: Any) -> None:
    watchdog.stop()
    # The run is over and saved, so a rank that is lost now costs nothing.
    with suppress(RuntimeError):
        distributed.monitored_barrier(host_group, timedelta(seconds=30))
        distributed.destroy_process_group()


@cache
def _store(place: Place) -> Any:
    """Connect once, so that the store outlives each seed's run."""
    return _connect(place, place.hosts_store)


def _connect(place: Place, hosts: bool) -> Any:
    return distributed.TCPStore(place.address, place.port, None, hosts, _JOIN_TIMEOUT, wait_for_workers=False)


def _agree_on_attempt(store: Any, place: Place) -> str:
    """Return a name that all ranks share and no earlier attempt had. torchrun's store survives restarts."""
    token = uuid.uuid4().hex
    if place.rank:
        store.set(f"dingen/asks/{place.rank}", token)
        attempt = store.get(f"dingen/answer/{token}").decode()
        store.set(f"{attempt}/knows/{place.rank}", "")
        return attempt
    deadline, missing = time.monotonic() + _JOIN_TIMEOUT.total_seconds(), list(range(1, place.size))
    while missing := [rank for rank in missing if not store.check([f"{token}/knows/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the ranks {missing} never came")
        for key in (f"dingen/asks/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"dingen/answer/{store.get(key).decode()}", token)
        time.sleep(_POLL_SECONDS)
    return token


def _choose_interface(place: Place) -> None:
    """Gloo goes by the host's name, which often stands for loopback. Take the route to rank 0 instead."""
    if sys.platform != "linux" or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((place.address, place.port))  # With UDP this only looks the route up.
        address_here = probe.getsockname()[0]
        if ipaddress.ip_address(address_here).is_loopback and place.local_size < place.size:
            return
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address_here:
                    os.environ["GLOO_SOCKET_IFNAME"] = name
