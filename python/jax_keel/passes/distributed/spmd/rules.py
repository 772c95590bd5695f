"""Along which dimensions an op can work on tiles, written as an einsum is.

A rule gives each dimension of each operand and result a label. Dimensions with one label are cut alike, and those with
None stay whole. A label that no result has is reduced over. An op without a rule takes whole arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jax_keel.ir import ops
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.attributes import read_struct
from jax_keel.passes.distributed.spmd.tiling import SUM

Shapes = Sequence[Sequence[int]]
Labels = list[Hashable]


@dataclass(frozen=True)
class Rule:
    # Of the operands, and then of the results.
    labels: list[Labels]
    # The op that joins what the tiles of a reduced label give.
    combiner: str = SUM
    # The operands that are added to the result once, and so must be on only one of those tiles.
    addends: tuple[int, ...] = ()
    # For a gather or a scatter: the first operand's dimensions that may stay cut though indices address them, each with
    # its place in the index vector. Each tile then serves the indices that fall in it.
    addressed: Mapping[int, int] = field(default_factory=dict)
    index_vector: int = 0


_MAPS = frozenset(
    """abs add and atan2 bitcast_convert cbrt ceil clamp compare complex convert cosine count_leading_zeros divide
    exponential exponential_minus_one floor fma imag is_finite log log_plus_one logistic maximum minimum multiply negate
    not or popcnt power real reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select shift_left
    shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh xor iota""".split()
)
_MAP_CALLS = ("mhlo.erf", "LayoutConstraint", "annotate_device_placement")
# These give the same however often a value takes part, as a reduction's initial one does once for each tile.
_IDEMPOTENT = ("stablehlo.maximum", "stablehlo.minimum", "stablehlo.and", "stablehlo.or")


def rule_of(op: Any, shapes: Shapes) -> Rule | None:
    """`shapes` are those of the whole operands and results."""
    name = op.name.removeprefix("stablehlo.")
    if name in _MAPS:
        # A bitcast between types of two widths has one more dimension on one side.
        rank = min(map(len, shapes)) if name == "bitcast_convert" else len(shapes[-1])
        return _aligned(shapes, [rank])
    if name not in _RULES or any(0 in shape for shape in shapes):
        return None
    return _RULES[name](op, shapes)


def _attribute(op: Any, name: str, default: Any = ()) -> Any:
    return mlir.plain(op.attributes[name]) if name in op.attributes else default


def _aligned(shapes: Shapes, touched: Collection[int]) -> Rule:
    """All arrays have the same dimensions, and the op moves nothing along any but these."""
    return Rule([[None if axis in touched else axis for axis in range(len(shape))] for shape in shapes])


def _resized(whole: Sequence[int], part: Sequence[int]) -> list[int]:
    return [axis for axis, (m, n) in enumerate(zip(whole, part, strict=True)) if m != n]


def _other_axes(rank: int, taken: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in taken]


def _combiner(op: Any) -> str | None:
    """The name of the one op in its region, if that is applied to the region's two parameters."""
    block = op.regions[0].blocks[0]
    *body, end = [inner.operation for inner in block.operations]
    is_plain = len(body) == 1 and len(block.arguments) == 2 and set(body[0].operands) == set(block.arguments)
    return body[0].name if is_plain and list(end.operands) == list(body[0].results) else None


def _is_zero(x: Any) -> bool:
    if not isinstance(x, ir.OpResult) or x.owner.operation.name not in ("stablehlo.constant", "sdy.constant"):
        return False
    return not mlir.constant(x.owner.operation, *mlir.array_type(x.type)).any()


def _broadcast(op: Any, shapes: Shapes) -> Rule:
    (operand, result), axes = shapes, _attribute(op, "broadcast_dimensions")
    return Rule([[axis if n == result[axis] else None for n, axis in zip(operand, axes)], [*range(len(result))]])


def _reshape(_: Any, shapes: Shapes) -> Rule:
    """Two dimensions correspond if as many elements come before each. The cut must then divide both."""
    starts = [[math.prod(shape[:axis]) if n > 1 else None for axis, n in enumerate(shape)] for shape in shapes]
    shared = set(starts[0]) & set(starts[1])
    return Rule([[start if start in shared else None for start in side] for side in starts])


