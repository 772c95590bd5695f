"""The least time that a workload could take on this machine, and its peak resident memory."""

import functools
import gc
import math
import re
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np


def fastest(function: Callable, *arguments: np.ndarray) -> float:
    import jax

    jitted, arrays = jax.jit(function), jax.device_put(arguments)
    return min(timeit.repeat(lambda: jitted(*arrays).block_until_ready(), number=1, repeat=25))


@functools.cache
def machine() -> tuple[float, float]:
    """FLOP/s of a large float32 product, and bytes a second of reading an array that no cache holds."""
    square, long = np.ones((1536, 1536), np.float32), np.ones((1 << 15, 1 << 12), np.float32)
    return 2 * len(square) ** 3 / fastest(lambda x: x @ x, square), long.nbytes / fastest(lambda x: x.sum(1), long)


def product_flops(jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        shapes, options = [x.aval.shape for x in (*equation.invars, *equation.outvars)], equation.params
        if equation.primitive.name == "dot_general":
            total += (
                2 * math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in options["dimension_numbers"][0][0])
            )
        elif equation.primitive.name == "conv_general_dilated":
            total += (
                2 * math.prod(shapes[2]) * math.prod(shapes[1]) // shapes[1][options["dimension_numbers"].rhs_spec[0]]
            )
        total += sum(product_flops(x.jaxpr) for x in options.values() if hasattr(x, "jaxpr"))
    return total


def limit(name: str, function: Callable, arguments: tuple) -> tuple[float, str]:
    """Milliseconds for the products' arithmetic in float32 or for reading the weights once, whichever is longer.

    A causal mask halves the arithmetic. Of an encoder's table of words, only a few rows are read.
    """
    import jax

    flops = product_flops(jax.make_jaxpr(function)(*arguments).jaxpr) / (2 if "causal" in name else 1)
    leaves = jax.tree.leaves_with_path(arguments[0])
    read = sum(x.nbytes for path, x in leaves if "word_embeddings" not in jax.tree_util.keystr(path))
    return max((1e3 * flops / machine()[0], "arithmetic"), (1e3 * read / machine()[1], "bandwidth"))


def peak_megabytes(work: Callable[[], object]) -> float:
    """The most that this process holds while it does the work. What it has freed before does not count."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6
