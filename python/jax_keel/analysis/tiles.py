"""Whether a product is worth register tiles. Each element of both operands must be used several times."""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.dtypes import I32, U32
from jax_keel.machine.target import Target

# Fewer multiplications than this, in all and in each matrix product of a batch, do not repay the tables and calls.
_LEAST_PRODUCTS, _LEAST_PRODUCTS_EACH = 4096, 1024


def decline_tiles(dot: ops.Product, target: Target) -> Declined | None:
    """None if tiles pay."""
    operand, result, size = dot.operand.dtype, dot.result.dtype, dot.sizes
    if not (operand.is_float and result.is_float) and not (operand.is_integer and result in (I32, U32)):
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
