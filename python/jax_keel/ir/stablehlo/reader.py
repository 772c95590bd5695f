"""Reads a StableHLO module into a graph: calls inlined, regions closed, tuples and one device's collectives gone."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from jax_keel.errors import KeelError
from jax_keel.ir import ops
from jax_keel.ir.dtypes import TOKEN
from jax_keel.ir.graph import PARAMETER, Graph, Op, Source, Value, clone, new_ops
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.attributes import read_attributes
from jax_keel.ir.stablehlo.sources import LazySource, SourceTable, locate

# Composites that are ops of Keel's own. Any other is replaced by its decomposition.
_COMPOSITES = {"chlo.erf": "erf", "chlo.top_k": "top_k", "keel.threefry2x32": "threefry2x32"}
# Any other op also keeps its MLIR name and attributes, as `mlir`, so that it can be written back for the fallback.
_FAMILIAR = MAPS | VIEWS | SOURCES | STRUCTURED | CONTROL | {"custom_call", "call", "composite", "reduce_window"}
_NO_ATTRIBUTES = (MAPS - {"compare", "reduce_precision"}) | CONTROL | {"reshape", "dynamic_update_slice", "return"}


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
        return int(self.attributes.get("mhlo.num_partitions", 1) * self.attributes.get("mhlo.num_replicas", 1))


def read(code: mlir.Code, sources: SourceTable | None = None, known: dict[str, Any] | None = None) -> Module:
    """An `ir.Module` must stay unchanged for as long as the ops' sources may be asked for.

    `known` is the module's attributes, if the caller has read them.
    """
    sources = sources or source_table(code)
    with mlir.opened(code) as module:
        reader = _Reader(module, sources, known or module_attributes(module))
        result = Module(reader.attributes.get("sym_name", "main"), reader.read(), sources, attributes=reader.attributes)
        main = reader.functions[reader.main].attributes
        for position, attributes in enumerate(mlir.items(main["arg_attrs"]) if "arg_attrs" in main else ()):
            if "tf.aliasing_output" in attributes:
                result.donors[attributes["tf.aliasing_output"].value] = position
            elif "jax.buffer_donor" in attributes and attributes["jax.buffer_donor"].value:
                result.spare_donors += (position,)
    return result


def module_attributes(module: ir.Module) -> dict[str, Any]:
    return {item.name: mlir.plain(item.attr) for item in mlir.items(module.operation.attributes)}


def source_table(code: mlir.Code) -> SourceTable:
    """Costs nothing until an entry is looked up."""

    def find() -> list[Source]:
        with mlir.opened(code) as module:
            reader = _Reader(module, None, module_attributes(module))
            reader.read()
            return reader.located

    return SourceTable(find)


class _Record(NamedTuple):
    """An op as read from MLIR, once however often its function is called. Values are slots of the function."""

    name: str
    operands: list[int]
    first_slot: int
    types: list[Any]
    attributes: dict[str, Any]
    regions: list[_Block]
    location: Any


class _Block(NamedTuple):
    first_slot: int
    types: list[Any]
    records: list[_Record]
    results: list[int]


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    """A tuple, or the type of one, is held as a list."""
    for value in values:
        yield from _leaves(value) if isinstance(value, list) else (value,)


def _nest(types: list[Any], leaves: Iterator[Value]) -> list[Any]:
    return [_nest(item, leaves) if isinstance(item, list) else next(leaves) for item in types]


class _Reader:
    def __init__(self, module: ir.Module, table: SourceTable | None, attributes: dict[str, Any]) -> None:
        """Without a table it reads locations, into `located`."""
        self.table = table
        self.located: list[Source] = []
        self.numbers = itertools.count()
        self.attributes = attributes
        self.one_device = (
            self.attributes.get("mhlo.num_partitions", 1) == self.attributes.get("mhlo.num_replicas", 1) == 1
        )
        self.functions: dict[str, Any] = {
            op.attributes["sym_name"].value: op for op in module.body if op.operation.name == "func.func"
        }
        if "main" not in self.functions and len(self.functions) != 1:
            raise KeelError("The module has no function called main.")
        self.main = "main" if "main" in self.functions else next(iter(self.functions))
        self.blocks: dict[str, _Block] = {}
        self.types: dict[Any, Any] = {}
        self.values: dict[Any, Any] = {}
        self.locations: dict[Any, Source] = {}
        self.has_tuples = False

    def read(self) -> Graph:
        return self.region(self.function(self.main), {}, Source())

    def type(self, mlir_type: Any) -> Any:
        if isinstance(mlir_type, ir.TupleType):
            self.has_tuples = True
            return [self.type(mlir_type.get_type(position)) for position in range(mlir_type.num_types)]
        found = self.types[mlir_type] = mlir.array_type(str(mlir_type))
        return found

    def function(self, name: str) -> _Block:
        if name not in self.blocks:
            self.blocks[name] = self.block(self.functions[name].regions[0], {})
        return self.blocks[name]

    def define(self, values: Any, slots: dict[Any, int]) -> list[Any]:
        types = []
        for value in mlir.items(values):
            slots[value] = len(slots)
            mlir_type = value.type
            types.append(self.types.get(mlir_type) or self.type(mlir_type))
        return types

    def block(self, region: Any, slots: dict[Any, int]) -> _Block:
        block = region.blocks[0]
        found = _Block(len(slots), self.define(block.arguments, slots), [], [])
        for view in block:
            op = view.operation
            full_name = op.name
            name = full_name.removeprefix("stablehlo.").removeprefix("func.")
            values = op.operands
            operands = [slots[value] for value in mlir.items(values)]
            if name == "return" or name == "sdy.return":
                found.results.extend(operands)
                break
            first_slot, types = len(slots), self.define(op.results, slots)
            if name in _NO_ATTRIBUTES:
                attributes: dict[str, Any] = {}
            elif name == "constant" or name == "sdy.constant":
                name, attributes = "constant", {"value": mlir.constant(op, *types[0])}
            else:
                rank = len(types[0][1]) if types and isinstance(types[0], tuple) else 0
                attributes = read_attributes(name, op.attributes, rank, self.values)
                if name not in _FAMILIAR:
                    attributes["mlir"] = full_name, tuple((key, str(op.attributes[key])) for key in op.attributes)
            regions = [] if name in MAPS or name in VIEWS else op.regions
            blocks = [self.block(region, slots) for region in mlir.items(regions)]
            location = None if self.table else op.location
            found.records.append(_Record(name, operands, first_slot, types, attributes, blocks, location))
        return found

    def region(self, block: _Block, values: dict[int, Any], caller: Source) -> Graph:
        """The graph may still read values from outside."""
        graph = Graph([Value(*leaf) for leaf in _leaves(block.types)])
        arguments = _nest(block.types, iter(graph.parameters))
        graph.results = list(_leaves(self.inline(block, arguments, values, graph.ops, caller)))
        return graph

    def inline(self, block: _Block, arguments: list, values: dict[int, Any], out: list[Op], caller: Source) -> list:
        """Appends the block's ops to `out`, and gives its results."""
        values.update(enumerate(arguments, block.first_slot))
        table = self.table
        for name, slots, first_slot, types, attributes, blocks, location in block.records:
            operands = [values[slot] for slot in slots]
            if table:
                source: Source = LazySource(table, next(self.numbers))
            else:
                self.located.append(source := locate(location, caller, self.locations))
            results: list[Any]
            if name == "composite" and attributes["name"] in _COMPOSITES:
                name, attributes = _COMPOSITES[attributes["name"]], attributes.get("composite_attributes", {})
            if name == "call" or name == "composite":
                callee = self.function(attributes["callee" if name == "call" else "decomposition"])
                results = self.inline(callee, operands, {}, out, source)
            elif name == "async_start" or name == "async_done":
                results = self.inline(blocks[0], operands, values, out, caller) if blocks else operands
            elif name == "tuple":
                results = [operands]
            elif name == "get_tuple_element":
                results = [operands[0][attributes["index"]]]
            elif self.one_device and name.startswith("sdy."):
                results = self.inline(blocks[0], operands, values, out, caller) if blocks else operands[: len(types)]
            elif self.one_device and name in COLLECTIVES and operands and attributes.get("source_target_pairs", True):
                results = operands
            elif (name == "constant" and attributes["value"].shape != types[0][1]) or (
                self.one_device and name in COLLECTIVES
            ):
                results = [ops.splat(attributes.get("value", 0), *types[0])]
                for op in new_ops(results, set()):
                    op.source = source
                    out.append(op)
            else:
                if self.has_tuples:
                    op = Op(name, list(_leaves(operands)), _leaves(types), attributes.copy(), (), source)
                    results = _nest(types, iter(op.results))
                else:
                    op = Op(name, operands, types, attributes.copy(), (), source)
                    results = op.results
                # A token says that the call has a place among the effects, and Keel orders those without tokens.
                if name == "custom_call" and any(x.dtype is TOKEN for x in (*op.operands, *op.results)):
                    op.attributes["has_side_effect"] = True
                if blocks:
                    op.regions = [self.region(inner, values, caller) for inner in blocks]
                    _close_regions(op)
                out.append(op)
            for result in results:
                values[first_slot] = result
                first_slot += 1
        return [values[slot] for slot in block.results]


def _close_regions(op: Op) -> None:
    """Scalar constants from outside are copied in. Control flow takes anything else as further operands."""
    outside = [_outside_values(region) for region in op.regions]
    passed = []
    if op.name in CONTROL or op.name == "if":
        passed = [value for value in dict.fromkeys(itertools.chain(*outside)) if ops.splat_value(value) is None]
        op.operands += passed
    if any(inner.has_effect for region in op.regions for inner in region.ops):
        op.attributes["has_side_effect"] = True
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
            for inner in region.ops:
                inner.operands = [inside.get(operand, operand) for operand in inner.operands]
            region.ops[:0] = copies
            region.results = [inside.get(result, result) for result in region.results]


def _outside_values(region: Graph) -> list[Value]:
    own = {*region.parameters, *(result for op in region.ops for result in op.results)}
    read = itertools.chain((operand for op in region.ops for operand in op.operands), region.results)
    return list(dict.fromkeys(value for value in read if value not in own))
