"""Chooses how a contraction is cut up, from a model of its cycles.

The number of threads has a say only in the rows and columns of a chunk, which change no sum.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jax_keel.analysis.tiles import WEIGHT_ROWS, usual_vectors, widens_in_first_strip
from jax_keel.codegen.expression import Apply, Load
from jax_keel.codegen.families.contraction.micro import Tile
from jax_keel.codegen.families.contraction.problem import (
    Problem,
    depends,
    is_contiguous,
    largest_load,
    panels,
    part,
    stride,
    vector_cycles,
)
from jax_keel.codegen.isa.table import MicroKernel
from jax_keel.ir import ops
from jax_keel.ir.dtypes import BF16, F16, F32, I4, I8, U4, U8
from jax_keel.machine import splitting
from jax_keel.machine.costs import GATHER_CYCLES, LINE_BYTES, MEMORY_BANDWIDTH, REREAD_CYCLES
from jax_keel.machine.splitting import round_up, score
from jax_keel.machine.target import Target

# Cycles for entering and leaving a tile's loop, a chunk, and one entry of a table.
TILE_CYCLES, CHUNK_CYCLES, TABLE_CYCLES = 12, 300, 6
# Cycles for each vector that is stored into a packed block, and that is transposed.
PACK_CYCLES, TRANSPOSE_CYCLES = 3.5, 2.5
# The sizes of blocks that are tried. A left operand whose every step is in another cache line gets shorter ones.
BLOCK_ROWS, BLOCK_COLUMNS = (24, 48, 96, 192, 384, 768), (32, 64, 128, 256, 512)
BLOCK_DEPTHS, STRIDED_BLOCK_DEPTHS = (256, 512), (64, 128, 256, 512)
# A right operand of so many bytes, which few rows multiply, is treated as `weights`.
WEIGHT_BYTES = 256 << 10
# For each byte of a left operand as large, if each step of the depth is in another cache line. It is not fetched ahead.
UNFETCHED_CYCLES = 0.15
# Weights take a tile of one row less, which is one more function to compile, if that leaves so much of the cycles. A
# last strip of one or two rows takes almost as long as a whole one.
LOWER_TILE_SHARE = 0.96
# With more rows, widening a block of weights once costs less than widening it for each strip.
WIDENED_ROWS = 128
# A way of posing the problem whose cycles come this close to the arithmetic's ends the search.
GOOD_ENOUGH = 1.25


class Reading(enum.Enum):
    """How an operand reaches the tiles."""

    IN_PLACE = enum.auto()
    # Copied into worker scratch, by vectors along its rows or columns.
    ACROSS = enum.auto()
    # Likewise, by vectors along the depth.
    ALONG = enum.auto()


# With the cycles for each element of a block.
Cost = tuple[Reading, float]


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
    fetches: bool = False
    # The weights, if they are packed in their own narrow type. Each strip then widens them in its registers.
    narrow: Load | None = None


def _narrow_weights(problem: Problem, target: Target) -> Load | None:
    """Those that are only converted, and cheaply enough to do so for each strip."""
    right = problem.right
    if problem.rows.extent > WIDENED_ROWS or problem.dtype is not F32:
        return None
    if type(right) is not Apply or not isinstance(right.op, ops.Convert):
        return None
    (source,) = right.arguments
    # With long vectors, shifting four bits out for each strip would add a sixth to the time.
    types = I8, U8, BF16, F16, *(() if widens_in_first_strip(target) else (I4, U4))
    return source if type(source) is Load and source.dtype in types else None


def _step_cycles(row: MicroKernel, rows: int, vectors: int) -> float:
    """For one step along the depth, with two loads a cycle."""
    return max(rows * vectors * row.cycles, (rows + vectors + 1) / 2, row.latency)


def _arithmetic(row: MicroKernel, rows: int, vectors: int, tile_rows: int, tile_vectors: int) -> float:
    """Cycles for one step along the depth of all tiles, the smaller ones at the edges included."""
    heights = ((tile_rows, rows // tile_rows), (rows % tile_rows, 1))
    widths = ((tile_vectors, vectors // tile_vectors), (vectors % tile_vectors, 1))
    return sum(m * n * _step_cycles(row, high, wide) for high, m in heights for wide, n in widths if high and wide)


def choose_tile(row: MicroKernel, rows: int, columns: int, target: Target, whole: bool = False) -> tuple[Tile, float]:
    """The tile, and the cycles of one step along the depth of all tiles. With `whole`, none is cut short."""
    lanes = target.lanes(row.accumulator.size)
    vectors, usual = -(-columns // lanes), usual_vectors(target)
    options = []
    for width in row.widths:
        # Besides the sums, registers hold a row of the right operand and one element of the left.
        most = (target.vector_registers - 1 - width) // width - row.flips_left
        height = 1 if rows == 1 else min(most, rows, row.most_rows)
        if height > 0 and width <= vectors and not (whole and vectors % width):
            cycles = _arithmetic(row, rows, vectors, height, width)
            # The usual tile is most likely compiled already.
            options.append((cycles * (1 if width == usual else 1.08), -width, height, cycles))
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


def _left_readings(problem: Problem, lanes: int) -> Iterator[Cost]:
    left, rows, depth = problem.left, problem.rows, problem.depth
    if type(left) is Load and not any(depends(atom, rows) for atom in part(left.address, depth).terms):
        yield Reading.IN_PLACE, 0
        if _depth_step(problem) < LINE_BYTES:
            return
    across, along = (
        (vector_cycles(left, axis, lanes) + PACK_CYCLES) / min(lanes, axis.extent) for axis in (rows, depth)
    )
    yield (Reading.ACROSS, across) if across < along else (Reading.ALONG, along)


def _panel_vectors(problem: Problem, lanes: int) -> int | None:
    """If the right operand is stored in panels that tiles can read: the vectors in each."""
    right, row = problem.right, problem.micro_kernel
    if type(right) is not Load or not (found := panels(right.address, problem.columns)):
        return None
    vectors, rest = divmod(found[0], lanes)
    return (
        vectors if not rest and vectors in row.widths[:4] and stride(right.address, problem.depth) == found[0] else None
    )


def _is_weights(problem: Problem) -> bool:
    load, count = largest_load(problem.right), problem.columns.extent * problem.depth.extent
    if not load or problem.rows.extent > WEIGHT_ROWS or (load is problem.right and load.size < count):
        return False
    return min(count * problem.micro_kernel.depth_group, load.size) * load.dtype.size >= WEIGHT_BYTES


def _stored_bytes(problem: Problem) -> float:
    """For each element of weights, which may be narrow or share a word."""
    load, count = largest_load(problem.right), problem.batch.extent * problem.columns.extent * problem.depth.extent
    assert load
    return min(load.size / count, problem.micro_kernel.depth_group) * load.dtype.bits / 8


def right_readings(problem: Problem, lanes: int) -> Iterator[Cost]:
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


class _Model:
    """The choices for one way of posing a dot, and what each costs for one element of the batch."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target, self.size = problem, target, problem.dtype.size
        self.rows, self.columns, self.depth = problem.rows.extent, problem.columns.extent, problem.depth.extent
        self.lanes = lanes = target.lanes(self.size)
        row, stored = problem.micro_kernel, _panel_vectors(problem, lanes)
        self.tile, self.step = choose_tile(
            row._replace(widths=(stored,)) if stored else row, self.rows, self.columns, target
        )
        if _is_weights(problem) and self.tile.rows > 2:
            lower = row._replace(widths=(self.tile.columns // lanes,), most_rows=self.tile.rows - 1)
            tile, step = choose_tile(lower, self.rows, self.columns, target)
            if step < LOWER_TILE_SHARE * self.step:
                self.tile, self.step = tile, step
        # The elements of a block that the second cache holds with ease. Groups of integers take all of it, since the
        # left operand is packed again for each block, beside less arithmetic.
        self.budget = target.l2_bytes // (1 if row.depth_group > 1 and row.accumulator.is_integer else 2) // self.size
        self.lefts, self.rights = list(_left_readings(problem, lanes)), list(right_readings(problem, lanes))
        self.is_panelled, self.fetches = bool(stored), _is_weights(problem)
        self.narrow = _narrow_weights(problem, target) if self.fetches else None
        if stored:
            self.rights = [(Reading.IN_PLACE, 0)]
        elif self.fetches and self.columns > 4 * self.tile.columns:
            self.rights = self.rights[-1:]
        self.is_irregular = type(problem.left) is Load and stride(problem.left.address, problem.depth) is None
        left = largest_load(problem.left)
        nbytes = min(self.rows * self.depth, left.size) * left.dtype.size if left else 0
        is_across = left and left.address.stride(problem.rows) == 1 and self.rows > self.columns
        self.waiting = UNFETCHED_CYCLES * nbytes if is_across and nbytes >= WEIGHT_BYTES else 0
        self.transposes, self.storing = False, 0.0
        if not is_contiguous(problem.address, problem.columns, lanes):
            self.transposes = self.rows >= lanes and is_contiguous(problem.address, problem.rows, lanes)
            self.storing = TRANSPOSE_CYCLES + PACK_CYCLES if self.transposes else GATHER_CYCLES * lanes
        self.multiples = self.tile.rows, math.lcm(self.tile.rows, LINE_BYTES // self.size)
        self._heights = [_even_sizes(self.rows, multiple, BLOCK_ROWS) for multiple in self.multiples]

    def blocks(self) -> Iterator[tuple[int, int, Cost, Cost]]:
        """The depth and columns of a block, and how each operand is read."""
        depths = _even_sizes(self.depth, self.lanes, STRIDED_BLOCK_DEPTHS if len(self.lefts) > 1 else BLOCK_DEPTHS)
        widths = _even_sizes(self.columns, self.tile.columns, BLOCK_COLUMNS)
        for steps, width in itertools.product(depths, widths):
            if steps * width <= self.budget or width == widths[-1]:
                yield from ((steps, width, left, right) for left in self.lefts for right in self.rights)

    def heights(self, steps: int, width: int, left: Reading) -> list[int]:
        *heights, least = self._heights[self.transposes or left is Reading.ACROSS]
        held = (steps < self.depth or self.transposes) * width + (left is not Reading.IN_PLACE) * steps
        return [*(height for height in heights if height * held <= 1.5 * self.budget), least]

    def summing(self, steps: int, width: int, left: Cost, right: Cost) -> float:
        """The cycles that do not depend on the rows of a block."""
        problem, tile, rows, depth = self.problem, self.tile, self.rows, self.depth
        penalty = _left_penalty(problem, width, steps, self.target) if left[0] is Reading.IN_PLACE else 0
        if right[0] is Reading.IN_PLACE and not self.is_panelled:
            penalty += _right_penalty(problem, width, steps, self.target)
        tiles, vectors = -(-rows // tile.rows) * -(-self.columns // tile.columns), rows * -(-self.columns // self.lanes)
        storing = vectors * self.storing + -(-depth // steps) * (tiles * TILE_CYCLES + vectors)
        reading = -(-self.columns // width) * rows * (TABLE_CYCLES + depth * (left[1] + REREAD_CYCLES * self.size))
        return self.step * depth * (1 + penalty) + storing + reading + self.waiting

    def preparing(self, steps: int, width: int, right: Cost) -> float:
        """The cycles for making all of the right operand ready once, with the tables of depths."""
        cycles = right[1] + REREAD_CYCLES * self.size
        if right[0] is Reading.IN_PLACE and not self.is_panelled:
            # The first strip then waits for the lines that packing would have fetched.
            cycles += PACK_CYCLES / self.lanes * (steps < self.depth or steps * width > self.budget // 2)
        tables = -(-self.columns // width) * TABLE_CYCLES / 3 * self.is_irregular
        if self.fetches and right[0] is Reading.ACROSS and not self.narrow:
            # A block that takes a part of each cache line leaves the rest to be fetched again.
            cycles += max(LINE_BYTES / width - _stored_bytes(self.problem), 0) / MEMORY_BANDWIDTH
        return self.depth * (self.columns * cycles + tables)


def tilings(problem: Problem, target: Target, slack: float = 1.0) -> Iterator[Tiling]:
    """Leaves out those whose cycles alone exceed `slack` times an earlier score."""
    model, batch, best = _Model(problem, target), problem.batch.extent, math.inf
    for steps, width, left, right in model.blocks():
        summing, preparing = model.summing(steps, width, left, right), model.preparing(steps, width, right)
        if batch * (summing + preparing) > slack * best:
            continue
        column_blocks = -(-model.columns // width)
        for height in model.heights(steps, width, left[0]):
            row_blocks = -(-model.rows // height)
            chunks = batch * row_blocks * column_blocks
            # A block that spans the whole depth stays packed for the next chunk.
            is_kept = steps >= model.depth and row_blocks > 1
            cycles = batch * (summing + preparing * (1 if is_kept else row_blocks)) + chunks * CHUNK_CYCLES
            if cycles <= slack * best:
                rating = score(chunks, cycles, is_kept * preparing / column_blocks)
                best = min(best, rating)
                readings = left[0], right[0]
                yield Tiling(
                    problem,
                    model.tile,
                    height,
                    width,
                    steps,
                    *readings,
                    model.transposes,
                    cycles,
                    rating,
                    model.fetches,
                    model.narrow if right[0] is Reading.ACROSS else None,
                )


def cut_finer(tiling: Tiling, target: Target, threads: int) -> Tiling:
    """Smaller chunks, if threads would wait. The tile and the blocks of the depth stay, and so do the bits."""
    problem, threads = tiling.problem, splitting.busy_threads(threads, tiling.cycles)
    batch, rows, columns = problem.batch.extent, problem.rows.extent, problem.columns.extent

    def span(height: int, width: int, cycles: float) -> float:
        """The last thread may start a whole chunk just before the others end."""
        share = min(height, rows) * min(width, columns) / (batch * rows * columns)
        rounds = -(-batch * -(-rows // height) * -(-columns // width) // threads)
        return cycles * min(rounds * share, 1 / threads + share)

    best, least = tiling, span(tiling.rows, tiling.columns, tiling.cycles) * (1 - splitting.LEAST_FINER_GAIN)
    if threads <= splitting.FEW_THREADS or least <= tiling.cycles / threads:
        return tiling
    model, steps = _Model(problem, target), tiling.depth
    right = next(cost for cost in model.rights if cost[0] is tiling.right)
    widths = _even_sizes(columns, tiling.tile.columns, range(1, tiling.columns + 1, tiling.tile.columns))
    for width, left in itertools.product({*widths, tiling.columns}, model.lefts):
        summing, preparing = model.summing(steps, width, left, right), model.preparing(steps, width, right)
        multiple, strips = model.multiples[model.transposes or left[0] is Reading.ACROSS], batch * -(-columns // width)
        for rounds in range(1, 5):
            height = round_up(-(-rows // max(rounds * threads // strips, 1)), multiple)
            row_blocks = -(-rows // height)
            # A block that spans the whole depth is packed once by each thread that needs it.
            packings = min(row_blocks, -(-threads // strips)) if steps >= model.depth else row_blocks
            cycles = batch * (summing + preparing * packings) + strips * row_blocks * CHUNK_CYCLES
            is_cheap = height <= tiling.rows and cycles <= (1 + splitting.MOST_FINER_COST) * tiling.cycles
            if is_cheap and (time := span(height, width, cycles)) < least:
                best, least = dataclasses.replace(tiling, rows=height, columns=width, left=left[0]), time
    return best


def choose(problems: Iterable[Problem], target: Target) -> Tiling:
    best: Tiling | None = None
    for problem in problems:
        best = min([*([best] if best else []), *tilings(problem, target)], key=lambda tiling: tiling.score)
        products = math.prod(axis.extent for axis in (problem.batch, problem.rows, problem.columns, problem.depth))
        if best.cycles < GOOD_ENOUGH * products * problem.micro_kernel.cycles / target.lanes(problem.dtype.size):
            break
    assert best is not None
    return best
