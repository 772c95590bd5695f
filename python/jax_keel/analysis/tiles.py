"""Whether a product is worth register tiles. Each element of both operands must be used several times."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax_keel.analysis.storage import storage
from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.dtypes import I32, U32
from jax_keel.ir.graph import Value
from jax_keel.machine.target import Target

# Fewer multiplications than this, in all and in each matrix product of a batch, do not repay the tables and calls.
_LEAST_PRODUCTS, _LEAST_PRODUCTS_EACH = 4096, 1024
# With more rows than this, fetching and packing the other operand is a very small part of a product.
WEIGHT_ROWS = 512
# A matrix is streamed if it has more elements than this, and no more rows than this multiply it.
STREAMED_ELEMENTS = 1 << 16
STREAMED_ROWS_ALONG = 32
# Across, the sums pass through the cache, so tiles soon do better: first on a matrix that is small enough to stay in a
# cache, then on any that they need not unpack or scale.
STREAMED_ROWS_CACHED, STREAMED_ROWS_PLAIN, STREAMED_ROWS_SCALED = 4, 8, 16
# In place of the last, where tiles widen scaled weights almost for free.
STREAMED_ROWS_WIDENED = 9
_CACHED_BYTES = 1 << 20
# The extent along which its memory runs must repay the sums' trips through memory, or their sums across lanes. The
# other must have room for several streams.
STREAMED_RUN_ACROSS, STREAMED_RUN_ALONG, STREAMED_LINES = 32, 128, 64
# Along the depth, a lane sums a whole line, and each worker holds all the rows.
_STREAMED_ROW_ELEMENTS = 1 << 17


def usual_vectors(target: Target) -> int:
    """Along the columns of a tile, unless a shape asks for another."""
    return target.vector_registers // 8


def widens_in_first_strip(target: Target) -> bool:
    """Whether a tile's arithmetic hides the widening of its weights. With shorter vectors a separate loop is faster."""
    return target.vector_bytes >= 64


def _has_tiles(dot: ops.Product) -> bool:
    operand, result = dot.operand.dtype, dot.result.dtype
    return (operand.is_float and result.is_float) or (operand.is_integer and result in (I32, U32))


def choose_stream(dot: ops.Product, target: Target) -> ops.Stream | None:
    """For a few rows times a large matrix that is in memory, perhaps in a narrower type."""
    size = dot.sizes
    (rows, columns), slot = sorted((size.lhs, size.rhs)), int(size.rhs >= size.lhs)
    if rows > STREAMED_ROWS_ALONG or columns * size.depth <= STREAMED_ELEMENTS or not _has_tiles(dot):
        return None
    matrix, side = dot.operands[slot], dot.sides[slot]
    stored = storage(matrix)
    if stored.is_computed or stored.minor is None or (dot.result.dtype.is_integer and rows > 4):
        return None
    is_along = stored.minor in side.contracting
    free = [pair[slot] or 0 for pair in dot.result_axes() if pair[1 - slot] is None]
    if not _runs_in_vectors(matrix, side.contracting if is_along else free, stored.minor):
        return None
    if is_along:
        fits = STREAMED_RUN_ALONG <= size.depth <= _STREAMED_ROW_ELEMENTS // rows and columns >= STREAMED_LINES
    else:
        maps = sum(isinstance(op, ops.Map) for op in stored.widening)
        most = STREAMED_ROWS_PLAIN if maps or stored.nbytes > _CACHED_BYTES else STREAMED_ROWS_CACHED
        if maps > 1:
            most = STREAMED_ROWS_WIDENED if widens_in_first_strip(target) else STREAMED_ROWS_SCALED
        fits = rows <= most and columns >= STREAMED_RUN_ACROSS and size.depth >= STREAMED_LINES
    return ops.Stream(slot, is_along) if fits else None


def _runs_in_vectors(matrix: Value, axes: Sequence[int], minor: int) -> bool:
    """Whether vectors along these axes, taken as one, have their elements side by side."""
    axes = [axis for axis in axes if matrix.shape[axis] > 1]
    if axes[-1:] != [minor] or axes != sorted(axes):
        return False
    is_dense = isinstance(matrix.producer, ops.Reshape) or not isinstance(matrix.producer, (ops.View, ops.Map))
    is_one_run = len(axes) == 1 or (
        is_dense and math.prod(matrix.shape[axes[0] :]) == math.prod(matrix.shape[x] for x in axes)
    )
    return is_one_run or matrix.shape[minor] % STREAMED_RUN_ACROSS == 0


def decline_tiles(dot: ops.Product, target: Target) -> Declined | None:
    """None if tiles pay."""
    operand, result, size = dot.operand.dtype, dot.result.dtype, dot.sizes
    if not _has_tiles(dot):
        return Declined("tiles", f"there are none for {operand} into {result}")
    narrow, wide = sorted((size.lhs, size.rhs))
    if narrow < 2 or wide < 6 or narrow * size.depth < 32 or size.depth < 3:
        return Declined("tiles", "the product is too thin")
    if size.products < max(_LEAST_PRODUCTS, size.batch * _LEAST_PRODUCTS_EACH):
        return Declined("tiles", "the product is too small")
    left, right = (max(axis for axis, extent in enumerate(x.shape) if extent > 1) for x in dot.operands)
    if left in dot.lhs.batch and right in dot.rhs.batch and (wide <= 64 or narrow <= 32):
        return Declined("tiles", "vectors can run along the batch, where tiles would gather every element")
    is_along = left in dot.lhs.contracting and right in dot.rhs.contracting
    if is_along and narrow <= 4 and size.depth >= 4 * target.lanes(result.size):
        return Declined("tiles", "the depth fills vectors, which so few columns do not")
    return None
