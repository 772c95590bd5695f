"""How close `jax_keel.plan_memory` comes to the optimum, and how long its default effort takes.

    python benchmarks/planner.py FOLDER [--seconds 5]

FOLDER holds the "challenging" problems of google/minimalloc, named NAME.CAPACITY.csv. Each fits its capacity.
"""

import argparse
import csv
import random
import time
from pathlib import Path

import jax_keel


def arena(buffers, seconds):
    offsets = jax_keel.plan_memory(buffers, seconds=seconds)
    return max(offset + size for offset, (_, _, size) in zip(offsets, buffers, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()

    for path in sorted(options.folder.glob("*.csv")):
        with path.open() as file:
            buffers = [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]
        name, capacity = path.stem.split(".")
        quick, slow = (arena(buffers, seconds) / int(capacity) for seconds in (0, options.seconds))
        print(f"{name}: {len(buffers)} buffers, {quick:.3f} of capacity, {slow:.3f} after {options.seconds:g} s")

    rng = random.Random(0)
    for count, longest in ((10_000, 50), (10_000, 10_000), (100_000, 50), (100_000, 100_000)):
        lowers = [rng.randrange(count) for _ in range(count)]
        buffers = [(lower, lower + rng.randint(1, longest), 64 << rng.randrange(12)) for lower in lowers]
        start = time.perf_counter()
        arena(buffers, 0)
        print(f"{count} random buffers that live for up to {longest} steps: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
