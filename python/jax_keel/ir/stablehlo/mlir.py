"""Parses modules with jaxlib's MLIR bindings, and turns MLIR's types and attributes into plain values."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from jax_keel.errors import KeelError
from jax_keel.ir import dtypes
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import DType

Code: TypeAlias = bytes | str | ir.Module

# A context never frees what it has interned, but a new one costs more than reading a small module.
# So one is used again until it has seen this much code.
_CONTEXT_BYTES = 1 << 18
# A smaller constant is copied, so that it does not keep a context alive.
_VIEWED_BYTES = 1 << 18

_idle_parsers: list[_Parser] = []
_DTYPES = {dtype.mlir: dtype for dtype in dtypes.ALL.values()} | {"index": dtypes.I64}
# The bindings give the elements of other types neither as a buffer nor one by one, so those are read from their text.
_BUFFER_DTYPES = {x for x in dtypes.ALL.values() if x.numpy.kind in "biu"} | {dtypes.F16, dtypes.F32, dtypes.F64}
_ARRAY_DTYPES = {ir.DenseBoolArrayAttr: dtypes.BOOL} | {
    getattr(ir, f"Dense{name.upper()}ArrayAttr"): _DTYPES[name] for name in ("i8", "i16", "i32", "i64", "f32", "f64")
}


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    return context


def parse(code: bytes | str, context: ir.Context) -> ir.Module:
    """From a VHLO artifact, MLIR bytecode or text."""
    if isinstance(code, bytes) and code.startswith(b"ML\xefR") and b"StableHLO_v" in code[:32]:
        return stablehlo.deserialize_portable_artifact(context, code)
    return ir.Module.parse(code, context)


class _Parser:
    """`parse` in one context. Setting up its passes takes longer than a small module does, so they are kept."""

    def __init__(self) -> None:
        self.context, self.seen_bytes = new_context(), 0
        self._current = f"StableHLO_v{stablehlo.get_current_version()}\0".encode()
        self._legalize: passmanager.PassManager | None = None

    def parse(self, code: bytes | str) -> ir.Module:
        self.seen_bytes += len(code)
        # Older versions, and casts between Shardy's ops and VHLO's, take further passes.
        if not isinstance(code, bytes) or self._current not in code[:32] or b"unrealized_conversion_cast" in code:
            return parse(code, self.context)
        if self._legalize is None:
            # Only this loads the VHLO dialect.
            module = parse(code, self.context)
            stablehlo.register_stablehlo_passes()
            self._legalize = passmanager.PassManager.parse("builtin.module(vhlo-legalize-to-stablehlo)", self.context)
            # jaxlib verified the module before it wrote it.
            self._legalize.enable_verifier(False)
        else:
            module = ir.Module.parse(code, self.context)
            self._legalize.run(module.operation)
        return module


@contextlib.contextmanager
def opened(code: Code) -> Iterator[ir.Module]:
    """The parsed module, in a context that no other thread uses meanwhile."""
    if isinstance(code, ir.Module):
        yield code
        return
    try:
        parser = _idle_parsers.pop()
    except IndexError:
        parser = _Parser()
    yield parser.parse(code)
    if parser.seen_bytes < _CONTEXT_BYTES:
        _idle_parsers.append(parser)


def array_type(mlir_type: Any) -> tuple[DType, Shape]:
    if isinstance(mlir_type, ir.RankedTensorType) and mlir_type.has_static_shape:
        if dtype := _DTYPES.get(str(mlir_type.element_type)):
            return dtype, tuple(mlir_type.shape)
    elif stablehlo.TokenType.isinstance(mlir_type):
        return dtypes.TOKEN, (0,)
    elif stablehlo.FutureType.isinstance(mlir_type) and len(awaited := stablehlo.FutureType(mlir_type).types) == 1:
        # The result of an asynchronous collective, which Keel's streams overlap with other work as they do any.
        return array_type(awaited[0])
    raise KeelError(f"Keel runs arrays of static shape and of JAX's element types, but the program has a {mlir_type}.")


def constant(op: Any, dtype: DType, shape: Shape) -> np.ndarray:
    """The elements of a constant op; if they are all alike, a single one of rank 0."""
    if not dtype.is_complex:
        return _array(op.attributes["value"], dtype, shape)
    # The bindings refuse to hand out a complex attribute. Printing an op in place would number its whole function.
    detached = op.clone(ip=False)
    return _parse_array(detached.operation.get_asm(print_generic_op_form=True, assume_verified=True), dtype, shape)


def _array(attribute: Any, dtype: DType, shape: Shape) -> np.ndarray:
    if dtype not in _BUFFER_DTYPES or 0 in shape:
        return _parse_array(str(attribute), dtype, shape)
    values = np.asarray(attribute).view(dtype.numpy)
    if attribute.is_splat:
        return np.array(values[(0,) * values.ndim])
    return values if values.nbytes >= _VIEWED_BYTES else values.copy()


def _parse_array(text: str, dtype: DType, shape: Shape) -> np.ndarray:
    if 0 in shape:
        return np.zeros(shape, dtype.numpy)
    start = text.index("dense<") + len("dense<")
    values = _parse_elements(text[start : text.index(">", start)], dtype)
    return values.reshape(() if values.size == 1 else shape)


def _parse_elements(text: str, dtype: DType) -> np.ndarray:
    """MLIR prints floats so that they read back exactly."""
    if text.startswith('"'):
        raw = np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
        return (raw & ((1 << dtype.bits) - 1) if dtype.bits < 8 else raw).view(dtype.numpy)
    words = re.findall(r"[^\s,()\[\]]+", text)
    if dtype.is_integer:
        return np.array([int(word) for word in words]).astype(dtype.numpy)
    part = dtypes.component(dtype)
    values = np.array([0.0 if "x" in word else float(word) for word in words]).astype(part.numpy)
    for position, word in enumerate(words):
        if "x" in word:
            values.view(f"u{part.size}")[position] = int(word, 16)
    return values.view(dtype.numpy)


def _full_array(attribute: Any) -> np.ndarray:
    dtype, shape = array_type(attribute.type)
    return np.broadcast_to(_array(attribute, dtype, shape), shape)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _string(attribute: Any) -> str | bytes:
    try:
        return str(attribute.value_bytes, "utf-8")
    except UnicodeDecodeError:
        return bytes(attribute.value_bytes)


def items(sequence: Any) -> list[Any]:
    """Of one of the bindings' lists. Iterating would end with a C++ exception, which is slow."""
    return [sequence[position] for position in range(len(sequence))]


