"""In a fresh network namespace: start a Ray cluster, and run the dingen command against its address."""

import fcntl
import json
import socket
import struct
import subprocess
import sys

import ray

SET_INTERFACE_FLAGS, UP = 0x8914, 1

if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    cluster = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    try:
        command = [sys.executable, "-m", "dingen", *sys.argv[1:], "-o", f"ray={cluster['gcs_address']}"]
        status = subprocess.run(command, check=False).returncode
        print(json.dumps({"status": status, "jobs": len(ray._private.state.jobs())}))
    finally:
        ray.shutdown()
