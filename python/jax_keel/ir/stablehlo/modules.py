"""Finding things in an MLIR module."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jax_keel.ir.stablehlo import mlir


def main_of(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def target_of(op: Any) -> str | None:
    """None for an op that is no custom call."""
    return op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else None


def bytecode(module: ir.Module) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(output)
    return output.getvalue()


def hollow(module: ir.Module) -> ir.Module:
    """A module with the same attributes and ports, whose `main` only calls a target that nobody knows."""
    main = main_of(module)
    with module.context, ir.Location.unknown():
        shell = ir.Module.create()
        for item in mlir.items(module.operation.attributes):
            shell.operation.attributes[item.name] = item.attr
        # The ports' shardings name them.
        for mesh in [op for op in module.body if op.operation.name == "sdy.mesh"]:
            mesh.operation.clone(ir.InsertionPoint(shell.body))
        attributes = {item.name: item.attr for item in mlir.items(main.attributes)}
        function = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(shell.body))
        with ir.InsertionPoint(ir.Block.create_at_start(function.regions[0], main.type.inputs)):
            target = {"call_target_name": ir.StringAttr.get("keel.hollow")}
            call = ir.Operation.create("stablehlo.custom_call", main.type.results, attributes=target)
            ir.Operation.create("func.return", operands=mlir.items(call.results))
    return shell


def walk(root: Any) -> list[Any]:
    """Every operation in `root`, inner ones first."""
    found: list[Any] = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    return found


def has_more_ops(module: ir.Module, count: int) -> bool:
    """Its time does not grow with the module."""
    numbers = itertools.count(1)
    module.operation.walk(lambda _: ir.WalkResult.INTERRUPT if next(numbers) > count else ir.WalkResult.ADVANCE)
    return next(numbers) > count + 1


def ops_in_shard_maps(module: ir.Module) -> set[Any]:
    """Those of the functions that they call too."""
    symbols, found = ir.SymbolTable(module.operation), set()
    pending = [op for op in walk(module.operation) if op.name == "sdy.manual_computation"]
    for root in pending:
        if root not in found:
            found.update(inner := walk(root))
            pending += [symbols[op.attributes["callee"].value].operation for op in inner if op.name == "func.call"]
    return found


def sharding_of(x: Any) -> Any:
    """Once Shardy has propagated. None for a whole array, or for a parameter of a shard_map."""
    if isinstance(x, ir.OpResult):
        op, position = x.owner.operation, x.result_number
    else:
        op, position = x.owner.owner.operation, x.arg_number
    if op.name == "func.func":
        port = op.attributes["arg_attrs"][position] if "arg_attrs" in op.attributes else {}
        return port["sdy.sharding"] if "sdy.sharding" in port else None
    if target_of(op) and "mhlo.sharding" in op.attributes and len(op.results) == 1:
        return op.attributes["mhlo.sharding"]
    for name in ("out_sharding", "sharding"):
        if op.name.startswith("sdy.") and name in op.attributes:
            return op.attributes[name]
    for name in ("sdy.sharding", "out_shardings"):
        if name in op.attributes and (isinstance(x, ir.OpResult) or op.name == "stablehlo.while"):
            return sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings[position]
    return None


def replace(op: Any, name: str, attributes: dict[str, Any]) -> None:
    """By another op on the same operands."""
    types = [result.type for result in op.results]
    other = ir.Operation.create(name, types, list(op.operands), attributes, loc=op.location, ip=ir.InsertionPoint(op))
    for old, new in zip(op.results, other.results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def make_plain_constant(op: Any) -> None:
    """Replaces an sdy.constant by StableHLO's."""
    if not isinstance(op.result.type.element_type, ir.ComplexType):
        return replace(op, "stablehlo.constant", {"value": op.attributes["value"]})
    # The bindings refuse to hand out a complex attribute, so it goes through text.
    detached = op.clone(ip=False).operation
    if "sdy.sharding" in detached.attributes:
        del detached.attributes["sdy.sharding"]
    text = detached.get_asm(print_generic_op_form=True, assume_verified=True)
    other = ir.Operation.parse(text.replace("sdy.constant", "stablehlo.constant", 1))
    ir.InsertionPoint(op).insert(other)
    op.result.replace_all_uses_with(other.result)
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
