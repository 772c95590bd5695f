"""Looks for programs on which Keel is slower than stock XLA:CPU, among seeded draws of ops and short chains.

    python benchmarks/sweep.py 0 500 [--least 0.9] [--most-slow 0.01] [--list 20]

A ratio is stock's steady time over Keel's, each the least of several calls. A draw under `--least` is measured again,
for longer, and only then counts as slow. `sweep.py SEED` prints one draw with its profile.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from draws import Draw, draw

import jax_keel
from jax_keel.driver import optimiser

FIRST_LOOK, SECOND_LOOK = (0.01, 1), (0.04, 3)
# For the other backend's threads to stop spinning.
PAUSE_SECONDS = 0.002


def least_seconds(run: Callable[[], object], seconds: float) -> float:
    time.sleep(PAUSE_SECONDS)
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def compiled(drawn: Draw, platform: str) -> Callable[[], object]:
    arguments = jax.device_put(drawn.arguments, jax.devices(platform)[0])
    function = jax.jit(drawn.function)
    jax.block_until_ready(function(*arguments))
    # Until then, some kernels run on provisional code.
    optimiser.wait()
    return lambda: jax.block_until_ready(function(*arguments))


def measure(runs: Sequence[Callable[[], object]], seconds: float, turns: int) -> np.ndarray:
    return np.min([[least_seconds(run, seconds) for run in runs] for _ in range(turns)], axis=0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?")
    parser.add_argument("--least", type=float, default=0.9, help="the ratio under which a draw is slow")
    parser.add_argument("--most-slow", type=float, default=0.01, help="the share of slow draws that still passes")
    parser.add_argument("--list", type=int, default=20, help="how many of the lowest ratios to print")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if options.stop is None:
        drawn = draw(options.first)
        print(drawn.text, jax_keel.explain(drawn.function, *drawn.arguments).profile(), sep="\n")
        return 0

    rows = []
    with jax_keel.options(fallback="error"):
        for seed in range(options.first, options.stop):
            drawn = draw(seed)
            runs = [compiled(drawn, platform) for platform in ("cpu", "keel")]
            stock, ours = measure(runs, *FIRST_LOOK)
            if stock < options.least * ours:
                stock, ours = measure(runs, *SECOND_LOOK)
            rows.append((stock / ours, seed, stock * 1e3, ours * 1e3, drawn.text))
    print(" ratio   seed  stock ms   Keel ms")
    for row in sorted(rows)[: options.list]:
        print("{:5.2f}x {:6} {:9.3f} {:9.3f}  {}".format(*row))
    ratios = [row[0] for row in rows]
    slow = sum(ratio < options.least for ratio in ratios)
    print(f"{len(rows)} draws, geometric mean {statistics.geometric_mean(ratios):.2f}x, {slow} under {options.least}x")
    return int(slow > options.most_slow * len(rows))


if __name__ == "__main__":
    sys.exit(main())
