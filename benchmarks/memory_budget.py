"""Runs gradients with no budget and in a part of their scratch, and compares time and peak resident memory.

    python benchmarks/memory_budget.py [mlp] [transformer] [recurrent] [pde]

Each run has a process of its own. Its resident figure is the rise of the peak during the calls, less the results.
"""

import hashlib
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_keel

MIB = 1 << 20


def weight(rng, *shape):
    return rng.standard_normal(shape, np.float32) * shape[0] ** -0.5


def mlp(rng, layers=32, width=512, batch=4096):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return (x * x).mean()

    return loss, ([weight(rng, width, width) for _ in range(layers)], rng.standard_normal((batch, width), np.float32))


def transformer(rng, layers=12, width=256, heads=4, batch=8, length=256):
    def normalize(x):
        return jax.nn.standardize(x, axis=-1)

    def loss(blocks, x):
        for qkv, out, up, down in blocks:
            q, k, v = jnp.split((normalize(x) @ qkv).reshape(batch, length, 3 * heads, -1), 3, axis=2)
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ out
            x += jax.nn.gelu(normalize(x) @ up) @ down
        return (x * x).mean()

    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    blocks = [[weight(rng, *shape) for shape in shapes] for _ in range(layers)]
    return loss, (blocks, rng.standard_normal((batch, length, width), np.float32))


def recurrent(rng, layers=12, width=256, batch=1024, steps=16):

    def loss(weights, x):
        for w in weights:
            x, _ = jax.lax.scan(lambda x, _, w=w: (jnp.tanh(x @ w), None), x, length=steps)
        return (x * x).mean()

    return loss, ([weight(rng, width, width) for _ in range(layers)], rng.standard_normal((batch, width), np.float32))


def pde(rng, size=256, steps=1000):
    """Allen-Cahn on a periodic grid, by the initial field and the diffusion coefficient."""

    def loss(parameters, target):
        def step(u, _):
            laplacian = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u
            return u + parameters["diffusion"] * laplacian + 0.002 * u * (1 - u * u), None

        return ((jax.lax.scan(step, parameters["start"], length=steps)[0] - target) ** 2).mean()

    start, target = rng.uniform(-1, 1, (2, size, size)).astype(np.float32)
    return loss, ({"start": start, "diffusion": np.float32(0.1)}, target)


def status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def measure(model, budget):
    """Gives the planned scratch, the resident scratch, the best seconds, the swap calls and a digest of the results."""
    jax_keel.enable(as_cpu=True)
    loss, arguments = model(np.random.default_rng(0))
    arguments = jax.block_until_ready(jax.device_put(arguments))
    with jax_keel.options(memory_budget=budget):
        gradient = jax.jit(jax.grad(loss)).lower(*arguments).compile()
    Path("/proc/self/clear_refs").write_text("5")
    before, seconds = status("VmRSS"), []
    for _ in range(3):
        results = None
        start = time.perf_counter()
        results = jax.tree.leaves(jax.block_until_ready(gradient(*arguments)))
        seconds.append(time.perf_counter() - start)
    resident = status("VmHWM") - before - sum(x.nbytes for x in results)
    written = int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1]) // len(seconds)
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results)).digest()
    return gradient.memory_analysis().temp_size_in_bytes, resident, min(seconds), written, digest


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def main():
    for model, share in ((mlp, 0.32), (transformer, 0.32), (recurrent, 0.32), (pde, 0.1)):
        if sys.argv[1:] and model.__name__ not in sys.argv[1:]:
            continue
        free = in_new_process(model, None)
        capped = in_new_process(model, int(free[0] * share))
        for label, (planned, resident, seconds, written, _) in (("no budget", free), ("budget", capped)):
            print(
                f"{model.__name__:12}{label:10} planned {planned / MIB:6.1f} MiB, resident {resident / MIB:6.1f} MiB, "
                f"written {written // MIB:4} MiB, {seconds:.3f} s"
            )
        bits = "the same bits" if free[-1] == capped[-1] else "OTHER BITS"
        print(f"{'':22} {capped[1] / free[1]:.2f} of the memory in {capped[2] / free[2]:.2f} of the time, {bits}")


if __name__ == "__main__":
    main()