def plain(attribute: Any) -> Any:
    """An op's attribute as ints, bools, strings, tuples and dicts. What is unknown is its text."""
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(items(attribute))
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        return _string(attribute)
    if isinstance(attribute, ir.DenseElementsAttr):
        return _tuples(_full_array(attribute).tolist())
    if isinstance(attribute, ir.ArrayAttr):
        return tuple([plain(item) for item in items(attribute)])
    if isinstance(attribute, ir.DictAttr):
        return {item.name: plain(item.attr) for item in attribute}
    return str(attribute)


def typed(attribute: Any) -> Any:
    """An FFI handler's attribute, which keeps its exact type: NumPy scalars and vectors, strings and dicts."""
    if isinstance(attribute, ir.DictAttr):
        return {item.name: typed(item.attr) for item in attribute}
    if isinstance(attribute, ir.BoolAttr):
        return np.bool_(attribute.value)
    if isinstance(attribute, ir.IntegerAttr):
        bits = np.array(attribute.value % (1 << 64), np.uint64)
        return bits.astype(_DTYPES[str(attribute.type).removeprefix("s")].numpy)[()]
    if isinstance(attribute, ir.FloatAttr):
        return _DTYPES[str(attribute.type)].numpy.type(attribute.value)
    if isinstance(attribute, ir.DenseElementsAttr):
        return _full_array(attribute).flatten()
    if isinstance(attribute, ir.StringAttr):
        return _string(attribute)
    if dtype := _ARRAY_DTYPES.get(type(attribute)):
        return np.array(items(attribute), dtype.numpy)
    raise KeelError(f"An FFI attribute must be a number, a string, an array or a dictionary, but one is {attribute}.")
