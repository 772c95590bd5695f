"""Prints a graph as StableHLO. An op that StableHLO lacks becomes a custom call, and its region a function."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.stablehlo.attributes import STRUCTS, struct_fields

_CHLO = (ops.Digamma, ops.Erf, ops.ErfInv, ops.Lgamma, ops.NextAfter)
_ENUMERATIONS = {
    "comparison_direction": "comparison_direction",
    "compare_type": "comparison_type",
    "transpose_a": "transpose",
}
_NARROW_INTEGERS = ("exponent_bits", "mantissa_bits")


def write(
    graph: Graph,
    name: str = "main",
    *,
    sources: bool = False,
    largest_constant: float = math.inf,
    kernel_bodies: bool = True,
) -> str:
    """With `largest_constant`, the elements of one of more bytes are left out: the text parses, but cannot be run."""
    writer = _Writer(sources, largest_constant, kernel_bodies)
    writer.function("main", graph)
    return "\n".join((f"module @{_quoted(name)} {{", *writer.functions, "}\n"))


def _quoted(text: str | bytes) -> str:
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    return '"' + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in raw) + '"'


def _tensor(dtype: dtypes.DType, shape: tuple[int, ...]) -> str:
    return dtype.mlir if dtype is dtypes.TOKEN else f"tensor<{''.join(f'{n}x' for n in shape)}{dtype.mlir}>"


def _types(values: list[Value]) -> str:
    return ", ".join(_tensor(*value.type) for value in values)


def _dense(array: np.ndarray) -> str:
    dtype = dtypes.from_numpy(array.dtype)
    if not array.size:
        elements = ""
    elif dtype is dtypes.BOOL:
        elements = str(array.tolist()).lower()
    elif dtype.is_integer and (dtype.bits < 8 or array.size <= 16):
        elements = str(array.tolist())
    elif dtype.is_float and not array.ndim:
        number = float(array)
        exact = f"0x{int(array.view(f'u{dtype.size}')):X}"
        elements = np.format_float_scientific(number, trim="0") if np.isfinite(number) else exact
    else:
        elements = f'"0x{array.tobytes().hex().upper()}"'
    return f"dense<{elements}> : {_tensor(dtype, array.shape)}"


def _attribute(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, str | bytes):
        return _quoted(value)
    if isinstance(value, np.generic):
        dtype = dtypes.from_numpy(value.dtype)
        return f"{value if dtype.is_integer else hex(value.view(f'u{dtype.size}'))} : {dtype.mlir}"
    if isinstance(value, int):
        return f"{value} : i64"
    if isinstance(value, np.ndarray):
        return _dense(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(k)} = {_attribute(v)}" for k, v in value.items() if v is not None) + "}"
    if isinstance(value, tuple | list):
        if all(isinstance(item, int | np.integer) for item in value):
            return f"array<i64{': ' if value else ''}{', '.join(str(int(item)) for item in value)}>"
        return "[" + ", ".join(map(_attribute, value)) + "]"
    # A kernel is known by its code's name.
    return _quoted(str(getattr(getattr(value, "code", None), "name", value)))


def _struct(op: Op, binding: Any) -> str:
    fields = {name: getattr(op, name, None) for name in struct_fields(binding)}
    if isinstance(op, ops.Dot):
        sides = zip(("lhs", "rhs"), op.sides, strict=True)
        fields = {
            f"{n}_{role}_dimensions": axes for n, x in sides for role, axes in zip(("batching", "contracting"), x)
        }
    text = ", ".join(f"{name} = {list(value) if isinstance(value, tuple) else value}" for name, value in fields.items())
    return f"#stablehlo.{op.name.removesuffix('_general')}<{text}>"


def _stablehlo_attributes(op: Op) -> dict[str, str]:
    struct, binding = STRUCTS.get(type(op), (None, None))
    written = {}
    for key in op.fields if op.spelling is None else op.spelling:
        if key == struct:
            written[key] = _struct(op, binding)
        elif (value := getattr(op, key, None)) is not None and key in _ENUMERATIONS:
            written[key] = f"#stablehlo<{_ENUMERATIONS[key]} {value}>"
        elif value is not None:
            written[key] = _attribute(np.int32(value) if key in _NARROW_INTEGERS else value)
    return written


def _custom_call_attributes(op: ops.CustomCall) -> dict[str, str]:
    written = {
        "call_target_name": _quoted(op.call_target_name),
        "backend_config": _attribute(op.backend_config),
        "api_version": f"{op.api_version or 4} : i32",
        "has_side_effect": _attribute(op.has_effect),
    }
    if op.updates:
        aliases = (
            f"#stablehlo.output_operand_alias<output_tuple_indices = [{result if len(op.results) > 1 else ''}], "
            f"operand_index = {operand}, operand_tuple_indices = []>"
            for result, operand in op.updates
            if op.results[result].type == op.operands[operand].type
        )
        written["output_operand_aliases"] = f"[{', '.join(aliases)}]"
    for key, orders in (("operand_layouts", op.operand_layouts), ("result_layouts", op.result_layouts)):
        if orders is not None:
            layouts = (f"dense<{list(order) or ''}> : tensor<{len(order)}xindex>" for order in orders)
            written[key] = f"[{', '.join(layouts)}]"
    return written


class _Writer:
    def __init__(self, sources: bool, largest_constant: float, kernel_bodies: bool) -> None:
        self.kernel_bodies = kernel_bodies
        self.sources = sources
        self.largest_constant = largest_constant
        self.functions: list[str] = []
        self.called: set[Graph] = set()
        self.names: dict[Value, str] = {}
        self.numbers = itertools.count()

    def declare(self, values: list[Value]) -> str:
        self.names.update((value, f"%{next(self.numbers)}") for value in values)
        return ", ".join(f"{self.names[value]}: {_tensor(*value.type)}" for value in values)

    def function(self, name: str, graph: Graph) -> None:
        visibility = "public" if name == "main" else "private"
        lines = [f"  func.func {visibility} @{name}({self.declare(graph.parameters)}) -> ({_types(graph.results)}) {{"]
        self.body(graph, "func", "    ", lines)
        self.functions.insert(0 if name == "main" else len(self.functions), "\n".join((*lines, "  }")))

    def body(self, graph: Graph, dialect: str, indent: str, lines: list[str]) -> None:
        for op in graph.ops:
            self.op(op, indent, lines)
        results = ", ".join(self.names[result] for result in graph.results)
        lines.append(f'{indent}"{dialect}.return"({results}) : ({_types(graph.results)}) -> ()')

    def spell(self, op: Op) -> tuple[str, dict[str, str], list[Graph]]:
        """The MLIR op, its attributes and its regions."""
        if isinstance(op, ops.Foreign) and op.mlir_name:
            return op.mlir_name, dict(op.mlir_attributes), op.regions
        if isinstance(op, ops.Call):
            if op.callee not in self.called:
                self.called.add(op.callee)
                self.function(_quoted(op.function_name), op.callee)
            return "func.call", {"callee": f"@{_quoted(op.function_name)}"}, []
        if isinstance(op, _CHLO):
            return f"chlo.{op.name}", {}, []
        if isinstance(op, ops.Fma) and hasattr(stablehlo, "FmaOp"):
            return "stablehlo.fma", {}, []
        if isinstance(op, ops.CustomCall) and not op.regions:
            return "stablehlo.custom_call", _custom_call_attributes(op), []
        if isinstance(op, ops.Constant) and op.result.dtype is dtypes.TOKEN:
            return "stablehlo.after_all", {}, []
        if isinstance(op, ops.Constant) and op.result.nbytes > self.largest_constant:
            return "stablehlo.custom_call", {"call_target_name": '"keel.constant"'}, []
        if op.is_stablehlo and not isinstance(op, (ops.Foreign, ops.CustomCall)):
            return f"stablehlo.{op.name}", _stablehlo_attributes(op), op.regions
        attributes = {
            "call_target_name": _quoted(f"keel.{op.name}"),
            "backend_config": _attribute(vars(op)),
            "api_version": "4 : i32",
            "has_side_effect": _attribute(op.has_effect),
        }
        if op.regions and (self.kernel_bodies or not isinstance(op, ops.Fusion)):
            names = [f"region_{next(self.numbers)}" for _ in op.regions]
            for name, region in zip(names, op.regions, strict=True):
                self.function(name, region)
            attributes["called_computations"] = f"[{', '.join(f'@{name}' for name in names)}]"
        return "stablehlo.custom_call", attributes, []

    def op(self, op: Op, indent: str, lines: list[str]) -> None:
        name, attributes, regions = self.spell(op)
        # What control flow only passes in, its regions read from outside.
        count = len(op.results) if isinstance(op, ops.While) else 1 if isinstance(op, ops.Control) else len(op.operands)
        operands, captured = op.operands[:count], op.operands[count:]
        self.declare(op.results)
        assigned = ", ".join(self.names[result] for result in op.results) + " = " if op.results else ""
        line = f'{indent}{assigned}"{name}"({", ".join(self.names[operand] for operand in operands)})'
        for position, region in enumerate(regions):
            own = len(region.parameters) - len(captured)
            self.names.update(zip(region.parameters[own:], [self.names[value] for value in captured], strict=True))
            lines += (line + (", {" if position else " ({"), f"{indent}^bb0({self.declare(region.parameters[:own])}):")
            self.body(region, "sdy" if name.startswith("sdy.") else "stablehlo", indent + "  ", lines)
            line = indent + "}"
        line += ")" if regions else ""
        if attributes:
            line += " {" + ", ".join(f"{key} = {value}" for key, value in attributes.items()) + "}"
        line += f" : ({_types(operands)}) -> ({_types(op.results)})"
        if self.sources and op.source and op.source.file:
            line += f" loc({_quoted(f'{op.source.scope}/{op.name}')}({_quoted(op.source.file)}:{op.source.line}:0))"
        lines.append(line)
