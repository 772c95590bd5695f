"""Jobs of several processes. Every address is 127.0.0.1, and nothing looks for a cluster."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
from jaxlib import _jax


@contextlib.contextmanager
def started(script, *arguments, devices=(1, 1), as_cpu=True, **variables):
    """One process for each count of devices. It gets the coordinator's port, their number and its own, after those."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "JAX_PLATFORMS": "",
        "JAX_KEEL_AS_CPU": str(int(as_cpu)),
        "JAX_KEEL_FALLBACK": "error",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, script, *map(str, (*arguments, port, len(devices), rank))],
            env=environment | {"JAX_NUM_CPU_DEVICES": str(count)} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, count in enumerate(devices)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def keep_gloo_on_loopback():
    """By default it listens on whatever the host's name resolves to."""
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")


def join():
    """For a script that `started` runs. Gives its own arguments."""
    *arguments, port, count, rank = sys.argv[1:]
    keep_gloo_on_loopback()
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        int(count),
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
    )
    return arguments
