"""Decoding beside the memory's bandwidth, and the int8 product beside the float32 one.

    python benchmarks/weights.py [--layers 30] [--most 1.3 1.8] [--least 1.5]

The decoder has SmolLM2-135M's shapes, with random weights in Flax's layout, and makes one token after 128. Everything
takes short turns in one process, so that a machine whose speed drifts slows all alike.
"""

import argparse
import functools
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from matmul import take_turn

WIDTH, HIDDEN, HEAD, KEY_HEADS, VOCABULARY, CACHE, POSITION = 576, 1536, 64, 3, 49152, 256, 128
SHAPES = {"q": (WIDTH, WIDTH), "k": (WIDTH, KEY_HEADS * HEAD), "v": (WIDTH, KEY_HEADS * HEAD), "o": (WIDTH, WIDTH)}
SHAPES |= {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
# Far more than any cache holds.
READ_BYTES = 512 << 20
PRODUCT_SIZE, TURNS = 1024, 7


def project(x, matrix, transposed=False):
    values, scales = matrix
    return x @ (values.T if transposed else values).astype(x.dtype) * scales


def normalise(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def decode(weights, cache, token, position):
    table, layers = weights
    x, updated = table[0][token].astype(np.float32) * table[1][token, None], []
    angles = position * 1e5 ** (-jnp.arange(HEAD // 2) / (HEAD // 2))
    cos, sin, mask = jnp.cos(angles), jnp.sin(angles), jnp.arange(CACHE) <= position

    def rotate(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    for w, (keys, values) in zip(layers, cache, strict=True):
        h = normalise(x)
        q, k, v = (project(h, w[name]).reshape(1, 1, -1, HEAD) for name in "qkv")
        keys = lax.dynamic_update_slice_in_dim(keys, rotate(k), position, 1)
        values = lax.dynamic_update_slice_in_dim(values, v, position, 1)
        updated.append((keys, values))
        h = jax.nn.dot_product_attention(rotate(q), keys, values, mask=mask[None, None, None])
        x += project(h.reshape(x.shape), w["o"])
        h = normalise(x)
        x += project(jax.nn.silu(project(h, w["gate"])) * project(h, w["up"]), w["down"])
    return project(normalise(x), table, transposed=True), updated


def decoder(dtype, layers):
    """A function that decodes one token, and the bytes of its weights."""
    rng = np.random.default_rng(0)

    def matrix(shape, channels):
        return jnp.asarray(rng.integers(-127, 128, shape, np.int8)).astype(dtype), jnp.full(channels, 3e-4)

    blocks = [{name: matrix(shape, shape[1]) for name, shape in SHAPES.items()} for _ in range(layers)]
    weights, step = (matrix((VOCABULARY, WIDTH), VOCABULARY), blocks), jax.jit(decode, donate_argnums=1)
    cache = [tuple(jnp.zeros((1, CACHE, KEY_HEADS, HEAD)) for _ in "kv") for _ in range(layers)]
    token, position = jnp.ones((1, 1), np.int32), jnp.int32(POSITION)

    def call():
        logits, cache[:] = step(weights, cache, token, position)
        return logits

    return call, sum(x.nbytes for x in jax.tree.leaves(weights))


def readers():
    """Functions that only read READ_BYTES. Which is faster, one array at a time or four, depends on the CPU."""
    arrays = [jnp.full(READ_BYTES // 16, n, np.int32) for n in range(4)]
    apart = jax.jit(lambda arrays: functools.reduce(lambda most, x: jnp.maximum(x, most).max(), arrays, 0))
    together = jax.jit(lambda arrays: functools.reduce(jnp.maximum, arrays).max())
    return [functools.partial(function, arrays) for function in (apart, together)]


def product(dtype, result):
    x, y = (jnp.ones((PRODUCT_SIZE, PRODUCT_SIZE), dtype) for _ in "xy")
    return functools.partial(jax.jit(functools.partial(jnp.matmul, preferred_element_type=result)), x, y)


def median_seconds(calls):
    for call in calls:
        call().block_until_ready()
    turns = [[take_turn(call, ()) for call in calls] for _ in range(TURNS)]
    return list(map(statistics.median, zip(*turns, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--most", type=float, nargs=2, default=[np.inf] * 2, help="for decoding in float32 and int8")
    parser.add_argument("--least", type=float, default=0, help="for the int8 product's speed over float32's")
    options = parser.parse_args()
    jax.config.update("jax_default_device", jax.devices("keel")[0])

    names = "float32", "int8"
    calls, sizes = zip(*[decoder(name, options.layers) for name in names], strict=True)
    *times, apart, together = median_seconds([*calls, *readers()])
    bandwidth, misses = READ_BYTES / min(apart, together), []
    print(f"bandwidth {bandwidth / 1e9:.1f} GB/s")
    for name, seconds, nbytes, most in zip(names, times, sizes, options.most, strict=True):
        ratio = seconds * bandwidth / nbytes
        misses.append(ratio > most)
        print(f"decoding in {name:8}{seconds * 1e3:6.2f} ms, {ratio:.2f} times its {nbytes / 1e6:.0f} MB / bandwidth")

    floats, integers = median_seconds([product(np.float32, np.float32), product(np.int8, np.int32)])
    print(f"size {PRODUCT_SIZE}: float32 {floats * 1e3:.2f} ms, int8 {integers * 1e3:.2f} ms, {floats / integers:.2f}x")
    return any(misses) or floats / integers < options.least


if __name__ == "__main__":
    sys.exit(main())
