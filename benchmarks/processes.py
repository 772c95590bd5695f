"""Times jobs of two processes on loopback, on Keel and on the stock CPU. Each process gets half of the cores.

A data-parallel step has 100 gradient leaves. An embedding step looks up 4,096 rows of a table that is sharded by rows,
and updates them. Its traffic is what the loopback interface has carried meanwhile, so nothing else should use that.

python benchmarks/processes.py [data_parallel] [embedding]
"""

import functools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

PROCESSES = 2
TABLE_ROWS, WIDTH, LOOKUPS = (100_000, 1_000_000), 64, 4096
SECONDS, TURNS, WARM_UP = 1.5, 8, 4


def loopback_bytes():
    (line,) = [line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:")]
    return int(line.split(":")[1].split()[0])


def work(port, rank, wanted):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank::PROCESSES] or cores)

    import jax
    import jax.numpy as jnp
    import numpy as np
    import residual_mlp
    from jax.experimental import multihost_utils
    from jax.sharding import Mesh, NamedSharding
    from jax.sharding import PartitionSpec as P
    from jaxlib import _jax

    # By default Gloo listens on whatever the host's name resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh, rng = Mesh(jax.devices(), ("data",)), np.random.default_rng(0)

    def place(array, *spec):
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*spec)), array.__getitem__)

    def measure(step, cases):
        """Each case is a state and batches, by name. They take turns, so that a noisy moment hits all alike."""
        step, states = jax.jit(step, donate_argnums=0), {name: state for name, (state, _) in cases.items()}
        times, traffic = {name: [] for name in cases}, dict.fromkeys(cases, 0)

        def run(name, count):
            batches = cases[name][1]
            for _ in range(count):
                start = time.perf_counter()
                states[name] = jax.block_until_ready(step(states[name], batches[len(times[name]) % len(batches)]))
                times[name].append(time.perf_counter() - start)

        checksums = {}
        for name in cases:
            run(name, WARM_UP)
            checksums[name] = float(np.abs(jax.tree.leaves(states[name])[0].addressable_data(0)[:1000]).mean())
        slowest = max(map(min, times.values()))
        count = int(multihost_utils.broadcast_one_to_all(np.int32(max(SECONDS / TURNS / slowest, 1))))
        for name in [*cases] * TURNS:
            before = loopback_bytes()
            run(name, count)
            traffic[name] += (loopback_bytes() - before) / count / TURNS
        for name in cases:
            seconds = float(np.median(times[name][WARM_UP:]))
            print("result", json.dumps([name, seconds, traffic[name], checksums[name]]), flush=True)

    def score(rows):
        return jnp.tanh(rows).sum()

    def update_rows(table, ids):
        return table.at[ids].add(-0.1 * jax.grad(score)(table[ids]))

    def update_table(table, ids):
        return table - 0.1 * jax.grad(lambda table: score(table[ids]))(table)

    for width, batch in residual_mlp.SIZES if "data_parallel" in wanted else ():
        layers, x = residual_mlp.draw(width, batch)
        case = jax.tree.map(place, layers), [place(x, "data")]
        measure(residual_mlp.step, {f"data-parallel, width {width}, batch {batch}": case})
    for step in (update_rows, update_table) if "embedding" in wanted else ():
        cases = {}
        for rows in TABLE_ROWS:
            table = jnp.full((rows, WIDTH), 0.5, device=NamedSharding(mesh, P("data")))
            batches = [place(rng.integers(0, rows, LOOKUPS, np.int32), "data") for _ in range(64)]
            cases[f"embedding, {step.__name__}, {rows:,} rows"] = table, batches
        measure(step, cases)


def run_job(as_cpu, wanted):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "", "JAX_KEEL_AS_CPU": str(as_cpu), "JAX_KEEL_FALLBACK": "error"}
    command = [sys.executable, __file__, "--work", str(port)]
    workers = [
        subprocess.Popen([*command, str(rank), *wanted], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in range(PROCESSES)
    ]
    outputs = [worker.communicate()[0] for worker in workers]
    assert not any(worker.returncode for worker in workers)
    return [json.loads(line.removeprefix("result")) for line in outputs[0].splitlines() if line.startswith("result")]


def main(wanted):
    for theirs, ours in zip(run_job(0, wanted), run_job(1, wanted), strict=True):
        assert abs(ours[3] - theirs[3]) <= 1e-4 * theirs[3], (ours, theirs)
        stock, keel = (f"{seconds * 1e3:7.2f} ms {traffic / 1e6:5.2f} MB" for _, seconds, traffic, _ in (theirs, ours))
        print(f"{ours[0]:42} stock {stock}, Keel {keel}: {theirs[1] / ours[1]:.2f}x")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
    else:
        main(sys.argv[1:] or ["data_parallel", "embedding"])
