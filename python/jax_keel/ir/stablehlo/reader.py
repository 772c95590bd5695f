"""Reads a StableHLO module: each function once, with regions closed, and tuples and one device's collectives gone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from jax_keel.errors import KeelError
from jax_keel.ir import ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import TOKEN, DType
from jax_keel.ir.editing import substitute
from jax_keel.ir.graph import PARAMETER, Control, Graph, Op, Source, Value, clone, new_ops
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.attributes import read_attributes
from jax_keel.ir.stablehlo.sources import LazySource, SourceTable, parse_location

_ASYNCHRONOUS = ("stablehlo.async_start", "stablehlo.async_done")
# Composites that are ops of Keel's own. Any other is a call of its decomposition.
_COMPOSITES: dict[str, type[Op]] = {"chlo.erf": ops.Erf, "chlo.top_k": ops.TopK, "keel.threefry2x32": ops.Threefry2x32}
_CLASSES: dict[str, type[Op]] = {f"stablehlo.{name}": kind for name, kind in Op.named.items() if kind.is_stablehlo}
_CLASSES |= {"stablehlo.fma": ops.Fma, "sdy.constant": ops.Constant}
# Nine ops in ten. They have one array as their result, and no regions.
_SIMPLE = {name: kind for name, kind in _CLASSES.items() if issubclass(kind, (ops.Map, ops.View, ops.Iota))}


@dataclass
class Module:
    name: str
    graph: Graph
    sources: SourceTable
    # Result -> the donated argument that JAX has paired with it.
    donors: dict[int, int] = field(default_factory=dict)
    # Donated arguments that JAX leaves to the compiler to pair.
    spare_donors: tuple[int, ...] = ()
    # The module's own: mhlo.num_partitions, and what bridge/ has added.
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def devices(self) -> int:
        """How many run the graph together, each on its own shards."""
        return _count_devices(self.attributes)


def _count_devices(attributes: dict[str, Any]) -> int:
    return int(attributes.get("mhlo.num_partitions", 1) * attributes.get("mhlo.num_replicas", 1))


def read(code: mlir.Code, sources: SourceTable | None = None, known: dict[str, Any] | None = None) -> Module:
    """An `ir.Module` must stay unchanged for as long as the ops' sources may be asked for.

    `known` is the module's attributes, if the caller has read them.
    """
    sources = sources or source_table(code)
    with mlir.opened(code) as module:
        attributes = known or module_attributes(module)
        reader = _Reader(module, sources, attributes)
        result = Module(
            attributes.get("sym_name", "main"), reader.function(reader.main), sources, attributes=attributes
        )
        main = reader.definitions[reader.main].attributes
        for position, port in enumerate(mlir.items(main["arg_attrs"]) if "arg_attrs" in main else ()):
            if "tf.aliasing_output" in port:
                result.donors[port["tf.aliasing_output"].value] = position
            elif "jax.buffer_donor" in port and port["jax.buffer_donor"].value:
                result.spare_donors += (position,)
    return result


def module_attributes(module: ir.Module) -> dict[str, Any]:
    return {item.name: mlir.plain(item.attr) for item in mlir.items(module.operation.attributes)}


def source_table(code: mlir.Code | Callable[[], bytes]) -> SourceTable:
    """Costs nothing until an entry is looked up."""

    def find() -> list[Source]:
        with mlir.opened(code() if callable(code) else code) as module:
            reader = _Reader(module, table, module_attributes(module), locations=[])
            reader.function(reader.main)
            stacks: dict[Any, Any] = {}
            parsed = {location: parse_location(location, stacks) for location in set(reader.locations or ())}
            return [parsed[location] for location in reader.locations or ()]

    table = SourceTable(find)
    return table


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    """A tuple, or the type of one, is held as a list."""
    for value in values:
        yield from _leaves(value) if isinstance(value, list) else (value,)


def _nest(types: list[Any], leaves: Iterator[Value]) -> list[Any]:
    return [_nest(item, leaves) if isinstance(item, list) else next(leaves) for item in types]


class _Reader:
    def __init__(
        self, module: ir.Module, table: SourceTable, attributes: dict[str, Any], locations: list[Any] | None = None
    ) -> None:
        """It appends each op's location to `locations`, if there is such a list."""
        self.table, self.locations, self.numbers = table, locations, itertools.count()
        self.one_device = _count_devices(attributes) == 1
        self.definitions: dict[str, Any] = {
            op.attributes["sym_name"].value: op for op in module.body if op.operation.name == "func.func"
        }
        if "main" not in self.definitions and len(self.definitions) != 1:
            raise KeelError("The module has no function called main.")
        self.main = "main" if "main" in self.definitions else next(iter(self.definitions))
        self.functions: dict[str, Graph] = {}
        self.with_effects: set[Graph] = set()
        # By MLIR's own objects: its values, its types and its attributes.
        self.values: dict[Any, Any] = {}
        self.types: dict[Any, Any] = {}
        self.attributes: dict[Any, Any] = {}
        self.constants: dict[Any, np.ndarray] = {}
        # For a class: the names of the attributes that its last op had. For those attributes: what they were read as.
        self.names: dict[type[Op], list[str]] = {}
        self.readings: dict[tuple[Any, ...], dict[str, Any]] = {}
        self.has_tuples = False

    def type(self, mlir_type: Any) -> Any:
        if isinstance(mlir_type, ir.TupleType):
            self.has_tuples = True
            return [self.type(mlir_type.get_type(position)) for position in range(mlir_type.num_types)]
        found = self.types[mlir_type] = mlir.array_type(mlir_type)
        return found

    def types_of(self, values: list[Any]) -> list[Any]:
        return [self.types.get(mlir_type := value.type) or self.type(mlir_type) for value in values]

    def function(self, name: str) -> Graph:
        if name not in self.functions:
            graph = self.functions[name] = self.region(self.definitions[name].regions[0])
            if graph.has_effect:
                self.with_effects.add(graph)
        return self.functions[name]

    def region(self, region: Any) -> Graph:
        """The graph may still read values from outside."""
        block = region.blocks[0]
        types = self.types_of(mlir.items(block.arguments))
        graph = Graph([Value(*leaf) for leaf in _leaves(types)])
        graph.results = list(_leaves(self.block(block, _nest(types, iter(graph.parameters)), graph.ops)))
        return graph

    def block(self, block: Any, arguments: list[Any], out: list[Op]) -> list[Any]:
        """Appends the block's ops to `out`, and gives its results."""
        values = self.values
        values.update(zip(mlir.items(block.arguments), arguments, strict=True))
        for view in block:
            op = view.operation
            name, listed = op.name, op.operands
            operands = [values[listed[position]] for position in range(len(listed))]
            if kind := _SIMPLE.get(name):
                result = op.result
                type_ = self.types.get(mlir_type := result.type) or self.type(mlir_type)
                attributes = self.attributes_of(kind, op, len(type_[1])) if kind.fields or kind.spelling else {}
                if attributes is not None:
                    out.append(made := kind(operands, (type_,), [], self.source(op), **attributes))
                    values[result] = made.results[0]
                    continue
            if name.endswith(".return"):
                return operands
            results = mlir.items(op.results)
            values.update(zip(results, self.op(op, name, operands, self.types_of(results), out), strict=True))
        raise KeelError("A block of the module has no return.")

    def source(self, op: Any) -> Source:
        if self.locations is not None:
            self.locations.append(op.location)
        return LazySource(self.table, (next(self.numbers),))

    def attributes_of(self, kind: Any, op: Any, rank: int) -> dict[str, Any] | None:
        """None if one is unknown to the class. The bindings find an attribute by name sooner than they list them."""
        attributes, names = op.attributes, self.names.get(kind)
        if names is None or len(names) != len(attributes):
            names = self.names[kind] = [item.name for item in mlir.items(attributes)]
        try:
            key = kind, rank, *names, *[attributes[name] for name in names]
        except KeyError:
            del self.names[kind]
            return self.attributes_of(kind, op, rank)
        if (found := self.readings.get(key)) is None:
            found = read_attributes(kind, attributes, rank, self.attributes)
            if found.keys() - kind.fields:
                return None
            self.readings[key] = found
        return found

    def constant(self, op: Any, dtype: DType, shape: Shape) -> np.ndarray:
        if dtype.is_complex:
            return mlir.constant(op, dtype, shape)
        if (found := self.constants.get(attribute := op.attributes["value"])) is None:
            found = self.constants[attribute] = mlir.constant(op, dtype, shape)
        return found

    def op(self, op: Any, name: str, operands: list[Any], types: list[Any], out: list[Op]) -> list[Any]:
        """What stands for the results."""
        source = self.source(op)
        kind: Any = _CLASSES.get(name)
        attributes: dict[str, Any] = {}
        if kind is None:
            if name == "stablehlo.tuple":
                return [operands]
            if name == "stablehlo.get_tuple_element":
                return [operands[0][op.attributes["index"].value]]
            if name in _ASYNCHRONOUS or (self.one_device and name.startswith("sdy.")):
                return self.block(op.regions[0].blocks[0], operands, out) if op.regions else operands[: len(types)]
            kind, attributes = self.callee(op, name)
        elif kind is ops.Constant:
            attributes = {"value": self.constant(op, *types[0])}
            if attributes["value"].shape != types[0][1]:
                return _listed(ops.splat(attributes["value"], *types[0]), source, out)
        elif kind.fields or kind.spelling:
            rank = len(types[0][1]) if types and isinstance(types[0], tuple) else 0
            attributes = read_attributes(kind, op.attributes, rank, self.attributes)
            if self.one_device and issubclass(kind, ops.Collective):
                is_identity = operands and attributes.get("source_target_pairs", True)
                return operands if is_identity else _listed(ops.splat(0, *types[0]), source, out)
            if kind is ops.CustomCall:
                # A token says that the call has a place among the effects, and Keel orders those without tokens.
                given = [x.type for x in _leaves(operands)]
                attributes["has_effect"] |= any(dtype is TOKEN for dtype, _ in (*given, *_leaves(types)))
            elif attributes.keys() - kind.fields:
                kind, attributes = ops.Unknown, {}
        if issubclass(kind, ops.Foreign) and name != "stablehlo.composite":
            attributes |= {
                "mlir_name": name,
                "mlir_attributes": tuple((x.name, str(x.attr)) for x in mlir.items(op.attributes)),
            }
        regions = [] if kind is ops.Constant else [self.region(x) for x in mlir.items(op.regions)]
        flat = (list(_leaves(operands)), _leaves(types)) if self.has_tuples else (operands, types)
        out.append(made := kind(*flat, regions, source, **attributes))
        if regions:
            _close_regions(made)
        return _nest(types, iter(made.results)) if self.has_tuples else made.results

    def callee(self, op: Any, name: str) -> tuple[Any, dict[str, Any]]:
        """The class and the attributes of an op that is a call, a composite, or else unknown."""
        if name == "stablehlo.composite" and (kind := _COMPOSITES.get(op.attributes["name"].value)):
            return kind, {}
        if name not in ("func.call", "stablehlo.composite"):
            return ops.Unknown, {}
        called = op.attributes["callee" if name == "func.call" else "decomposition"].value
        graph = self.function(called)
        return ops.Call, {"callee": graph, "function_name": called, "has_effect": graph in self.with_effects}


