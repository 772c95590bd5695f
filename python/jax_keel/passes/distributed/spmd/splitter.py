"""Keel's own way to split a module's ops, for when Shardy's passes cannot.

Each array becomes one device's tile of it. An op is cut as Shardy has said its results are, and then as its operands
already lie, as far as its rule allows. Operands that lie otherwise are moved first.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from jax_keel.ir.stablehlo.modules import main_of, redirection, sharding_of, target_of, walk
from jax_keel.passes.distributed.spmd.builder import Builder
from jax_keel.passes.distributed.spmd.rules import Rule, rule_of
from jax_keel.passes.distributed.spmd.tiling import SUM, Cut, Meshes, Tiling

# They say how an array lies, and leave its value alone.
_ANNOTATIONS = frozenset(
    f"sdy.{name}"
    for name in """sharding_constraint reshard propagation_barrier data_flow_edge all_reduce all_gather all_slice
    all_to_all collective_permute reduce_scatter sharded_to_unreduced replicated_to_unreduced""".split()
)
# These can work on each term of an unreduced sum: the first of all their operands, the second of one.
_LINEAR = frozenset(
    f"stablehlo.{name}" for name in "add subtract negate broadcast_in_dim transpose reshape slice concatenate".split()
)
_BILINEAR = ("stablehlo.multiply", "stablehlo.dot_general")
# The attribute that repeats the extents of the first operand's dimensions, where those are cut.
_EXTENTS = {
    "stablehlo.slice": "limit_indices",
    "stablehlo.dynamic_slice": "slice_sizes",
    "stablehlo.gather": "slice_sizes",
}


def split_ops(
    module: ir.Module, meshes: Meshes, arguments: Sequence[Tiling], results: Sequence[Tiling | None]
) -> list[Tiling]:
    """Edits the module in place, and gives the tilings of its results. None leaves one as it comes to lie."""
    splitter = _Splitter(module, meshes)
    tilings = splitter.function(main_of(module).operation, arguments, results, is_manual=False)
    for op in splitter.emptied:
        op.erase()
    comparators = {
        symbol.value
        for op in walk(module.operation)
        if "called_computations" in op.attributes
        for symbol in op.attributes["called_computations"]
    }
    for name in {name for name, *_ in splitter.callees} - comparators:
        splitter.symbols.erase(splitter.symbols[name])
    return tilings


def _shape(x: Any) -> list[int]:
    return list(getattr(x.type, "shape", ()))


class _Splitter:
    """Where `is_manual`, the code is one device's already, and all its arrays count as whole."""

    def __init__(self, module: ir.Module, meshes: Meshes) -> None:
        self.module, self.meshes, self.builder = module, meshes, Builder(meshes.devices)
        self.symbols = ir.SymbolTable(module.operation)
        self.uncut = Cut.whole(meshes.devices)
        # Only of the values that are not whole.
        self.tilings: dict[Any, Tiling] = {}
        self.moved: dict[tuple[Any, Tiling], Any] = {}
        # Erased last, or a new value could take the address of one that is a key here.
        self.emptied: list[Any] = []
        # A function is copied for each way in which its arguments lie. Gives the copy's name, and its results' tilings.
        self.callees: dict[tuple[str, tuple[Tiling, ...], bool], tuple[str, list[Tiling]]] = {}

    def whole(self, x: Any) -> Tiling:
        return Tiling((1,) * len(_shape(x)), 1, self.uncut.index)

    def tiling(self, x: Any) -> Tiling:
        return self.tilings.get(x) or self.whole(x)

    def declared(self, x: Any, is_manual: bool) -> Tiling:
        """How Shardy has said that a result lies, without uneven cuts. It must still have its whole type."""
        if is_manual or (sharding := sharding_of(x)) is None:
            return self.whole(x)
        *cuts, terms = (tiling := self.meshes.tiling(sharding, x.type)).cuts
        return Tiling.of(
            [*[self.uncut if n % cut.parts else cut for n, cut in zip(_shape(x), cuts)], terms], tiling.combiner
        )

    def place(self, x: Any, tiling: Tiling) -> None:
        """Makes a value of a whole type a tile."""
        if not tiling.is_replicated:
            x.set_type(tiling.tile_type(x.type))
            self.tilings[x] = tiling

    def move(self, x: Any, wanted: Tiling) -> Any:
        """It is done where `x` is defined, so once for all its users and outside their loops."""
        if (tiling := self.tiling(x)) == wanted:
            return x
        if (x, wanted) not in self.moved:
            is_result = isinstance(x, ir.OpResult)
            with (
                ir.InsertionPoint.after(x.owner) if is_result else ir.InsertionPoint.at_block_begin(x.owner),
                x.location,
            ):
                self.moved[x, wanted] = moved = self.builder.move(x, tiling, wanted)
            self.tilings[moved] = wanted
        return self.moved[x, wanted]

    def move_operands(self, op: Any, tilings: Sequence[Tiling | None]) -> None:
        for position, tiling in enumerate(tilings):
            if tiling is not None:
                op.operands[position] = self.move(op.operands[position], tiling)

    def function(
        self, op: Any, arguments: Sequence[Tiling], results: Sequence[Tiling | None], is_manual: bool
    ) -> list[Tiling]:
        block = op.regions[0].blocks[0]
        end = self.block(block, arguments, results, is_manual)
        types = [[x.type for x in values] for values in (block.arguments, end.operands)]
        op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        return [self.tiling(x) for x in end.operands]

    def block(self, block: Any, arguments: Sequence[Tiling], results: Sequence[Tiling | None], is_manual: bool) -> Any:
        """Gives its terminator. Results that have no tiling here stay as they lie."""
        for argument, tiling in zip(block.arguments, arguments):
            self.place(argument, tiling)
        *body, end = [op.operation for op in block.operations]
        for op in body:
            target = target_of(op)
            if op.name in _ANNOTATIONS or target == "Sharding":
                self.annotation(op, is_manual)
            elif target in ("SPMDFullToShardShape", "SPMDShardToFullShape"):
                self.border(op, is_entry=target == "SPMDFullToShardShape")
            elif op.name == "sdy.manual_computation":
                self.shard_map(op, is_manual)
            else:
                self.op(op, is_manual)
        self.move_operands(end, results)
        return end

    def annotation(self, op: Any, is_manual: bool) -> None:
        x = op.operands[0]
        # Shardy may reduce a function's result that its caller wants unreduced. A caller that does not will reduce it.
        is_returned = op.name == "sdy.all_reduce" and all(use.owner.name == "func.return" for use in op.result.uses)
        if sharding_of(op.result) is not None and not is_returned:
            x = self.move(x, self.declared(op.result, is_manual))
        op.result.replace_all_uses_with(x)
        op.erase()

    def border(self, op: Any, is_entry: bool) -> None:
        """Of a shard_map in GSPMD's form. An annotation has cut what enters, and from here on that counts as whole."""
        with ir.InsertionPoint(op), op.location:
            x = stablehlo.reshape(op.operands[0].type, op.operands[0])
        if not is_entry:
            self.tilings[x] = self.declared(op.result, is_manual=False)
        op.result.replace_all_uses_with(x)
        op.erase()

    def shard_map(self, op: Any, is_manual: bool) -> None:
        """Its body takes its place."""
        axes = set(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
        arguments, results = (
            [
                self.meshes.tiling(sharding, x.type, axes)
                for sharding, x in zip(sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings, values)
            ]
            for name, values in (("in_shardings", op.operands), ("out_shardings", op.results))
        )
        block = op.regions[0].blocks[0]
        end = self.block(block, (), (), is_manual=True)
        for parameter, x, tiling in zip(block.arguments, op.operands, arguments, strict=True):
            parameter.replace_all_uses_with(self.move(x, tiling))
        for inner in list(block.operations)[:-1]:
            inner.move_before(op)
        for result, x, tiling in zip(op.results, end.operands, results, strict=True):
            if isinstance(x.type, ir.RankedTensorType):
                # A value of its own, since the body may return one twice, or a parameter that lies otherwise.
                with ir.InsertionPoint(op), op.location:
                    self.tilings[x := stablehlo.reshape(x.type, x)] = tiling
            result.replace_all_uses_with(self.move(x, self.whole(x)) if is_manual else x)
        self.emptied.append(op)

    def op(self, op: Any, is_manual: bool) -> None:
        # Each device would draw other numbers.
        device = 0 if op.name == "stablehlo.rng" and not is_manual else self.meshes.sole_device(op)
        declared = [self.declared(x, is_manual) for x in op.results]
        if op.name == "func.call":
            self.call(op, is_manual)
        elif op.name in ("stablehlo.while", "stablehlo.case", "stablehlo.if"):
            self.control_flow(op, declared, is_manual)
        elif op.name == "stablehlo.optimization_barrier":
            for x, result in zip(op.operands, op.results, strict=True):
                self.place(result, self.tiling(x))
        else:
            for region in op.regions:
                self.block(region.blocks[0], (), (), is_manual=True)
            tilings = [*map(self.tiling, op.operands), *declared]
            if not all(tiling.is_replicated for tiling in tilings):
                shapes = [[n * count for n, count in zip(_shape(x), self.tiling(x).counts)] for x in op.operands]
                shapes += map(_shape, op.results)
                if device is None and (rule := rule_of(op, shapes)):
                    self.cut(op, rule, shapes, tilings)
                else:
                    self.move_operands(op, [self.whole(x) for x in op.operands])
        for name in ("sdy.sharding", "sdy.sharding_rule", "mhlo.sharding"):
            if name in op.attributes:
                del op.attributes[name]
        if device is not None:
            self.builder.confine(op, device)

    def call(self, op: Any, is_manual: bool) -> None:
        name, arguments = op.attributes["callee"].value, tuple(map(self.tiling, op.operands))
        if (key := (name, arguments, is_manual)) not in self.callees:
            copy = self.symbols[name].operation.clone(ip=ir.InsertionPoint(self.module.body)).operation
            results = self.function(copy, arguments, (), is_manual)
            copy.attributes["sym_name"] = ir.StringAttr.get(own := f"{name}.split{len(self.callees)}")
            self.callees[key] = own, results
        own, results = self.callees[key]
        op.attributes["callee"] = ir.FlatSymbolRefAttr.get(own)
        for result, tiling in zip(op.results, results, strict=True):
            self.place(result, tiling)

    def control_flow(self, op: Any, declared: list[Tiling], is_manual: bool) -> None:
        """What decides is whole, so all devices take the same way."""
        blocks, choice = [region.blocks[0] for region in op.regions], [Tiling.of([self.uncut])]
        if op.name == "stablehlo.while":
            self.move_operands(op, declared)
            self.block(blocks[0], declared, choice, is_manual)
            self.block(blocks[1], declared, declared, is_manual)
        else:
            self.move_operands(op, choice)
            for block in blocks:
                self.block(block, (), declared, is_manual)
        for result, tiling in zip(op.results, declared, strict=True):
            self.place(result, tiling)

    def cut(self, op: Any, rule: Rule, shapes: list[list[int]], tilings: list[Tiling]) -> None:
        """`shapes` and `tilings` are of its operands, and then of its results as they are declared."""
        count = len(op.operands)
        wanted_terms = tilings[-1].cuts[-1] if tilings[-1].combiner == rule.combiner else self.uncut
        sums = [x for x in range(count) if tilings[x].terms > 1 and tilings[x].combiner == SUM]
        termwise = [x for x in sums if tilings[x].cuts[-1] == wanted_terms]
        termwise = [*range(count)] if termwise and op.name in _LINEAR else termwise[: int(op.name in _BILINEAR)]
        kept_terms = wanted_terms if termwise else self.uncut
        chosen = _choose_cuts(rule, shapes, tilings, count, kept_terms)
        cuts = [[chosen.get(label, self.uncut) for label in labels] for labels in rule.labels]
        terms = Cut.joined([kept_terms, *[cut for label, cut in chosen.items() if label not in rule.labels[-1]]])

        for position in range(count):
            own = terms if position in rule.addends else kept_terms if position in termwise else self.uncut
            op.operands[position] = self.move(op.operands[position], Tiling.of([*cuts[position], own]))
        if op.name in _EXTENTS:
            extents = zip(op.attributes[_EXTENTS[op.name]], _shape(op.operands[0]), strict=True)
            op.attributes[_EXTENTS[op.name]] = ir.DenseI64ArrayAttr.get([min(pair) for pair in extents])
        for result, own_cuts in zip(op.results, cuts[count:], strict=True):
            self.place(result, Tiling.of([*own_cuts, terms], rule.combiner))

        result = op.results[-1] if op.results else None
        if rows := {axis: place for axis, place in rule.addressed.items() if cuts[0][axis].parts > 1}:
            tile = _shape(op.operands[0])
            result = self.serve_own_rows(op, rule, {place: (cuts[0][x], tile[x]) for x, place in rows.items()})
        if op.name == "stablehlo.iota" and cuts[-1][axis := op.attributes["iota_dimension"].value].parts > 1:
            self.finish(result, cuts[-1], lambda x: self.builder.offset(x, axis, cuts[-1][axis]))
        elif terms.parts > 1 and wanted_terms.parts == 1:
            self.finish(
                result, cuts[-1], lambda x: self.builder.all_reduce(x, [self.uncut, *cuts[-1]], terms, rule.combiner)
            )

    def serve_own_rows(self, op: Any, rule: Rule, cuts: dict[int, tuple[Cut, int]]) -> Any:
        """A scatter skips what falls outside its tile by itself. A gather's slices from there must add nothing."""
        is_gather = op.name == "stablehlo.gather"
        with ir.InsertionPoint(op), op.location:
            op.operands[1], inside = self.builder.localise(op.operands[1], rule.index_vector, cuts, clamps=is_gather)
        if is_gather:
            redirect, axes = redirection(op.result), [rule.labels[-1].index(x) for x in rule.labels[1] if x]
            with ir.InsertionPoint.after(op), op.location:
                redirect(term := self.builder.as_term(op.result, inside, axes))
            self.tilings[term] = self.tiling(op.result)
            return term
        return op.result

    def finish(self, result: Any, cuts: list[Cut], write: Callable[[Any], Any]) -> None:
        """The users of an op's result get `write(result)` instead, which is cut so."""
        redirect = redirection(result)
        with ir.InsertionPoint.after(result.owner), result.location:
            redirect(finished := write(result))
        self.tilings[finished] = Tiling.of([*cuts, self.uncut])


def _choose_cuts(
    rule: Rule, shapes: list[list[int]], tilings: list[Tiling], operands: int, terms: Cut
) -> dict[Hashable, Cut]:
    """A cut must divide every dimension of its label, and leave each tile as many devices.

    Results are asked first, except that a table whose rows are cut comes before them.
    """
    extents: dict[Hashable, list[int]] = {}
    for labels, shape in zip(rule.labels, shapes, strict=True):
        for label, n in zip(labels, shape, strict=True):
            extents.setdefault(label, []).append(n)
    chosen: dict[Hashable, Cut] = {}
    tables = [0] if any(tilings[0].counts[axis] > 1 for axis in rule.addressed) else []
    for position in (*tables, *range(operands, len(shapes)), *range(operands)):
        for label, cut in zip(rule.labels[position], tilings[position].cuts):
            if label is None or label in chosen or cut.parts == 1 or any(n % cut.parts for n in extents[label]):
                continue
            if Cut.joined([terms, *chosen.values(), cut]).is_even:
                chosen[label] = cut
    return chosen
