"""Data-parallel training over several processes or machines. Only the switch below is Keel's.

python examples/data_parallel.py                                                   # one process
python examples/data_parallel.py --coordinator HOST:PORT --processes 2 --rank 0    # and rank 1 beside it
srun python examples/data_parallel.py --cluster                                    # or mpirun
"""

import argparse
import os

os.environ.setdefault("JAX_KEEL_AS_CPU", "1")

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

SIZES = (16, 64, 64, 1)
EXAMPLES = 512


def loss(layers, x, y):
    *hidden, (last_w, last_b) = layers
    for w, b in hidden:
        x = jnp.tanh(x @ w + b)
    return jnp.mean((x @ last_w + last_b - y) ** 2)


@jax.jit(donate_argnums=0)
def step(layers, x, y):
    value, gradients = jax.value_and_grad(loss)(layers, x, y)
    return jax.tree.map(lambda p, g: p - 0.05 * g, layers, gradients), value


def train(steps, devices):
    mesh = Mesh(devices, ("data",))

    def place(array, spec):
        """Every process makes the same arrays, and keeps its own part."""
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)

    rng = np.random.default_rng(0)
    layers = [(rng.standard_normal((m, n), "f") / m**0.5, np.zeros(n, "f")) for m, n in zip(SIZES, SIZES[1:])]
    layers = jax.tree.map(lambda array: place(array, P()), layers)
    x = rng.standard_normal((EXAMPLES - EXAMPLES % mesh.size, SIZES[0]), "f")
    x, y = place(x, P("data")), place(np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3], P("data"))
    for number in range(1, steps + 1):
        layers, value = step(layers, x, y)
        if number % 100 == 0 or number == steps:
            print(f"step {number}: loss {float(value):.6f}", flush=True)
    return float(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cluster", action="store_true", help="let JAX learn the job from Slurm or Open MPI")
    parser.add_argument("--coordinator", help="where rank 0 listens, as host:port")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    if options.cluster:
        jax.distributed.initialize()
    elif options.processes > 1:
        if not options.coordinator:
            parser.error("several processes need --coordinator")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.rank,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
            # How long the others go on waiting for a process that has died.
            heartbeat_timeout_seconds=10,
            shutdown_timeout_seconds=10,
        )
    train(options.steps, jax.devices())


if __name__ == "__main__":
    main()
