"""How a fold holds its running value. `select` writes the answer on the op, so that all kernel families agree.

Families fold in different orders. A sum that more than one of them can take is either so short that all keep its
order, or is held so precisely that the order hardly ever shows in the rounded result.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jax_keel.ir import dtypes, ops
from jax_keel.ir.dtypes import C128, F32, F64, DType
from jax_keel.ir.graph import Graph, Value
from jax_keel.ir.ops import Accumulator

# Up to this many terms are added in order, in their own type. Converting them would take longer than adding them.
FEW_TERMS = 4
# Only a nest takes a sum of more terms than this, since no array in registers is larger. It adds runs of RUN_TERMS in
# their own type, which spares most conversions and costs at most RUN_TERMS / 2 units in the last place.
MANY_TERMS = 400
RUN_TERMS = 8
# Up to this many terms of a table of distances are added as those of a matrix product are.
DISTANCE_TERMS = 32


def arithmetic_type(dtype: DType) -> DType:
    """The type in which a dot multiplies, and in which tiles and short sums add."""
    return F32 if dtype.is_float and dtype.bits < 32 else dtype


def accumulator(op: ops.Combining) -> Accumulator:
    """For the first result of a reduce, a cumulative op or a dot."""
    dtype, combiner = op.result.dtype, op.combiner
    if combiner is None:
        return Accumulator(dtype, is_ordered=isinstance(op, ops.Reduce) or rounds(op.regions[0]))
    if combiner not in ("add", "multiply") or not (dtype.is_float or dtype.is_complex):
        return Accumulator(dtype)
    own, is_sum = arithmetic_type(dtype), combiner == "add"
    wide = Accumulator(C128 if dtype.is_complex else F64, is_compensated=is_sum and dtypes.component(dtype) is F64)
    if isinstance(op, ops.Cumulative):
        return wide
    shape, reduced = op.iteration_space()
    steps = math.prod([shape[axis] for axis in reduced])
    if isinstance(op, ops.Product):
        # A product with a matrix is bound by its arithmetic. One of two vectors is a sum like any other.
        if steps <= FEW_TERMS or any(x.size < math.prod(shape) for x in op.operands):
            return Accumulator(own, uses_fma=True)
    elif is_sum and dtype is own and _are_distances(op.operands[0]):
        if steps <= DISTANCE_TERMS:
            return Accumulator(own, uses_fma=True)
        return wide._replace(uses_fma=True, run_type=own)
    elif steps <= FEW_TERMS or (isinstance(op, ops.Reduce) and op.in_order):
        return Accumulator(own, is_ordered=True)
    return wide._replace(uses_fma=True, run_type=own) if is_sum and steps > MANY_TERMS else wide


def _are_distances(terms: Value) -> bool:
    """Whether they are squares, so that nothing cancels, of every pair from smaller arrays: (x[:, None] - y) ** 2."""
    square = terms.producer
    if not isinstance(square, ops.Multiply) or square.operands[0] is not square.operands[1] or not terms.dtype.is_float:
        return False
    found = square.operands[:1]
    for x in found:
        if isinstance(x.producer, ops.Map) and x.producer.is_cheap and len(found) < 8:
            found += x.producer.operands
        elif not isinstance(x.producer, ops.BroadcastInDim) or x.producer.operands[0].size == x.size:
            return False
    return True


def is_exactly(x: Any, y: Any) -> bool:
    """Whether two numbers are equal, and if they are zeros, of one sign."""
    return bool(x == y) and np.complex128(x).tobytes() == np.complex128(y).tobytes()


def rounds(region: Graph) -> bool:
    """Whether a result is a float that the region computes, and does not merely choose among its arguments."""
    found = [x for x in region.results if x.dtype.is_float or x.dtype.is_complex]
    for value in found:
        op = value.producer
        if not isinstance(op, (ops.Parameter, ops.Constant, ops.Select, ops.Maximum, ops.Minimum, ops.Abs)):
            return True
        found += [x for x in op.operands[isinstance(op, ops.Select) :] if x not in found]
    return False