def _pad(op: Any, shapes: Shapes) -> Rule:
    amounts = zip(*[_attribute(op, x) for x in ("edge_padding_low", "edge_padding_high", "interior_padding")])
    return _aligned(shapes, [axis for axis, padding in enumerate(amounts) if any(padding)])


def _window(op: Any, shapes: Shapes) -> Rule:
    steps = [_attribute(op, x) for x in ("window_dimensions", "window_strides", "base_dilations", "window_dilations")]
    touched = {axis for sizes in steps for axis, n in enumerate(sizes) if n != 1}
    return _aligned(shapes, touched | {axis for axis, edges in enumerate(_attribute(op, "padding")) if any(edges)})


def _reduce(op: Any, shapes: Shapes) -> Rule:
    reduced, rank, combiner = _attribute(op, "dimensions"), len(shapes[0]), _combiner(op) or ""
    can_join = combiner in _IDEMPOTENT or (combiner == SUM and _is_zero(op.operands[1]))
    count = len(op.results)
    operands = _aligned(shapes[: 2 * count], () if can_join else reduced).labels
    result: Labels = [*_other_axes(rank, reduced)]
    return Rule(operands + [result] * count, combiner)


def _dot(op: Any, shapes: Shapes) -> Rule:
    numbers, sides, free = read_struct(ops.Dot, op), [], []
    for side, shape in zip(("lhs", "rhs"), shapes):
        roles = {
            axis: (role, position)
            for role in ("batching", "contracting")
            for position, axis in enumerate(numbers.get(f"{side}_{role}_dimensions", ()))
        }
        sides.append([roles.get(axis, (side, axis)) for axis in range(len(shape))])
        free += [(side, axis) for axis in _other_axes(len(shape), roles)]
    batch = [("batching", position) for position in range(len(shapes[2]) - len(free))]
    return Rule([[*sides[0]], [*sides[1]], [*batch, *free]])


def _convolution(op: Any, shapes: Shapes) -> Rule | None:
    if _attribute(op, "batch_group_count") != 1:
        return None
    numbers = read_struct(ops.Convolution, op)
    labels: list[Labels] = [[None] * len(shape) for shape in shapes]
    labels[0][numbers["input_batch_dimension"]] = labels[2][numbers["output_batch_dimension"]] = "batch"
    if _attribute(op, "feature_group_count") == 1:
        labels[0][numbers["input_feature_dimension"]] = labels[1][numbers["kernel_input_feature_dimension"]] = "in"
        labels[1][numbers["kernel_output_feature_dimension"]] = labels[2][numbers["output_feature_dimension"]] = "out"
    return Rule(labels)


def _indexed(shapes: Shapes, numbers: dict[str, Any], fields: str) -> Rule:
    """Of an array, the indices into it, and the slices that they address, for a gather or a scatter.

    An array that is larger than the slices stays where it is, as an embedding table must, and the slices travel.
    """
    array, indices, slices = shapes
    window, collapsed, addressed, batch, index_batch = (numbers.get(field, ()) for field in fields.split())
    vector = numbers.get("index_vector_dim", 0)
    of_indices: Labels = [None if axis == vector else ("index", axis) for axis in range(len(indices))]
    of_array: Labels = [None] * len(array)
    of_slices: Labels = [None] * len(slices)
    for axis, label in zip(_other_axes(len(slices), window), filter(None, of_indices), strict=True):
        of_slices[axis] = label
    for axis, index_axis in zip(batch, index_batch, strict=True):
        of_array[axis] = of_indices[index_axis]
    for axis, inner in zip(_other_axes(len(array), (*collapsed, *batch)), window, strict=True):
        if array[axis] == slices[inner] and axis not in addressed:
            of_array[axis] = of_slices[inner] = "window", axis
    widths = dict(zip(_other_axes(len(array), (*collapsed, *batch)), [slices[inner] for inner in window], strict=True))
    is_table = math.prod(array) > math.prod(slices)
    rows = {axis: place for place, axis in enumerate(addressed) if is_table and widths.get(axis, 1) == 1}
    for axis in rows:
        of_array[axis] = "row", axis
    return Rule([of_array, of_indices, of_slices], addressed=rows, index_vector=vector)