def _listed(value: Value, source: Source, out: list[Op]) -> list[Value]:
    for op in new_ops([value], set()):
        op.source = source
        out.append(op)
    return [value]


def _close_regions(op: Op) -> None:
    """Scalar constants from outside are copied in. Control flow takes anything else as further operands."""
    outside = [_outside_values(region) for region in op.regions]
    if not any(outside):
        return
    passed = []
    if isinstance(op, Control):
        passed = [value for value in dict.fromkeys(itertools.chain(*outside)) if ops.splat_value(value) is None]
        op.operands += passed
    for region, needed in zip(op.regions, outside, strict=True):
        inside = {value: Value(*value.type) for value in passed}
        region.parameters += inside.values()
        copies = []
        for original in new_ops([value for value in needed if value not in inside], set()):
            if original is PARAMETER:
                raise KeelError(f"The region of {op!r} reads a traced value from outside. Pass it as an operand.")
            copies.append(clone(original, [inside[operand] for operand in original.operands]))
            inside.update(zip(original.results, copies[-1].results, strict=True))
        if needed:
            substitute(region, inside)
            region.ops[:0] = copies


def _outside_values(region: Graph) -> list[Value]:
    own = {*region.parameters, *[result for op in region.ops for result in op.results]}
    read = [operand for op in region.ops for operand in op.operands] + region.results
    return list({value: None for value in read if value not in own})
