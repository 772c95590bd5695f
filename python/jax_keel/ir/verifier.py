"""Checks a graph after `unify`: order, closed regions, effects, and each op's types against its constructor."""

from __future__ import annotations

from collections.abc import Callable

from jax_keel.errors import KeelError
from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, I32
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value


def _types(values: list[Value]) -> list:
    return [value.type for value in values]


def _infers(constructor: Callable[..., Value]) -> Callable[[Op], bool]:
    return lambda op: constructor(op, *op.operands).type == op.result.type


def _is_map(op: Op) -> bool:
    if any(value.shape != op.result.shape for value in (*op.operands, *op.results)):
        return False
    if isinstance(op, ops.Convert):
        return True
    if isinstance(op, ops.BitcastConvert):
        return op.operands[0].dtype.bits == op.result.dtype.bits
    alike = op.operands[1:] if isinstance(op, ops.Select) else op.operands
    if isinstance(op, ops.Select) and op.operands[0].dtype is not BOOL:
        return False
    return len({x.dtype for x in alike}) == 1 and ops.map(op.name, *op.operands).dtype is op.result.dtype


def _is_broadcast(op: Op) -> bool:
    x, result, axes = op.operands[0], op.result, op.broadcast_dimensions
    fits = all(extent in (1, result.shape[axis]) for extent, axis in zip(x.shape, axes, strict=True))
    return fits and x.dtype is result.dtype and len(set(axes)) == len(axes)


def _is_slice(op: Op) -> bool:
    x = op.operands[0]
    inside = all(0 <= a <= b <= n for a, b, n in zip(op.start_indices, op.limit_indices, x.shape, strict=True))
    return inside and ops.slice(x, op.start_indices, op.limit_indices, op.strides).type == op.result.type


def _is_window(whole: Value, part: Value, starts: list[Value]) -> bool:
    fits = all(inner <= outer for inner, outer, _ in zip(part.shape, whole.shape, starts, strict=True))
    return fits and whole.dtype is part.dtype and all(not x.shape and x.dtype.is_integer for x in starts)


def _is_concatenation(op: Op) -> bool:
    others = {(x.dtype, x.shape[: op.dimension], x.shape[op.dimension + 1 :]) for x in op.operands}
    return len(others) == 1 and ops.concatenate(op.operands, op.dimension).type == op.result.type


def _folded_types(op: Op) -> list:
    """Of one block's results, if the fold has blocks."""
    return [(x.dtype, x.shape[1:] if "blocks" in op.attributes else x.shape) for x in op.results]


def _is_reduction(op: Op) -> bool:
    count = len(op.results)
    inputs, initials = op.operands[:count], op.operands[count:]
    expected = ops.reduce_with(inputs, initials, op.dimensions, op.regions[0], op.combiner)
    scalars = [(x.dtype, ()) for x in inputs]
    region = op.regions[0]
    fits = _types(initials) == scalars == _types(region.results) and _types(region.parameters) == scalars * 2
    return fits and _types(expected) == _folded_types(op)


def _is_dot(op: Op) -> bool:
    lhs, rhs = op.operands
    contracting = op.lhs.contracting, op.rhs.contracting
    batching = op.lhs.batch, op.rhs.batch
    pairs = [*zip(*contracting, strict=True), *zip(*batching, strict=True)]
    fits = lhs.dtype is rhs.dtype and all(lhs.shape[left] == rhs.shape[right] for left, right in pairs)
    natural = ops.dot_general(lhs, rhs, contracting, batching)
    permuted = ops.transpose(natural, op.attributes.get("permutation", range(natural.rank)))
    return fits and permuted.shape == _folded_types(op)[0][1]


def _is_while(op: Op) -> bool:
    condition, body = op.regions
    carries = _types(op.operands[: len(op.results)])
    takes = _types(condition.parameters) == _types(body.parameters) == _types(op.operands)
    return takes and _types(condition.results) == [(BOOL, ())] and carries == _types(body.results) == _types(op.results)


