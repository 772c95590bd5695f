"""The program's initialiser: the packs of constants, which are carried out once and stored with the program.

A stored program is for one CPU target, so this need not wait until it is loaded, and a cache hit pays nothing.
"""

from __future__ import annotations

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import Value
from jax_keel.ir.ops.views import rearranged
from jax_keel.ir.rewrite import rule, rules_in


@rule(ops.Pack)
def pack_constant(op: ops.Pack) -> Value | None:
    array = _elements(op.result)
    return None if array is None else ops.constant(np.ascontiguousarray(array), op.result.dtype)


def _elements(x: Value) -> np.ndarray | None:
    op = x.producer
    if isinstance(op, (ops.Pack, ops.Reshape, ops.Slice)) and (array := _elements(op.operand)) is not None:
        return array.transpose(op.permutation) if isinstance(op, ops.Pack) else rearranged(op, array, x.shape)
    return op.value if isinstance(op, ops.Constant) else None


RULES = rules_in(globals())
