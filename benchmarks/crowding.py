"""Measures Keel with more threads than cores. It needs two idle cores, and uses no others.

`threads` compares JAX_KEEL_THREADS=64 with 2, in time and in bits. `processes` runs two processes of two threads side
by side, and gives the part of a lone thread's speed that the slower keeps. Beside it stands that part for two
processes of one thread, which shows what the machine itself takes.

    python benchmarks/crowding.py threads|processes [--only REGEX]
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
import zlib
from concurrent.futures import ProcessPoolExecutor

import scaling
from workloads import WORKLOADS

MOST_SLOWDOWN, LEAST_KEPT = 1.3, 0.9
# The system takes some tenths of a second to part two processes that start on one core.
TURNS, TURN_SECONDS = 3, 1.5


def digest() -> int:
    return zlib.crc32(b"".join(x.tobytes() for x in scaling.current["program"].run(scaling.current["arguments"])))


def mean_seconds() -> float:
    """Not the quickest run, which may have had both cores."""
    runs, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        scaling.current["program"].run(scaling.current["arguments"])
        runs += 1
    return seconds / runs


def compare_threads(*workers: ProcessPoolExecutor) -> tuple[list[float], bool]:
    turns = [[worker.submit(scaling.take_turn, False).result() for worker in workers] for _ in range(TURNS)]
    few, many = map(min, zip(*turns))
    if len({worker.submit(digest).result() for worker in workers}) > 1:
        sys.exit("The bits differ.")
    return [many / few], many / few <= MOST_SLOWDOWN


def compare_processes(lone: ProcessPoolExecutor, other: ProcessPoolExecutor, *pair) -> tuple[list[float], bool]:
    def slowest(workers) -> float:
        return max(run.result() for run in [worker.submit(mean_seconds) for worker in workers])

    turns = [[slowest(workers) for workers in ([lone], pair, (lone, other))] for _ in range(TURNS)]
    alone, *together = map(statistics.median, zip(*turns))
    return [alone / seconds for seconds in together], alone / together[0] >= LEAST_KEPT


MODES = {"threads": (compare_threads, (2, 64)), "processes": (compare_processes, (1, 1, 2, 2))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--only", default="", help="a regular expression")
    options = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("It takes two cores.")
    if not (names := list(filter(re.compile(options.only).search, WORKLOADS))):
        parser.error(f"No program matches {options.only!r}.")
    os.sched_setaffinity(0, cores[:2])
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    compare, counts = MODES[options.mode]
    context = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, context, scaling.start_worker, (count, False)) for count in counts]
    ratios, misses = [], 0
    for name in names:
        scaling.share_program(WORKLOADS[name], workers)
        row, is_good = compare(*workers)
        ratios.append(row[0])
        misses += not is_good
        print(f"{name:31}", *[f"{ratio:6.2f}" for ratio in row], "" if is_good else " missed", flush=True)
    print(f"{'geometric mean':32}{statistics.geometric_mean(ratios):6.2f}")
    return misses > 0


if __name__ == "__main__":
    sys.exit(main())
