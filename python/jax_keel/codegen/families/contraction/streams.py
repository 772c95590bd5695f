"""A few rows times a large matrix, which is read once, where it lies, and widened in registers.

Such a product waits for memory. A core fetches fastest from about four places at once, far apart and each read from
start to end, so both kernels cut the matrix's lines into that many streams. Neighbouring lines, or parts of lines, come
at half the speed, and a copy in one stream at three quarters.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from jax_keel.codegen import access, elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.expression import Load, Node
from jax_keel.codegen.families.contraction import fetching
from jax_keel.codegen.families.contraction.epilogue import Epilogue
from jax_keel.codegen.families.contraction.problem import largest_load, pose_stream, stride, vector_cycles
from jax_keel.codegen.index import ZERO, Axis, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.lowering import Lowering
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span, vector_at
from jax_keel.codegen.types import I8, I64
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.costs import LINE_BYTES, MEMORY_BANDWIDTH
from jax_keel.machine.splitting import round_up
from jax_keel.machine.target import Target

STREAMS = 4
# The CPU's own prefetcher does not run far enough ahead, least of all beside much arithmetic.
AHEAD_BYTES = 2048
# Across: the most bytes of one row's sums in a chunk, which is also a run that is long enough to fetch well.
RUN_BYTES = 16 << 10
# For threads that the parts of the sum leave idle, the lines are cut into runs of at least this much of the matrix.
LEAST_RUN_BYTES = 512
# After so many rounds the sums are set aside and begin again, so that their rounding errors grow slowly.
RUN_ROUNDS = 24
# Along: the bytes of the matrix in a chunk, the most columns, and how many chunks there should be.
CHUNK_BYTES, CHUNK_COLUMNS, LEAST_CHUNKS = 128 << 10, 384, 4
# A vector that costs more than this is widened once for all strips of rows, and not by each.
_REPEATED_CYCLES = 2


class _Streaming:
    def __init__(self, region: Graph, dot: ops.Contraction, target: Target) -> None:
        self.b = KernelBuilder(target)
        self.parts = Axis(dot.blocks or 1)
        self.problem = problem = pose_stream(dot, Lowering(region), self.parts, target)
        self.epilogue = Epilogue(self.b, problem, region, dot)
        self.type, self.lanes = self.epilogue.type, self.epilogue.lanes
        self.rows, self.columns, self.depth = problem.rows, problem.columns, problem.depth
        self.stored = largest_load(problem.right)
        self.stored_size = self.stored.dtype.size if self.stored else self.type.size

    def _prefetch(self, point: Point, ahead: int) -> None:
        """The matrix's memory, so many bytes after what a vector reads."""
        if self.stored:
            b, first = self.b, access.spread(point.resolve(self.stored.address)).uniform // self.stored.per_byte
            place = b.offset(b.buffer(self.stored.buffer), elements.storage_type(self.stored.dtype), point.index(first))
            b.prefetch(b.offset(place, I8, ahead), fetching.LEVEL)

    def _finished(self, chunks: int) -> Kernel:
        count = self.problem.batch.extent * self.columns.extent * self.depth.extent
        arithmetic = (self.rows.extent * self.problem.micro_kernel.cycles + 0.5) / self.lanes
        return self.epilogue.kernel(chunks, count * max(arithmetic, self.stored_size / MEMORY_BANDWIDTH))


