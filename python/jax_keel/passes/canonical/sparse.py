"""Products of sparse matrices."""

from __future__ import annotations

from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import rule, rules_in
from jax_keel.machine import costs


@rule(ops.CustomCall)
def multiply_compressed_rows(op: ops.CustomCall) -> Value | None:
    """jaxlib's handler for a BCSR matrix times a dense array gives way to Keel's, unless the elements are integers."""
    if op.call_target_name != "cpu_csr_sparse_dense_ffi":
        return None
    if dtypes.component(op.result.dtype) not in (dtypes.F32, dtypes.F64):
        return None
    values, starts = op.operands[:2]
    vectors = 1 + op.result.size // starts.size // costs.TYPICAL_LANES
    seconds = costs.seconds((values.size + starts.size) * vectors * costs.GATHER_CYCLES)
    return op.like(op.operands, call_target_name="keel_csr_product", seconds=seconds, can_fail=False).result


RULES = rules_in(globals())
