"""A module as text that jaxlib can turn into HLO, for `Compiled.as_text` and for users' passes over HLO."""

from __future__ import annotations

from collections.abc import Callable

from jaxlib.mlir import ir

from jax_keel.errors import KeelError
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.modules import bytecode, main_of, make_plain_constant, target_of, walk

_DISGUISE = "keel.mhlo."


def plain_text(code: bytes) -> str:
    """The module must be one device's already, so that Shardy's ops have nothing left to do.

    Asynchronous collectives are shown as the plain ones that Keel runs.
    """
    with mlir.opened(code) as module, module.context, ir.Location.unknown():
        for op in walk(module.operation):
            if "sdy.sharding" in op.attributes:
                del op.attributes["sdy.sharding"]
            if op.name == "sdy.constant":
                make_plain_constant(op)
            elif op.name.startswith(("sdy.", "stablehlo.async_")) and op.name not in ("sdy.mesh", "sdy.return"):
                _dissolve(op)
            elif target_of(op):
                # jaxlib would take such a call for the op that it names, and miss that op's attributes.
                _rename_target(op, "mhlo.", _DISGUISE)
        return str(module.operation.get_asm(enable_debug_info=True, assume_verified=True))


def through_hlo(code: bytes, transform: Callable[[str], bytes | None]) -> bytes:
    """What `transform` makes of the text, with the attributes of the module and its ports, which HLO does not hold."""
    if (changed := transform(plain_text(code))) is None:
        return code
    with mlir.opened(code) as before, before.context:
        after = mlir.parse(changed, before.context)
        if main_of(after).type != main_of(before).type:
            raise KeelError(f"An HLO transformation must keep the program's type, {main_of(before).type}.")
        for old, new in ((before.operation, after.operation), (main_of(before), main_of(after))):
            for name in old.attributes:
                new.attributes[name] = old.attributes[name]
        for op in walk(after.operation):
            if target_of(op):
                _rename_target(op, _DISGUISE, "mhlo.")
        return bytecode(after)


def _rename_target(call: ir.Operation, old: str, new: str) -> None:
    if (target := call.attributes["call_target_name"].value).startswith(old):
        call.attributes["call_target_name"] = ir.StringAttr.get(new + target.removeprefix(old))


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
