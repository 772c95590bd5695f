"""Linear algebra and communication that no kernel has taken become calls of LAPACK and of the runtime."""

from __future__ import annotations

from typing import Any

import numpy as np

from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import types_of
from jax_keel.ir.rewrite import Replacement, rule, rules_in
from jax_keel.machine import costs

_PREFIXES = {dtypes.F32: "s", dtypes.F64: "d", dtypes.C64: "c", dtypes.C128: "z"}
_LETTERS = {transposition: letter for letter, transposition in ops.TRANSPOSITIONS.items()}


@rule(ops.LinearAlgebra)
def call_lapack(op: ops.LinearAlgebra) -> Replacement:
    """It overwrites its last matrix."""
    routine, flags = "getrf", {}
    if isinstance(op, ops.FactorCholesky):
        routine, flags = "potrf", {"uplo": "UL"[op.lower]}
    elif isinstance(op, ops.TriangularSolve):
        routine, flags = "trsm", {"uplo": "UL"[op.lower], "side": "RL"[op.left_side], "diag": "NU"[op.unit_diagonal]}
        flags["trans_x"] = _LETTERS[op.transpose_a]
    by_columns = ops.by_columns(op.operand.rank)
    return ops.CustomCall(
        op.operands,
        types_of(op.results),
        call_target_name=f"lapack_{_PREFIXES[op.operand.dtype]}{routine}_ffi",
        backend_config={name: np.uint8(ord(letter)) for name, letter in flags.items()},
        updates=((0, len(op.operands) - 1),),
        operand_layouts=(by_columns,) * len(op.operands),
        result_layouts=(by_columns, *[tuple(reversed(range(x.rank))) for x in op.results[1:]]),
    ).results


@rule(ops.Communication)
def call_the_runtime(op: ops.Communication) -> Replacement:
    """A sum is in place, so whoever reads its results keeps the operands alive for a call in the background."""
    call = ops.CustomCall(op.operands, types_of(op.results), call_target_name=op.name, seconds=0.0)
    if op.groups:
        config: dict[str, Any] = {"groups": sum(op.groups, ()), "sizes": list(map(len, op.groups))}
        config |= {"sources": op.senders} if isinstance(op, ops.SendBlock) else {}
        call.backend_config = {name: np.array(numbers, np.int64) for name, numbers in config.items()}
        moved = sum(x.nbytes for x in op.operands) * len(op.groups[0])
        call.seconds = costs.seconds(len(op.operands) * costs.HANDLER_CYCLES, copied=moved)
    if op.has_effect:
        call.has_effect, call.backend_config["crosses_processes"] = True, np.True_
    if isinstance(op, ops.SumBlocks):
        call.updates, call.background = tuple((x.index, x.index) for x in op.results), op.background
    return call.results


RULES = rules_in(globals())
