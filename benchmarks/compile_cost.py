"""What compiling costs at scale, with no disk cache: time against a program's size, memory against their number.

Also what having Keel installed costs a JAX program that does not use it.

    python benchmarks/compile_cost.py [growth] [memory] [installed]
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable

os.environ.update(JAX_KEEL_AS_CPU="1", JAX_KEEL_CACHE_DIR=os.devnull, JAX_KEEL_FALLBACK="error")

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def chain(ops: int, x: jax.Array) -> jax.Array:
    for n in range(ops // 5):
        x = lax.tanh(lax.add(lax.mul(x, np.float32(1 + n / ops)), x))
    return x


def layers(ops: int, x: jax.Array) -> jax.Array:
    weights = x
    for _ in range(ops // 7):
        x = lax.tanh(x @ weights)
        x = x - x.sum(0)
    return x


def fan(ops: int, x: jax.Array) -> jax.Array:
    return jnp.stack([lax.sin(lax.mul(x, np.float32(n))).sum() for n in range(ops // 7)])


def scalars(ops: int, x: jax.Array) -> jax.Array:
    a, b = x[0, 0], x[0, 1]
    for _ in range(ops // 3):
        a, b = lax.mul(a, b), lax.sub(lax.abs(a), b)
    return a


def _compile_seconds(program: Callable, ops: int) -> float:
    lowered = jax.jit(program, static_argnums=0).lower(ops, np.ones((64, 64), np.float32))
    began = time.process_time()
    lowered.compile()
    return time.process_time() - began


def growth() -> bool:
    """50,000 ops may take at most 12 times as long as 5,000."""
    ratios = []
    for program in (chain, layers, fan, scalars):
        _, small, large = (_compile_seconds(program, ops) for ops in (50, 5_000, 50_000))
        ratios.append(large / small)
        print(
            f"{program.__name__:8} 5,000 ops {small:.2f} s, 50,000 ops {large:.2f} s of CPU: {ratios[-1]:.1f}x",
            flush=True,
        )
    return max(ratios) <= 12


def _resident_mib() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def _spelled(number: int, x: jax.Array) -> jax.Array:
    y = lax.sqrt(x)
    for digit in np.base_repr(number, 5):
        y = (lax.add, lax.sub, lax.mul, lax.div, lax.min)[int(digit)](y, x)
    return y


def memory() -> bool:
    """Each of 10,000 programs has a kernel of its own. The second half may add at most 1 KiB for each."""
    x, sizes = jnp.ones(100), []
    for n in range(10_000):
        jax.jit(functools.partial(_spelled, n))(x).block_until_ready()
        if (n + 1) % 2500 == 0:
            sizes.append(_resident_mib())
    print("resident after each 2,500 programs:", ", ".join(f"{size:.0f} MiB" for size in sizes))
    return sizes[3] - sizes[1] < 5000 / 1024


def installed() -> bool:
    """Keel may add at most 30 ms to the start of JAX's backends."""
    script = """
import importlib.metadata, sys, time, jax
if sys.argv[1] == "hidden":
    found = importlib.metadata.entry_points
    importlib.metadata.entry_points = lambda **query: [x for x in found(**query) if "keel" not in x.value]
began = time.perf_counter()
jax.devices()
print(time.perf_counter() - began)
assert ("jax_keel" in sys.modules) == (sys.argv[1] == "seen")
"""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "JAX_KEEL_AS_CPU")
    }
    hidden, seen = (
        min(float(subprocess.check_output([sys.executable, "-c", script, way], env=environment)) for _ in range(5))
        for way in ("hidden", "seen")
    )
    print(f"jax.devices(): {hidden * 1e3:.0f} ms without Keel, {seen * 1e3:.0f} ms with it")
    return seen - hidden < 0.03


def main() -> int:
    checks = {check.__name__: check for check in (growth, memory, installed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(checks), help=", ".join(checks))
    passed = [checks[name]() for name in parser.parse_args().names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
