"""Chooses how a contraction is cut up, from a model of its cycles. Only shapes and the target have a say."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jax_keel.codegen.contraction.micro import LINE_BYTES, Tile
from jax_keel.codegen.contraction.problem import (
    SCATTERED_CYCLES,
    Problem,
    depends,
    is_contiguous,
    part,
    stride,
    vector_cycles,
)
from jax_keel.codegen.expression import Load
from jax_keel.target import Target

# Each row of a tile takes a general register, of which x86 has few.
MOST_ROWS = 8
# A sum's next FMA waits four cycles for its last, and a loop that tight cannot make up for any delay.
FMA_LATENCY = 4.8
# Cycles for entering and leaving a tile's loop, a chunk, and one entry of a table.
TILE_CYCLES, CHUNK_CYCLES, TABLE_CYCLES = 12, 300, 6
# Cycles for each vector that is stored into a packed block, and that is transposed.
PACK_CYCLES, TRANSPOSE_CYCLES = 3.5, 2.5
# Cycles for each byte of an operand that is read once more, from beyond the core's own caches.
REREAD_CYCLES = 0.03
# With so few rows, a large right operand takes longer to fetch than to multiply. It is then read in place, as long
# runs of as many lines as the CPU's prefetchers follow at once.
STREAMED_ROWS, STREAMS, STREAMED_COLUMNS = 16, 16, (256, 512, 1024)
# How much the time with each number of threads counts. A split must serve all, since it cannot follow the count.
THREAD_WEIGHTS = {2: 0.9, 8: 0.09, 64: 0.01}
# A thread is not worth less work than this.
THREAD_CYCLES = 30_000
# A way of posing the problem whose cycles come this close to the arithmetic's ends the search.
GOOD_ENOUGH = 1.25


class Reading(enum.Enum):
    """How an operand reaches the tiles."""

    IN_PLACE = enum.auto()
    # Copied into worker scratch, by vectors along its rows or columns.
    ACROSS = enum.auto()
    # Likewise, by vectors along the depth.
    ALONG = enum.auto()


@dataclass(frozen=True)
class Tiling:
    """A chunk is a block of `rows` by `columns` sums. It takes in the depth `depth` steps at a time."""

    problem: Problem
    tile: Tile
    rows: int
    columns: int
    depth: int
    left: Reading
    right: Reading
    # The results are stored by vectors along the rows.
    transposes: bool
    cycles: float
    # The cycles, plus those that threads are expected to wait for each other.
    score: float


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def step_cycles(rows: int, vectors: int) -> float:
    """For one step along the depth, with two FMAs and two loads a cycle."""
    return max(rows * vectors / 2, (rows + vectors + 1) / 2, FMA_LATENCY)


def _arithmetic(rows: int, vectors: int, tile_rows: int, tile_vectors: int) -> float:
    """Cycles for one step along the depth of all tiles, the smaller ones at the edges included."""
    heights = ((tile_rows, rows // tile_rows), (rows % tile_rows, 1))
    widths = ((tile_vectors, vectors // tile_vectors), (vectors % tile_vectors, 1))
    return sum(m * n * step_cycles(height, width) for height, m in heights for width, n in widths if height and width)


def choose_tile(rows: int, columns: int, lanes: int, target: Target, whole_panels: bool = False) -> tuple[Tile, float]:
    """The tile, and the cycles of one step along the depth of the whole result."""
    vectors, usual = -(-columns // lanes), target.vector_registers // 8
    options = []
    for width in (1, 2, 3, 4, 8):
        # Besides the sums, registers hold a row of the right operand and one element of the left.
        height = 1 if rows == 1 else min((target.vector_registers - 1 - width) // width, rows, MOST_ROWS)
        if height and width <= vectors and not (whole_panels and vectors % width):
            cycles = _arithmetic(rows, vectors, height, width)
            # The usual tile is most likely compiled already.
            options.append((cycles * (1 if width == usual else 1.03), -width, height, cycles))
    _, width, height, cycles = min(options)
    return Tile(height, -width * lanes), cycles


def _even_sizes(extent: int, multiple: int, limits: Iterable[int]) -> list[int]:
    """For each limit, the size that cuts the extent into the fewest blocks, as evenly as can be."""
    counts = {-(-extent // max(limit // multiple * multiple, multiple)) for limit in limits}
    return [round_up(-(-extent // count), multiple) for count in sorted(counts)]


def _depth_step(problem: Problem) -> int:
    assert type(problem.left) is Load
    return abs(problem.left.address.stride(problem.depth)) * problem.dtype.size


def _left_penalty(problem: Problem, columns: int, depth: int, target: Target) -> float:
    """The part by which tiles are slower on an unpacked left operand, if each step is in another cache line."""
    step = _depth_step(problem)
    if step < LINE_BYTES:
        return 0
    lines = target.l1_bytes // max(math.gcd(step, 4096), LINE_BYTES)
    return 0.25 * target.lanes(problem.dtype.size) * 2 / columns + 0.15 * (2 * depth > lines) + 0.3 * (depth > 256)


def _left_readings(problem: Problem, lanes: int) -> Iterator[tuple[Reading, float]]:
    """With the cycles for each element of a block."""
    left, rows, depth = problem.left, problem.rows, problem.depth
    if type(left) is Load and not any(depends(atom, rows) for atom in part(left.address, depth).terms):
        yield Reading.IN_PLACE, 0
        if _depth_step(problem) < LINE_BYTES:
            return
    across, along = (
        (vector_cycles(left, axis, lanes) + PACK_CYCLES) / min(lanes, axis.extent) for axis in (rows, depth)
    )
    yield (Reading.ACROSS, across) if across < along else (Reading.ALONG, along)


def right_readings(problem: Problem, lanes: int) -> Iterator[tuple[Reading, float]]:
    right, columns, depth = problem.right, problem.columns, problem.depth
    if type(right) is Load and stride(right.address, columns) == 1 and stride(right.address, depth) is not None:
        yield Reading.IN_PLACE, 0
    across = (vector_cycles(right, columns, lanes) + PACK_CYCLES) / min(lanes, columns.extent)
    along = (vector_cycles(right, depth, lanes) + PACK_CYCLES + TRANSPOSE_CYCLES) / min(lanes, depth.extent)
    yield (Reading.ACROSS, across) if across <= along else (Reading.ALONG, along)


def _right_penalty(problem: Problem, columns: int, depth: int, target: Target) -> float:
    """The part by which tiles are slower on an unpacked right operand, whose lines share few cache sets."""
    assert type(problem.right) is Load
    size = problem.dtype.size
    step = abs(problem.right.address.stride(problem.depth)) * size
    unaligned = 0.05 if step % target.vector_bytes else 0
    if step * depth <= target.l1_bytes or (step <= columns * size and step <= 256):
        return unaligned
    return unaligned + (0.25 if step % 2048 == 0 else 0.1)


def score(chunks: int, cycles: float, once: float) -> float:
    """`once` is what every thread does for itself."""
    total = 0.0
    for threads, weight in THREAD_WEIGHTS.items():
        used = min(threads, max(int(cycles / THREAD_CYCLES), 2))
        rounds = max(-(-chunks // used), chunks / used + 0.3)
        total += weight * min(used * (rounds * cycles / chunks + once), 6 * cycles + once)
    return total


def tilings(problem: Problem, target: Target, slack: float = 1.0) -> Iterator[Tiling]:
    """Leaves out those whose cycles alone exceed `slack` times an earlier score."""
    size = problem.dtype.size
    lanes = target.lanes(size)
    batch, rows, columns, depth = (
        axis.extent for axis in (problem.batch, problem.rows, problem.columns, problem.depth)
    )
    tile, step = choose_tile(rows, columns, lanes, target)
    tiles, vectors = -(-rows // tile.rows) * -(-columns // tile.columns), rows * -(-columns // lanes)
    transposes, storing = False, 0.0
    if not is_contiguous(problem.address, problem.columns, lanes):
        transposes = rows >= lanes and is_contiguous(problem.address, problem.rows, lanes)
        storing = vectors * (TRANSPOSE_CYCLES + PACK_CYCLES if transposes else SCATTERED_CYCLES * lanes)
    budget = target.l2_bytes // 2 // size
    lefts, rights = list(_left_readings(problem, lanes)), list(right_readings(problem, lanes))
    depths = _even_sizes(depth, lanes, (64, 128, 256) if len(lefts) > 1 else (256, 512, 1024))
    widths = _even_sizes(columns, tile.columns, (32, 64, 128, 256, 512))
    is_streamed = rights[0][0] is Reading.IN_PLACE and rows <= STREAMED_ROWS and depth * columns > 4 * budget
    if is_streamed := is_streamed and columns >= STREAMED_COLUMNS[0]:
        rights, depths, widths = rights[:1], [STREAMS], _even_sizes(columns, tile.columns, STREAMED_COLUMNS)
    row_sizes = {
        aligned: _even_sizes(
            rows, math.lcm(tile.rows, LINE_BYTES // size if aligned else 1), (24, 48, 96, 192, 384, 768)
        )
        for aligned in (False, True)
    }
    is_irregular = type(problem.left) is Load and stride(problem.left.address, problem.depth) is None
    best, table_cycles = math.inf, TABLE_CYCLES / 3 * is_irregular
    for steps, width, (left, left_cycles), (right, right_cycles) in itertools.product(depths, widths, lefts, rights):
        if steps * width > budget and width > min(widths):
            continue
        heights = row_sizes[transposes or left is Reading.ACROSS]
        depth_blocks, column_blocks = -(-depth // steps), -(-columns // width)
        penalty = _right_penalty(problem, width, steps, target) if right is Reading.IN_PLACE and not is_streamed else 0
        penalty += _left_penalty(problem, width, steps, target) if left is Reading.IN_PLACE else 0
        penalty += STREAMED_COLUMNS[0] / 8 / width * is_streamed
        fixed = step * depth * (1 + penalty) + storing + depth_blocks * (tiles * TILE_CYCLES + vectors)
        fixed += column_blocks * rows * (TABLE_CYCLES + depth * (left_cycles + REREAD_CYCLES * size))
        packing = columns * depth * (right_cycles + REREAD_CYCLES * size)
        if right is Reading.IN_PLACE and not is_streamed and (depth_blocks > 1 or steps * width > budget // 2):
            packing += columns * depth * PACK_CYCLES / lanes
        packing += column_blocks * depth * table_cycles
        for height in heights:
            held = (depth_blocks > 1 or transposes) * width + (left is not Reading.IN_PLACE) * steps
            if height * held > 1.5 * budget and height > min(heights):
                continue
            row_blocks = -(-rows // height)
            chunks = batch * row_blocks * column_blocks
            # A block that spans the whole depth stays packed for the next chunk.
            packings = 1 if depth_blocks == 1 else row_blocks
            cycles = batch * (fixed + packings * packing) + chunks * CHUNK_CYCLES
            if cycles > slack * best:
                continue
            once = packing / column_blocks * min(row_blocks - 1, 1) if depth_blocks == 1 else 0
            rating = score(chunks, cycles, once)
            best = min(best, rating)
            yield Tiling(problem, tile, height, width, steps, left, right, transposes, cycles, rating)


def choose(problems: Iterable[Problem], target: Target) -> Tiling:
    best: Tiling | None = None
    for problem in problems:
        best = min([*([best] if best else []), *tilings(problem, target)], key=lambda tiling: tiling.score)
        products = math.prod(axis.extent for axis in (problem.batch, problem.rows, problem.columns, problem.depth))
        if best.cycles < GOOD_ENOUGH * products / (2 * target.lanes(problem.dtype.size)):
            break
    assert best is not None
    return best