def _gather(op: Any, shapes: Shapes) -> Rule:
    fields = "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
    return _indexed(shapes, read_struct(ops.Gather, op), fields)


def _scatter(op: Any, shapes: Shapes) -> Rule | None:
    if len(op.results) > 1:
        return None
    fields = """update_window_dims inserted_window_dims scatter_dims_to_operand_dims input_batching_dims
        scatter_indices_batching_dims"""
    rule = _indexed(shapes[:3], read_struct(ops.Scatter, op), fields)
    array, *others = rule.labels
    if _combiner(op) != SUM:
        others = [[label if label in array else None for label in labels] for labels in others]
    return replace(rule, labels=[array, *others, array], addends=(0,))


def _custom_call(op: Any, shapes: Shapes) -> Rule | None:
    target = op.attributes["call_target_name"].value
    if target in _MAP_CALLS or target == "mhlo.topk":
        return _aligned(shapes, [len(shapes[0]) - 1] if target == "mhlo.topk" else [])
    if "sdy.sharding_rule" not in op.attributes:
        # The older way in which a handler says that it can take part of a batch.
        count = int(_attribute(op, "mhlo.frontend_attributes", {}).get("num_batch_dims", 0))
        return _aligned(shapes, range(count, max(map(len, shapes)))) if count and op.results else None
    batch = batch_dimensions(op)
    return Rule([[x if x in batch else None for x in names] for names in factors(op)]) if batch else None


def factors(op: Any) -> list[Labels]:
    """For each operand and then each result, a name for each dimension. Shardy's rule says which are one."""
    if "sdy.sharding_rule" not in op.attributes:
        return [[object() for _ in getattr(x.type, "shape", ())] for x in (*op.operands, *op.results)]
    rule = sdy.OpShardingRuleAttr(op.attributes["sdy.sharding_rule"])
    mappings = map(sdy.TensorMappingAttr, (*rule.operand_mappings, *rule.result_mappings))
    return [[tuple(sdy.DimMappingAttr(axis).factor_indices) for axis in mapping.dim_mappings] for mapping in mappings]


def batch_dimensions(op: Any) -> set[Hashable]:
    """A handler can be trusted only with the dimensions that run from its operands through all its results."""
    if not op.results or "sdy.sharding_rule" not in op.attributes:
        return set()
    rule, dimensions = sdy.OpShardingRuleAttr(op.attributes["sdy.sharding_rule"]), factors(op)
    batch = set().union(*dimensions[: len(op.operands)]).intersection(*dimensions[len(op.operands) :])
    return batch - {(factor,) for factor in (*rule.need_replication_factors, *rule.permutation_factors)}


_RULES: dict[str, Callable[[Any, Shapes], Rule | None]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda op, shapes: _aligned(shapes, [_attribute(op, "dimension")]),
    "convolution": _convolution,
    "custom_call": _custom_call,
    "dot_general": _dot,
    # A start is clamped to 0 along a dimension that is taken whole.
    "dynamic_slice": lambda _, shapes: _aligned(shapes, _resized(shapes[0], shapes[-1])),
    "dynamic_update_slice": lambda _, shapes: _aligned(shapes, _resized(shapes[0], shapes[1])),
    "fft": lambda op, shapes: _aligned(shapes, range(len(shapes[0]))[-len(_attribute(op, "fft_length")) :]),
    "gather": _gather,
    "pad": _pad,
    "reduce": _reduce,
    "reduce_window": _window,
    "reshape": _reshape,
    "reverse": lambda op, shapes: _aligned(shapes, _attribute(op, "dimensions")),
    "scatter": _scatter,
    "select_and_scatter": _window,
    "slice": lambda _, shapes: _aligned(shapes, _resized(*shapes)),
    "sort": lambda op, shapes: _aligned(shapes, [_attribute(op, "dimension", -1) % len(shapes[0])]),
    "transpose": lambda op, shapes: Rule([[*range(len(shapes[0]))], [*_attribute(op, "permutation")]]),
}
