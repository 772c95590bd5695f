"""One kernel for the small, plain matrix products of every shape, so that a new shape needs no code.

Their operands stay in the caches as they lie. Tiles then need no packing and no blocks, and tuning for the shape would
gain nothing. The last tile of each axis steps back to be whole, and writes some sums again, with the same bits.
"""

from __future__ import annotations

import functools

from jax_keel.codegen import elements
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.ir import ops
from jax_keel.ir.dtypes import F32, F64, DType
from jax_keel.ir.kernel import Code, Kernel
from jax_keel.machine import costs
from jax_keel.machine.target import Target

# Each sum is one chain, so a deeper one would be less accurate than the blocks of the contraction family.
MOST_DEPTH = 256
# Each strip of rows reads the whole right operand, and each panel of columns the strip's part of the left one.
MOST_RIGHT_BYTES = 1 << 17
MOST_PRODUCTS = 1 << 22
# With fewer strips, the rows that the last one repeats would be a large part of the work.
LEAST_STRIPS = 4

_TILE_ROWS = 6
# Where the CPU has room for wider tiles, a result that would not fill them has a second kernel with these.
_LEAST_TILE_VECTORS = 2


def schedule(fusion: ops.Fusion, target: Target) -> Kernel | None:
    """None unless the fusion is such a product and nothing else."""
    dot, region = fusion.lead, fusion.regions[0]
    assert isinstance(dot, ops.Contraction)
    dtype, size = dot.result.dtype, dot.sizes
    if region.results != [dot.result] or not all(op is dot or isinstance(op, ops.Reshape) for op in region.ops):
        return None
    if dtype not in (F32, F64) or any(x.dtype is not dtype for x in dot.operands) or dot.permutation or dot.blocks:
        return None
    if (
        size.depth > MOST_DEPTH
        or size.depth * size.rhs * dtype.size > MOST_RIGHT_BYTES
        or size.products > MOST_PRODUCTS
    ):
        return None
    lanes = target.lanes(dtype.size)
    vectors = _tile_vectors(target) if size.rhs >= _tile_vectors(target) * lanes else _LEAST_TILE_VECTORS
    width = vectors * lanes
    if size.lhs < LEAST_STRIPS * _TILE_ROWS or size.rhs < width:
        return None
    (lhs, rhs), free = dot.operands, [side.free(x) for side, x in zip(dot.sides, dot.operands, strict=True)]
    if [*dot.lhs.batch, *free[0], *dot.lhs.contracting] != [*range(lhs.rank)]:
        return None
    if [*dot.rhs.batch, *dot.rhs.contracting, *free[1]] != [*range(rhs.rank)]:
        return None
    wide = (size.rhs + width // 2 - 1) // width
    narrow = max(-((wide * width - size.rhs) // lanes), 0)
    strips = -(-size.lhs // _TILE_ROWS)
    buffers = [region.parameters.index(x.behind(ops.Reshape)) for x in dot.operands]
    return Kernel(
        _code(target, dtype, vectors, *buffers, len(region.parameters)),
        extents=(size.lhs, size.rhs, size.depth, strips, wide, narrow),
        chunks=size.batch * strips,
        seconds=costs.seconds(size.products / lanes / 2),
        flops=dot.flops,
    )


def _tile_vectors(target: Target) -> int:
    return target.vector_registers // 8


@functools.cache
def _code(target: Target, dtype: DType, tile_vectors: int, *buffers: int) -> Code:
    b, type_, lanes = KernelBuilder(target), elements.register_type(dtype), target.lanes(dtype.size)
    rows, columns, depth, strips, wide, narrow = map(b.given_extent, range(6))
    left, right, result = map(b.buffer, buffers)

    def tile(column: Reg, vectors: int) -> None:
        column = b.minimum(column, columns - vectors * lanes)
        zeros = [b.splat(b.constant(type_, 0), lanes)] * (_TILE_ROWS * vectors)
        with b.loop(0, depth, carried=[b.offset(matrix, type_, column), *zeros]) as step:
            line, *sums = step.carried
            factors = [b.load(type_, b.offset(line, type_, vector * lanes), lanes) for vector in range(vectors)]
            step.next = [b.offset(line, type_, columns)]
            for row in lefts:
                factor = b.load(type_, b.offset(row, type_, step.index))
                step.next += [b.multiply_add(factor, vector, sums.pop(0)) for vector in factors]
        line = b.offset(result, type_, first * columns + column)
        for at, total in enumerate(step.results[1:]):
            line = b.offset(line, type_, columns) if at and not at % vectors else line
            b.store(total, b.offset(line, type_, at % vectors * lanes))

    with b.loop(b.begin, b.end) as chunk:
        member = chunk.index // strips
        first = member * rows + b.minimum((chunk.index - member * strips) * _TILE_ROWS, rows - _TILE_ROWS)
        matrix, lefts = b.offset(right, type_, member * (depth * columns)), [b.offset(left, type_, first * depth)]
        for _ in range(1, _TILE_ROWS):
            lefts.append(b.offset(lefts[-1], type_, depth))
        width = tile_vectors * lanes
        with b.loop(0, wide) as panel:
            tile(panel.index * width, tile_vectors)
        with b.loop(0, narrow, may_be_empty=True) as panel:
            tile(wide * width + panel.index * lanes, 1)
    return b.function()
