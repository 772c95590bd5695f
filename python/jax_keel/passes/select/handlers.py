"""Communication becomes calls of the runtime."""

from __future__ import annotations

from typing import Any

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import types_of
from jax_keel.ir.rewrite import Replacement, rule, rules_in
from jax_keel.machine import costs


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
