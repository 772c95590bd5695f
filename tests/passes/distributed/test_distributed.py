"""examples/data_parallel.py, as processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "data_parallel.py"


@pytest.fixture
def start():
    started = []

    def start(processes, steps, **variables):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = [sys.executable, EXAMPLE, f"--coordinator={address}", f"--processes={processes}", f"--steps={steps}"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = os.environ | {"JAX_KEEL_FALLBACK": "error", "JAX_PLATFORMS": ""} | variables
        started.extend(
            subprocess.Popen([*command, f"--rank={n}"], env=environment, **streams) for n in range(processes)
        )
        return started[-processes:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def last_loss(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return float(output.rpartition("loss")[2].split()[0])


def test_two_processes_reach_the_loss_of_one(start):
    alone, *pair = map(last_loss, start(1, 300) + start(2, 300))
    # Predicting the mean would give 1.4.
    assert alone < 0.5 and pair == pytest.approx([alone, alone], rel=1e-3)


def test_a_process_ends_with_an_error_when_its_peer_is_killed(start):
    survivor, victim = start(2, 10**9)
    while "loss" not in (line := victim.stdout.readline()):
        assert line, victim.stderr.read()
    victim.kill()
    _, errors = survivor.communicate(timeout=120)
    assert survivor.returncode != 0 and "Gloo" in errors


def test_the_keel_device_refuses_such_a_job_and_gives_the_way(start):
    for process in start(2, 1, JAX_PLATFORMS="keel"):
        _, errors = process.communicate(timeout=120)
        assert process.returncode != 0 and "jax_keel.jit inside shard_map" in errors
