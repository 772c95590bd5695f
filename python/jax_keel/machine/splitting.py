"""How work is split between threads.

A split of a sum changes its bits, so it follows the shapes and the target alone, and serves all thread counts at once.
Any other split changes no result, and may follow the machine.
"""

import math

from jax_keel.machine import costs

# Splits of sums.

# The blocks that a long fold should have, and a dot with a small result, whose blocks each pack their operands.
FOLD_BLOCKS, DOT_BLOCKS = 64, 32
# Each block of a scatter takes a whole copy of the array. One of single elements may have up to FOLD_BLOCKS.
SCATTER_BLOCKS = 8
# How much the time with each number of threads counts. A thread is not worth less work than THREAD_CYCLES.
THREAD_WEIGHTS = {2: 0.9, 8: 0.09, 64: 0.01}
THREAD_CYCLES = 30_000
# Work of this many cycles pays up to this part more to have a chunk for each of the most threads.
LONG_CYCLES, WIDE_SPLIT_COST = 100_000_000, 0.03


def busy_threads(threads: int, cycles: float) -> int:
    return min(threads, max(int(cycles / THREAD_CYCLES), 2))


def score(chunks: int, cycles: float, once: float) -> float:
    """The cycles, plus those that threads wait for each other. `once` is what every thread does for itself."""
    total = 0.0
    for threads, weight in THREAD_WEIGHTS.items():
        used = busy_threads(threads, cycles)
        rounds = max(-(-chunks // used), chunks / used + 0.3)
        total += weight * min(used * (rounds * cycles / chunks + once), 6 * cycles + once)
    return total * (1 + WIDE_SPLIT_COST * (cycles > LONG_CYCLES and chunks < max(THREAD_WEIGHTS)))


# Splits that change no result.

# Enough chunks: where more cost nothing, which is four for each of 64 threads; where each repeats some work; and
# where each is a strip of columns, which is prefetched worse the narrower it is.
FREE_CHUNKS, COSTLY_CHUNKS, STRIP_CHUNKS = 256, 16, 8
# Less work than two forks stays on the calling thread, since the other core's cache starts cold. A worker claims at
# least one fork's worth at once, so that claiming stays a small part of it.
PARALLEL_CYCLES, GRAIN_CYCLES = 2 * costs.FORK_CYCLES, costs.FORK_CYCLES
# The arenas of a parallel region's further workers may take this much for each thread. Larger blocks are meant to
# bound the memory, and their kernels fill the cores by themselves.
WORKER_BYTES = 4 << 20
# The splits that follow from shapes alone serve so many threads well. For more, a kernel is cut finer if that saves
# this part of its time, and adds at most this part to its work, since the further cores may be busy.
FEW_THREADS, LEAST_FINER_GAIN, MOST_FINER_COST = 2, 0.05, 0.2


def is_parallel(seconds: float) -> bool:
    return seconds >= costs.seconds(PARALLEL_CYCLES)


def grain(chunks: int, seconds: float) -> int:
    """How many chunks a worker claims at once."""
    return max(math.ceil(chunks * costs.seconds(GRAIN_CYCLES) / seconds), 1) if is_parallel(seconds) else chunks


def workers(blocks: int, seconds: float, arena_bytes: int, threads: int) -> int:
    """How many blocks of a parallel region run at once."""
    return min(threads, -(-blocks // grain(blocks, seconds)), 1 + threads * WORKER_BYTES // arena_bytes)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
