"""An MLIR op's attributes as plain values: ints, bools, strings and tuples, with StableHLO's structs opened."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir.dialects import stablehlo

from jax_keel.ir import ops
from jax_keel.ir.graph import Op
from jax_keel.ir.stablehlo import mlir

Attributes = dict[str, Any]

# For each op: the attribute that is a struct, and the class that opens it.
STRUCTS: dict[type[Op], tuple[str, Any]] = {
    ops.Dot: ("dot_dimension_numbers", stablehlo.DotDimensionNumbers),
    ops.Gather: ("dimension_numbers", stablehlo.GatherDimensionNumbers),
    ops.Scatter: ("scatter_dimension_numbers", stablehlo.ScatterDimensionNumbers),
    ops.Convolution: ("dimension_numbers", stablehlo.ConvDimensionNumbers),
}
ENUMERATIONS = {
    "comparison_direction": stablehlo.ComparisonDirectionAttr,
    "compare_type": stablehlo.ComparisonTypeAttr,
    "fft_type": stablehlo.FftTypeAttr,
    "rng_algorithm": stablehlo.RngAlgorithmAttr,
    "rng_distribution": stablehlo.RngDistributionAttr,
    "transpose_a": stablehlo.TransposeAttr,
}
# Hints that a CPU has no use for: it always computes at full precision, and JAX has rounded what an algorithm asks to.
_IGNORED = frozenset(("algorithm", "precision_config", "result_accuracy"))


def struct_fields(binding: Any) -> dict[str, str]:
    """The binding's name for each of a struct's fields, by StableHLO's."""
    names = [name for name, member in vars(binding).items() if isinstance(member, property)]
    return {name.replace("scattered_", "scatter_"): name for name in names}


def read_attributes(kind: type[Op], attributes: Any, rank: int, cache: dict[Any, Any]) -> Attributes:
    """`attributes` are MLIR's, and `rank` is that of the op's first result. Some may be unknown to the op's class."""
    if kind is ops.CustomCall:
        return _custom_call(attributes)
    found: Attributes = {}
    struct, binding = STRUCTS.get(kind, ("", Any))
    for item in mlir.items(attributes):
        key = item.name
        # Names with a dialect are annotations, which may be dropped.
        if "." not in key and key not in _IGNORED:
            attribute = item.attr
            value = cache.get(attribute)
            if value is None:
                value = cache[attribute] = _open(binding(attribute)) if key == struct else _value(key, attribute)
            found |= value if key == struct else {key: value}
    if kind is ops.Convolution and "precision_config" in attributes:
        found["is_precise"] = any(stablehlo.PrecisionAttr(x).value == "HIGHEST" for x in attributes["precision_config"])
    return kind.read(found, rank)


def read_struct(kind: type[Op], op: Any) -> Attributes:
    """The dimension numbers of an MLIR op."""
    name, binding = STRUCTS[kind]
    return _open(binding(op.attributes[name]))


def _value(key: str, attribute: Any) -> Any:
    return ENUMERATIONS[key](attribute).value if key in ENUMERATIONS else mlir.plain(attribute)


def _open(struct: Any) -> Attributes:
    values = {field: getattr(struct, name) for field, name in struct_fields(type(struct)).items()}
    return {field: tuple(value) if isinstance(value, list) else value for field, value in values.items()}


def _custom_call(attributes: Any) -> Attributes:
    def get(name: str, default: Any) -> Any:
        return mlir.plain(attributes[name]) if name in attributes else default

    configuration = next(
        (mlir.typed(attributes[name]) for name in ("mhlo.backend_config", "backend_config") if name in attributes), ""
    )
    version = 4 if isinstance(configuration, dict) else get("api_version", 1)
    aliases = attributes["output_operand_aliases"] if "output_operand_aliases" in attributes else ()
    return {
        "call_target_name": get("call_target_name", ""),
        "backend_config": {} if version == 4 and not isinstance(configuration, dict) else configuration,
        "api_version": None if version == 4 else version,
        "has_effect": get("has_side_effect", False),
        "updates": tuple(
            ((alias.output_tuple_indices or [0])[0], alias.operand_index)
            for alias in map(stablehlo.OutputOperandAlias, aliases)
        ),
        "called_computations": get("called_computations", ()),
        "operand_layouts": get("operand_layouts", None),
        "result_layouts": get("result_layouts", None),
    }
