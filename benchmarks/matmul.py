"""Matrix products on Keel beside stock JAX, in GFLOP/s.

    python benchmarks/matmul.py [--sizes 64 255 1000x300x77] [--types float32] [--floor 0.9]

The two take short turns in one process, so that a machine whose speed drifts slows both alike.
"""

import argparse
import statistics
import sys
import time

import jax
import numpy as np

SIZES = "64 97 128 200 256 333 512 777 1024 1531 2048".split()
TURNS = 5
TURN_SECONDS = 0.03
# Lets the other backend's threads stop spinning.
PAUSE_SECONDS = 0.003


def take_turn(function, arguments):
    time.sleep(PAUSE_SECONDS)
    times, deadline = [], time.perf_counter() + TURN_SECONDS
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function(*arguments).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def measure(rows, depth, columns, dtype):
    """Seconds for stock and for Keel, in the turn with the median ratio."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in ((rows, depth), (depth, columns))]
    function = jax.jit(jax.numpy.matmul)
    arguments = [jax.device_put(arrays, jax.devices(platform)[0]) for platform in ("cpu", "keel")]
    expected, actual = (np.asarray(function(*pair), np.float64) for pair in arguments)
    if np.linalg.norm(actual - expected) > 16 * float(jax.numpy.finfo(dtype).eps) * np.linalg.norm(expected):
        sys.exit(f"The products of {rows}x{depth}x{columns} in {dtype} differ.")
    turns = [[take_turn(function, pair) for pair in arguments] for _ in range(TURNS)]
    return sorted(turns, key=lambda turn: turn[0] / turn[1])[TURNS // 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="N, or ROWSxDEPTHxCOLUMNS")
    parser.add_argument("--types", nargs="+", default=["float32", "float64"])
    parser.add_argument("--floor", type=float, default=0, help="fail if any ratio is below this")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    ratios = []
    print(f"{'':28}{'stock':>8}{'Keel':>8}{'ratio':>8}")
    for dtype in options.types:
        for size in options.sizes:
            rows, depth, columns = ([int(extent) for extent in size.split("x")] * 3)[:3]
            stock, ours = measure(rows, depth, columns, dtype)
            ratios.append(stock / ours)
            work = 2e-9 * rows * depth * columns
            print(f"{dtype:10}{size:18}{work / stock:8.1f}{work / ours:8.1f}{ratios[-1]:7.2f}x", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    return min(ratios) < options.floor


if __name__ == "__main__":
    sys.exit(main())
