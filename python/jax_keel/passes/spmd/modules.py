"""Finding things in an MLIR module."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir


def main_of(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def bytecode(module: ir.Module) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(output)
    return output.getvalue()


def walk(root: Any) -> list[Any]:
    """Every operation in `root`, inner ones first."""
    found: list[Any] = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    return found


def replace(op: Any, name: str, attributes: dict[str, Any]) -> None:
    """By another op on the same operands."""
    types = [result.type for result in op.results]
    other = ir.Operation.create(name, types, list(op.operands), attributes, loc=op.location, ip=ir.InsertionPoint(op))
    for old, new in zip(op.results, other.results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def redirection(value: Any) -> Callable[[Any], None]:
    """A function that gives another value to the ops that use this one now."""
    uses = [(use.owner, use.operand_number) for use in value.uses]

    def redirect(other: Any) -> None:
        for user, position in uses:
            user.operands[position] = other

    return redirect


def port_attributes(function: Any, side: str, name: str) -> list[Any]:
    """That attribute, or None, of each argument ("arg") or result ("res")."""
    if f"{side}_attrs" not in function.attributes:
        return [None] * len(function.type.inputs if side == "arg" else function.type.results)
    return [attributes[name] if name in attributes else None for attributes in function.attributes[f"{side}_attrs"]]