class Across(_Streaming):
    """Memory runs along the columns. Registers hold a piece of each stream's line, and the sums pass by in the cache.

    Stream s has the lines from s * rounds on, and each block of the sum takes some rounds of every stream.
    """

    def __init__(self, region: Graph, dot: ops.Contraction, target: Target, threads: int) -> None:
        super().__init__(region, dot, target)
        # One or two rows keep their factors in registers. More load them, and need more lines to repay their sums.
        self.is_thin = self.rows.extent <= 2
        self.streams = STREAMS if self.is_thin else 6
        self.step = self.lanes * target.vector_registers // (4 if self.rows.extent == 1 else 8)
        blocks = -(-self.columns.extent * self.type.size // RUN_BYTES)
        wanted = -(-threads // (self.problem.batch.extent * self.parts.extent))
        blocks = max(blocks, min(wanted, self.columns.extent * self.stored_size // LEAST_RUN_BYTES))
        self.width = round_up(-(-self.columns.extent // blocks), self.step)
        # As [step of the columns][row][column], and [row][stream].
        self.sums, self.totals = (self.b.scratch(self.rows.extent * self.width * self.type.size) for _ in range(2))
        self.factors = self.b.scratch(self.rows.extent * self.streams * self.type.size)

    def kernel(self) -> Kernel:
        b, parts, depth = self.b, self.parts.extent, self.depth.extent
        grid = self.problem.batch.extent, -(-self.columns.extent // self.width), parts
        rounds = depth // self.streams
        with b.loop(b.begin, b.end) as loop:
            batch, column_block, part = indexing.unflatten(counter(loop.index, math.prod(grid)), grid)
            point = Point(b).at({self.problem.batch: batch, self.parts: part})
            columns, number = Span.block(point, self.columns, self.width, column_block), point.index(part)
            first, stop = number * rounds // parts, (number + 1) * rounds // parts
            self._clear(self.sums, self.totals)
            if rounds:
                with b.loop(first, stop, RUN_ROUNDS, may_be_empty=True) as run:
                    with b.when(run.index > first):
                        self._move(self.sums, self.totals)
                    with b.loop(run.index, b.minimum(run.index + RUN_ROUNDS, stop)) as turn:
                        lines = [counter(turn.index, rounds) + s * rounds for s in range(self.streams)]
                        self._add(point, columns, lines)
            if depth % self.streams:
                with b.when(number.eq(parts - 1)), b.loop(rounds * self.streams, depth) as rest:
                    self._add(point, columns, [counter(rest.index, depth)])
            self._move(self.totals, self.sums)
            columns.pieces(b, self.step, functools.partial(self._finish, point))
        return self._finished(math.prod(grid))

    def _clear(self, *arrays: Reg) -> None:
        b = self.b
        with b.loop(0, self.rows.extent * self.width, self.lanes) as loop:
            for array in arrays:
                b.store(b.splat(b.constant(self.type, 0), self.lanes), b.offset(array, self.type, loop.index))

    def _move(self, source: Reg, destination: Reg) -> None:
        """Adds one array of sums to the other, and clears it."""
        b = self.b
        with b.loop(0, self.rows.extent * self.width, self.lanes) as loop:
            here, there = (b.offset(array, self.type, loop.index) for array in (source, destination))
            b.store(b.load(self.type, there, self.lanes) + b.load(self.type, here, self.lanes), there)
            b.store(b.splat(b.constant(self.type, 0), self.lanes), here)

    def _sums(self, position: Reg, row: Reg | int) -> Reg:
        return self.b.offset(
            self.b.offset(self.sums, self.type, position * self.rows.extent), self.type, row * self.step
        )

    def _add(self, point: Point, columns: Span, lines: Sequence[Index]) -> None:
        b, type_, left, rows = self.b, self.type, self.problem.left, Span.whole(point, self.rows)

        def factor(row: Reg, stream: int) -> Reg:
            return b.offset(b.offset(self.factors, type_, row * self.streams), type_, stream)

        def store_factors(point: Point, row: Reg) -> None:
            for stream, line in enumerate(lines):
                b.store(point.at({self.depth: line}).register(left), factor(row, stream))

        def load(point: Point, line: Index) -> Reg:
            inner = point.at({self.depth: line})
            for offset in range(0, point.lanes * self.stored_size, LINE_BYTES):
                self._prefetch(inner, AHEAD_BYTES + offset)
            return b.splat(inner.register(self.problem.right), point.lanes)

        def add_to_few(point: Point, position: Reg) -> None:
            places = [self._sums(position, row) for row in range(self.rows.extent)]
            totals = [b.load(type_, place, point.lanes) for place in places]
            for line, factors in zip(lines, held, strict=True):
                vector = load(point, line)
                totals = [b.multiply_add(x, vector, total) for x, total in zip(factors, totals, strict=True)]
            for total, place in zip(totals, places, strict=True):
                b.store(total, place)

        def add_to_many(point: Point, position: Reg) -> None:
            vectors = [load(point, line) for line in lines]
            with b.loop(0, self.rows.extent) as row:
                total = b.load(type_, self._sums(position, row.index), point.lanes)
                for stream, vector in enumerate(vectors):
                    total = b.multiply_add(b.load(type_, factor(row.index, stream)), vector, total)
                b.store(total, self._sums(position, row.index))

        if self.is_thin:
            starts = [point.at({self.rows: ZERO + row}) for row in range(self.rows.extent)]
            held = [[start.at({self.depth: line}).register(left) for start in starts] for line in lines]
        else:
            rows.each(point, store_factors)
        columns.vectors(point, self.step, add_to_few if self.is_thin else add_to_many)

    def _finish(self, point: Point, piece: Span, position: Reg) -> None:
        rows = Span.whole(point, self.rows)
        rows.each(point, lambda point, row: self.epilogue.finish(point, piece, self._sums(position, row)))


class Along(_Streaming):
    """Memory runs along the depth. Registers hold a vector of sums for each stream's line and each row of a strip."""

    def __init__(self, region: Graph, dot: ops.Contraction, target: Target) -> None:
        super().__init__(region, dot, target)
        b, problem, registers, columns = self.b, self.problem, target.vector_registers, self.columns.extent
        # Which element of the batch scratch holds the rows of. It is negative until a worker has begun.
        self.held = b.scratch(8)
        self.strips = -(-self.rows.extent // (4 if registers < 32 else 6))
        self.height = -(-self.rows.extent // self.strips)
        self.streams = min(STREAMS, (registers - 1) // (self.height + 1))
        # One row needs two sums for each stream to keep the multipliers busy.
        self.step = self.lanes * (2 if self.height == 1 else 1)
        lines = max(CHUNK_BYTES // (self.depth.extent * self.stored_size), 1)
        chunks = round_up(-(-columns // min(lines, CHUNK_COLUMNS)), LEAST_CHUNKS)
        self.width = round_up(-(-columns // chunks), math.lcm(self.lanes, self.streams))
        self.sums = b.scratch(self.rows.extent * self.width * self.type.size)
        self.line_length = round_up(self.depth.extent, self.step) + self.lanes
        is_plain = type(problem.left) is Load and stride(problem.left.address, self.depth) == 1
        self.left = None if is_plain else b.scratch(self.rows.extent * self.line_length * self.type.size)
        is_masked = self.stored is not None and self.stored.dtype.bits < 8
        is_costly = is_masked or vector_cycles(problem.right, self.depth, self.lanes) > _REPEATED_CYCLES
        is_shared = is_costly and self.strips > 1
        self.right = b.scratch(self.streams * self.line_length * self.type.size) if is_shared else None

    def kernel(self) -> Kernel:
        b, grid = self.b, (self.problem.batch.extent, -(-self.columns.extent // self.width))
        with b.loop(b.begin, b.end) as loop:
            batch, column_block = indexing.unflatten(counter(loop.index, math.prod(grid)), grid)
            point = Point(b).at({self.problem.batch: batch})
            rows, columns = Span.whole(point, self.rows), Span.block(point, self.columns, self.width, column_block)
            if self.left is not None:
                with b.when(b.load(I64, self.held).ne(point.index(batch))):
                    rows.each(point, functools.partial(self._copy_line, self.problem.left, self.left))
                b.store(point.index(batch), self.held)
            rounds = (columns.count + (self.streams - 1)) // self.streams
            with b.loop(0, rounds) as turn:
                self._multiply(point, columns, turn.index, rounds)
            rows.each(point, lambda point, row: self.epilogue.finish(point, columns, self._sums(row)))
        return self._finished(math.prod(grid))

    def _sums(self, row: Reg) -> Reg:
        return self.b.offset(self.sums, self.type, row * self.width)

    def _line(self, lines: Reg, number: Reg | int) -> Reg:
        return self.b.offset(lines, self.type, number * self.line_length)

    def _copy_line(self, node: Node, lines: Reg, point: Point, number: Reg | int) -> None:
        def copy(point: Point, position: Reg) -> None:
            value = self.b.splat(point.register(node), point.lanes)
            self.b.store(value, self.b.offset(self._line(lines, number), self.type, position))

        Span.whole(point, self.depth).vectors(point, self.lanes, copy)

    def _multiply(self, point: Point, columns: Span, turn: Reg, rounds: Reg) -> None:
        """One line of each stream. Where the lines or the rows run out, the last is taken again."""
        b, type_, problem = self.b, self.type, self.problem

        def position(stream: Reg | int, turn: Reg) -> Reg:
            return b.minimum(turn + rounds * stream, columns.count - 1)

        def column(position: Reg) -> dict[indexing.Atom, Index]:
            return {self.columns: counter(columns.first + position, self.columns.extent)}

        def vector(point: Point, node: Node, lines: Reg | None, number: Reg | int, start: Reg) -> Reg:
            if lines is None:
                value = b.splat(point.register(node), point.lanes)
            else:
                value = b.load(type_, b.offset(self._line(lines, number), type_, start), point.lanes)
            if point.lanes == self.step:
                return value
            zeros = b.splat(b.constant(type_, 0), point.lanes)
            return b.shuffle(value, [min(lane, point.lanes) for lane in range(self.step)], zeros)

        def add(start: Index, lanes: int, totals: list[Reg], prefetches: bool = False) -> list[Reg]:
            inner, first = vector_at(point, self.depth, start, lanes), point.index(start)
            for line, ahead in fetched if prefetches else ():
                self._prefetch(inner.at(column(line)), ahead)
            places = [inner.at(column(line)) for line in positions]
            rights = [vector(at, problem.right, self.right, s, first) for s, at in enumerate(places)]
            supply, added = iter(totals), []
            for row in rows:
                left = vector(
                    inner.at({self.rows: counter(row, self.rows.extent)}), problem.left, self.left, row, first
                )
                added += [b.multiply_add(left, right, next(supply)) for right in rights]
            return added

        positions = [position(stream, turn) for stream in range(self.streams)]
        if self.right is not None:
            for stream, line in enumerate(positions):
                self._copy_line(problem.right, self.right, point.at(column(line)), stream)
        with b.loop(0, self.strips) as strip:
            first = strip.index * self.height if self.strips > 1 else b.extent(0)
            rows = [b.minimum(first + row, self.rows.extent - 1) for row in range(self.height)]
            if self.strips > 1:
                # The strips share the fetching of the next lines, or the first would wait for all of them.
                each = -(-self.streams // self.strips)
                fetched = [(position((strip.index * each + s) % self.streams, turn + 1), 0) for s in range(each)]
            else:
                fetched = [(line, AHEAD_BYTES) for line in positions]
            # A trip takes one cache line of each stream, as far as its code stays short.
            count = min(max(LINE_BYTES // (self.step * self.stored_size), 1), 4 if self.height == 1 else 2)
            trips = self.depth.extent // (count * self.step)
            totals = [b.splat(b.constant(type_, 0), self.step)] * (self.height * self.streams)
            if trips:
                with b.loop(0, trips, carried=totals) as loop:
                    loop.next = loop.carried
                    for k in range(count):
                        loop.next = add(
                            (counter(loop.index, trips) * count + k) * self.step, self.step, loop.next, not k
                        )
                totals = loop.results
            for start in range(trips * count * self.step, self.depth.extent, self.step):
                totals = add(ZERO + start, min(self.step, self.depth.extent - start), totals)
            for number, row in enumerate(rows):
                sums = _sum_lanes(totals[number * self.streams : (number + 1) * self.streams])
                for line, total in zip(positions, sums, strict=True):
                    b.store(total, b.offset(self._sums(row), type_, line))


def _sum_lanes(vectors: list[Reg]) -> list[Reg]:
    """The sum of each vector's lanes. Once they are 16 bytes long, two vectors are added up as one."""
    b, count = vectors[0].builder, len(vectors)
    while (lanes := vectors[0].lanes) * vectors[0].type.size > 16:
        vectors = [b.shuffle(x, range(lanes // 2)) + b.shuffle(x, range(lanes // 2, lanes)) for x in vectors]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [b.shuffle(x, range(0, 2 * lanes, 2), y) + b.shuffle(x, range(1, 2 * lanes, 2), y) for x, y in pairs]
    return [b.extract(vectors[number // lanes], number % lanes) for number in range(count)]
