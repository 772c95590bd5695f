"""A module as text that jaxlib can turn into HLO, which it does for `Compiled.as_text`."""

from __future__ import annotations

import re

from jaxlib.mlir import ir

from jax_keel.graph import mlir
from jax_keel.passes.spmd.modules import make_plain_constant, walk


def plain_text(code: bytes) -> str:
    """The module must be one device's already, so that Shardy's ops have nothing left to do."""
    with mlir.opened(code) as module, module.context, ir.Location.unknown():
        for op in walk(module.operation):
            if "sdy.sharding" in op.attributes:
                del op.attributes["sdy.sharding"]
            if op.name == "sdy.constant":
                make_plain_constant(op)
            elif op.name.startswith("sdy.") and op.name not in ("sdy.mesh", "sdy.return"):
                _dissolve(op)
            elif op.name == "stablehlo.custom_call":
                # jaxlib would take such a call for the op that it names, and miss that op's attributes.
                target = re.sub(r"^mhlo\.", "keel.", op.attributes["call_target_name"].value)
                op.attributes["call_target_name"] = ir.StringAttr.get(target)
        return str(module.operation.get_asm(enable_debug_info=True, assume_verified=True))


def _dissolve(op: ir.Operation) -> None:
    values = list(op.operands)
    if op.regions:
        block = op.regions[0].blocks[0]
        for parameter, operand in zip(block.arguments, values, strict=True):
            parameter.replace_all_uses_with(operand)
        *body, terminator = block.operations
        for inner in body:
            inner.move_before(op)
        values = list(terminator.operands)
    for result, value in zip(op.results, values):
        result.replace_all_uses_with(value)
    op.erase()
