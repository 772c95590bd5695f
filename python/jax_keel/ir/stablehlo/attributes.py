"""Gives each StableHLO op its full set of flat attributes: structs opened, and defaults filled in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax_keel.ir.stablehlo import mlir

Attributes = dict[str, Any]

# For each op, the attribute that is a struct, the struct's name, and its fields. An absent field is empty or 0.
STRUCTS = {
    "dot_general": (
        "dot_dimension_numbers",
        "dot",
        "lhs_batching_dimensions rhs_batching_dimensions lhs_contracting_dimensions rhs_contracting_dimensions".split(),
    ),
    "gather": (
        "dimension_numbers",
        "gather",
        """offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims start_index_map
        index_vector_dim""".split(),
    ),
    "scatter": (
        "scatter_dimension_numbers",
        "scatter",
        """update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims
        scatter_dims_to_operand_dims index_vector_dim""".split(),
    ),
}
# Hints that a CPU has no use for: it always computes at full precision.
_IGNORED = frozenset(("precision_config", "result_accuracy"))


def read_attributes(name: str, attributes: Any, rank: int, cache: dict[Any, Any]) -> Attributes:
    """`attributes` are MLIR's, and `rank` is that of the op's first result."""
    if name == "custom_call":
        return _custom_call(attributes)
    found = {}
    for position in range(len(attributes)):
        item = attributes[position]
        key = item.name
        if "." not in key and key not in _IGNORED:
            attribute = item.attr
            value = cache.get(attribute)
            if value is None:
                value = cache[attribute] = mlir.plain(attribute)
            found[key] = value
    if name == "convolution" and "precision_config" in attributes and "HIGHEST" in str(attributes["precision_config"]):
        found["is_precise"] = True
    if name in STRUCTS:
        key, _, fields = STRUCTS[name]
        struct = found.pop(key)
        found |= {field: struct.get(field, 0 if field == "index_vector_dim" else ()) for field in fields}
    return _COMPLETIONS[name](found, rank) if name in _COMPLETIONS else found


def _windowed(rank: int, *unit_names: str) -> Attributes:
    return dict.fromkeys(unit_names, (1,) * rank) | {"padding": ((0, 0),) * rank}


def _convolution(found: Attributes, rank: int) -> Attributes:
    defaults = _windowed(rank - 2, "window_strides", "lhs_dilation", "rhs_dilation")
    return found.pop("dimension_numbers") | defaults | {"window_reversal": (False,) * (rank - 2)} | found


_COMPLETIONS: dict[str, Callable[[Attributes, int], Attributes]] = {
    "compare": lambda found, _: {
        "comparison_direction": found["comparison_direction"],
        "compare_type": "TOTALORDER" if found.get("compare_type") == "TOTALORDER" else None,
    },
    "convolution": _convolution,
    "reduce_window": lambda found, rank: (
        _windowed(rank, "window_strides", "base_dilations", "window_dilations") | found
    ),
    "select_and_scatter": lambda found, rank: _windowed(rank, "window_dimensions", "window_strides") | found,
    "gather": lambda found, _: {key: value for key, value in found.items() if key != "indices_are_sorted"},
    "scatter": lambda found, _: {"unique_indices": False, "indices_are_sorted": False} | found,
    "sort": lambda found, rank: {
        "dimension": found.get("dimension", -1) % rank,
        "is_stable": found.get("is_stable", False),
    },
    "cholesky": lambda found, _: {"lower": False} | found,
}


def _custom_call(attributes: Any) -> Attributes:
    """`api_version` is present only if the handler is not of the typed FFI; its configuration is then a string."""

    def get(name: str, default: Any) -> Any:
        return mlir.plain(attributes[name]) if name in attributes else default

    configuration = next(
        (mlir.typed(attributes[name]) for name in ("mhlo.backend_config", "backend_config") if name in attributes), ""
    )
    found = {
        "call_target_name": get("call_target_name", ""),
        "backend_config": configuration,
        "has_side_effect": get("has_side_effect", False),
        "updates": tuple(
            ((alias["output_tuple_indices"] or (0,))[0], alias["operand_index"])
            for alias in get("output_operand_aliases", ())
        ),
    }
    if not isinstance(configuration, dict):
        if (version := get("api_version", 1)) == 4:
            found["backend_config"] = {}
        else:
            found["api_version"] = version
    if "called_computations" in attributes and (called := attributes["called_computations"]):
        found["called_computations"] = tuple(symbol.value for symbol in called)
    if "operand_layouts" in attributes:
        found |= {name: get(name, ()) for name in ("operand_layouts", "result_layouts")}
    return found
