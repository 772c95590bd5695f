"""The time for one step of a 32-64-64-10 MLP with Adam at batch 16: sunk, and in stock JAX's Python loop.

python benchmarks/sink.py [--least 3]
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator

import jax
import numpy as np
import optax

import jax_keel

STEPS, TURNS = 2000, 7
optimizer = optax.adam(1e-3)


def loss(layers: list, x: jax.Array, y: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return optax.softmax_cross_entropy_with_integer_labels(x @ layers[-1][0] + layers[-1][1], y).mean()


def step(state: tuple, batch: tuple, control: jax_keel.Control | None = None) -> tuple[tuple, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(state[0], *batch)
    updates, moments = optimizer.update(gradients, state[1])
    return (optax.apply_updates(state[0], updates), moments), value


def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(1)
    x, y = rng.standard_normal((4096, 32), np.float32), rng.integers(10, size=4096, dtype=np.int32)
    for start in itertools.cycle(range(0, len(x), 16)):
        yield x[start : start + 16], y[start : start + 16]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--least", type=float, default=0, help="least ratio of stock's time to the sink's")
    least = parser.parse_args().least
    jax.config.update("jax_default_device", jax.devices("cpu")[0])

    rng = np.random.default_rng(0)
    layers = [(rng.normal(0, i**-0.5, (i, o)), np.zeros(o)) for i, o in itertools.pairwise((32, 64, 64, 10))]
    layers = jax.device_put(layers)
    state = layers, optimizer.init(layers)
    loop = jax_keel.sink(step, state, batches(), sink_size=200)
    jitted, loader = jax.jit(step, donate_argnums=0), batches()

    stock, sunk = [], []
    for _ in range(TURNS):
        began = time.perf_counter()
        for batch in itertools.islice(loader, STEPS):
            state, value = jitted(state, batch)
        value.block_until_ready()
        stock.append((time.perf_counter() - began) / STEPS)
        began = time.perf_counter()
        for _ in range(STEPS // 200):
            next(loop)
        sunk.append((time.perf_counter() - began) / STEPS)
    ratio = min(stock) / min(sunk)
    print(f"a step: stock {min(stock) * 1e6:.1f} us, sunk {min(sunk) * 1e6:.1f} us, {ratio:.2f}x")
    return 0 if ratio >= least else 1


if __name__ == "__main__":
    sys.exit(main())