def _calls(op: Op, arguments: list[Value]) -> bool:
    signature = _types(arguments), _types(op.results)
    return all((_types(region.parameters), _types(region.results)) == signature for region in op.regions)


_CHECKS: dict[str, Callable[[Op], bool]] = {
    **dict.fromkeys(MAPS, _is_map),
    "constant": lambda op: (op.value.dtype, op.value.shape) == (op.result.dtype.numpy, op.result.shape),
    "iota": lambda op: 0 <= op.iota_dimension < op.result.rank,
    "reshape": lambda op: (op.operands[0].dtype, op.operands[0].size) == (op.result.dtype, op.result.size),
    "transpose": _infers(lambda op, x: ops.transpose(x, op.permutation)),
    "broadcast_in_dim": _is_broadcast,
    "slice": _is_slice,
    "reverse": _infers(lambda op, x: ops.reverse(x, op.dimensions)),
    "windows": _infers(
        lambda op, x: ops.windows(x, op.dimensions, op.window_dimensions, op.window_strides, op.window_dilations)
    ),
    "pad": _infers(
        lambda op, x, fill: ops.pad(x, fill, op.edge_padding_low, op.edge_padding_high, op.interior_padding)
    ),
    "concatenate": _is_concatenation,
    "dynamic_slice": lambda op: (
        op.slice_sizes == op.result.shape and _is_window(op.operands[0], op.result, op.operands[1:])
    ),
    "dynamic_update_slice": lambda op: (
        op.operands[0].type == op.result.type and _is_window(op.result, op.operands[1], op.operands[2:])
    ),
    "gather": _infers(lambda op, x, indices: ops.gather(x, indices, **op.attributes)),
    "reduce": _is_reduction,
    "cumulative": lambda op: _types(op.operands) == _types(op.results) and op.dimension < op.result.rank,
    "scatter": lambda op: _types(op.operands[: len(op.results)]) == _types(op.results) and "combiner" in op.attributes,
    "sort": lambda op: _types(op.operands) == _types(op.results),
    "optimization_barrier": lambda op: _types(op.operands) == _types(op.results),
    "dot_general": _is_dot,
    "while": _is_while,
    "case": lambda op: op.operands[0].type == (I32, ()) and _calls(op, op.operands[1:]),
    "fusion": lambda op: _calls(op, op.operands),
    "view": lambda op: op.offset + op.result.nbytes <= op.operands[0].nbytes,
}


def _fault(op: Op, defined: set[Value]) -> str | None:
    if not defined.issuperset(op.operands):
        return "reads a value that is not defined before it in its graph"
    if any(x in defined or x.producer is not op or x.index != index for index, x in enumerate(op.results)):
        return "appears twice, or does not own its results"
    if not op.has_effect and any(inner.has_effect for region in op.regions for inner in region.ops):
        return "holds an effect, but is not marked as having one"
    try:
        fits = op.name not in _CHECKS or _CHECKS[op.name](op)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        return f"is malformed ({error!r})"
    return None if fits else f"cannot make {op.results} from {op.operands} with {op.attributes}"


def verify(graph: Graph, stage: str = "a pass") -> None:
    """Raises KeelError at the first fault."""
    pending = [graph]
    while pending:
        graph = pending.pop()
        defined = set(graph.parameters)
        if len(defined) != len(graph.parameters) or any(x.producer is not PARAMETER for x in defined):
            raise KeelError(f"After {stage}, a graph's parameters are not all distinct parameters.")
        for op in graph.ops:
            if fault := _fault(op, defined):
                raise KeelError(f"After {stage}, {op!r} {fault}.")
            defined.update(op.results)
            pending += op.regions
        if not defined.issuperset(graph.results):
            raise KeelError(f"After {stage}, a graph returns a value that it does not define.")
