"""Times a data-parallel training step with 100 gradient leaves on two Keel devices and on two stock CPU devices.

python benchmarks/data_parallel.py
"""

import itertools
import os
import time

os.environ.update(JAX_KEEL_DEVICES="2", JAX_NUM_CPU_DEVICES="2", JAX_KEEL_FALLBACK="error")

import jax
import numpy as np
import residual_mlp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_keel.driver import optimiser


def manual_step(layers, x):
    return residual_mlp.step(layers, x, lambda gradients: jax.lax.pmean(gradients, "data"))


class Trainer:
    def __init__(self, platform, is_manual, width, batch):
        mesh, (layers, x) = Mesh(jax.devices(platform), ("data",)), residual_mlp.draw(width, batch)
        self.layers = jax.device_put(layers, NamedSharding(mesh, P()))
        self.x = jax.device_put(x, NamedSharding(mesh, P("data")))
        manual = jax.shard_map(manual_step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
        self.step = jax.jit(manual if is_manual else residual_mlp.step, donate_argnums=0)
        self.best = np.inf

    def time(self, steps):
        for _ in range(steps):
            start = time.perf_counter()
            self.layers = jax.block_until_ready(self.step(self.layers, self.x))
            self.best = min(self.best, time.perf_counter() - start)


def main():
    for (width, batch), kind in itertools.product(residual_mlp.SIZES, ("shard_map", "automatic")):
        stock, ours = (Trainer(platform, kind == "shard_map", width, batch) for platform in ("cpu", "keel"))
        for trainer in (stock, ours) * 3:
            trainer.time(10)
            optimiser.wait()
        np.testing.assert_allclose(ours.layers[0][0], stock.layers[0][0], atol=1e-5)
        name, ratio = f"width {width}, batch {batch}, {kind}", stock.best / ours.best
        print(f"{name:32} stock {stock.best * 1e3:6.2f} ms, Keel {ours.best * 1e3:6.2f} ms: {ratio:.2f}x")


if __name__ == "__main__":
    main()
