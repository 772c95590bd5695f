"""Values, the base of all ops, and graphs with closed regions."""

from __future__ import annotations

import builtins
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, dataclass_transform

from jax_keel.ir.axes import FIXED, Along, Axes, AxisMap, Shape
from jax_keel.ir.dtypes import DType

Type = tuple[DType, Shape]

_HAS_EFFECT = operator.attrgetter("has_effect")


class Frame(NamedTuple):
    """A call in a Python stack. The columns count bytes."""

    file: str
    line: int
    function: str = ""
    column: int = 0
    end_line: int = 0
    end_column: int = 0

    @property
    def is_library(self) -> bool:
        return "/site-packages/" in self.file or "/dist-packages/" in self.file

    @property
    def short_file(self) -> str:
        """A library's from its package on."""
        return self.file.rpartition("-packages/" if self.is_library else "/")[2]


@dataclass(frozen=True)
class Source:
    """Where the user wrote an op, and the `named_scope` path round it."""

    file: str = ""
    line: int = 0
    scope: str = ""
    # The stack without JAX's own frames, innermost first; and the primitive or jitted function that the first called.
    frames: tuple[Frame, ...] = ()
    primitive: str = ""

    @property
    def library(self) -> str:
        """The innermost function, if it is a library's."""
        inner = self.frames[0] if self.frames else None
        return f"{inner.function} at {inner.short_file}:{inner.line}" if inner and inner.is_library else ""

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}" if self.file else "an unknown line"


class Value:
    """A row-major array that is assigned once: result `index` of `producer`, or a parameter of a graph."""

    __slots__ = ("dtype", "index", "producer", "shape", "size")

    def __init__(self, dtype: DType, shape: Shape, producer: Op | None = None, index: int = 0) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)
        self.producer: Op = producer or PARAMETER
        self.index = index

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def type(self) -> Type:
        return self.dtype, self.shape

    def behind(self, *kinds: builtins.type[Op]) -> Value:
        """What it is made from by ops of these kinds alone, going by their first operands."""
        x = self
        while isinstance(x.producer, kinds):
            x = x.producer.operand
        return x

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass_transform(kw_only_default=True, eq_default=False)
class _Declared:
    """Makes the annotations of an op's class its attributes, which mypy checks as it would a dataclass's.

    Real dataclasses would compile a constructor for each class whenever the compiler is imported.
    """

    __slots__ = ("has_effect", "operands", "regions", "results", "source")
    results: list[Value]

    # StableHLO's name without the dialect, where it has the op.
    name: ClassVar[str] = ""
    # Every class that has a name, by it.
    named: ClassVar[dict[str, Any]] = {}
    fields: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[dict[str, Any]] = {}
    # Gives the values of an op's fields, if it has any.
    get_fields: ClassVar[Callable[[Any], Any]]

    def __init_subclass__(cls, name: str = "", kw_only: bool = True) -> None:
        if name:
            cls.name = name
            cls.named.setdefault(name, cls)
        own = [key for key, text in inspect.get_annotations(cls).items() if not text.startswith("ClassVar")]
        cls.fields = (*cls.fields, *own)
        cls.defaults = {key: getattr(cls, key) for key in cls.fields if hasattr(cls, key)}
        if cls.fields:
            cls.get_fields = operator.attrgetter(*cls.fields)


class Op(_Declared, kw_only=False):
    """One operation. A subclass in `ir/ops/` says all that it means. Its attributes are `vars(op)`, and no others."""

    __slots__ = ()
    if TYPE_CHECKING:
        operands: list[Value]
        # Of the results. By default they are inferred.
        types: InitVar[Iterable[Type] | None] = None
        regions: list[Graph] = []
        source: Source | None = None
        # Such an op is never removed, merged or repeated, and keeps its order among its like.
        has_effect: bool = False

    # The attributes that StableHLO writes. None means the fields; other names are properties.
    spelling: ClassVar[tuple[str, ...] | None] = None
    # False for an op that StableHLO lacks.
    is_stablehlo: ClassVar[bool] = True

    def __init__(
        self,
        operands: list[Value],
        types: Iterable[Type] | None = None,
        regions: Sequence[Graph] = (),
        source: Source | None = None,
        has_effect: bool = False,
        **attributes: Any,
    ) -> None:
        if attributes or self.defaults:
            self.__dict__ = self.defaults | attributes  # type: ignore[misc]
        self.operands = list(operands)
        self.regions = list(regions)
        self.source = source
        self.has_effect = has_effect or (bool(regions) and any(region.has_effect for region in regions))
        listed = self.infer() if types is None else types
        self.results = [Value(dtype, shape, self, index) for index, (dtype, shape) in enumerate(listed)]

    @classmethod
    def read(cls, attributes: dict[str, Any], rank: int) -> dict[str, Any]:
        """The op's attributes from StableHLO's, given the rank of its first result."""
        implied = cls.spelling or ()
        return {key: value for key, value in attributes.items() if key in cls.fields or key not in implied}

    def infer(self) -> list[Type]:
        """The results' types. An op that is free to choose them is given them when it is made."""
        return types_of(self.results)

    def is_valid(self) -> bool:
        """What else must hold of the operands, the attributes and the results."""
        return True

    def iteration_space(self) -> tuple[Shape, Axes]:
        """The points at which the op does one step of work, and which of those axes it folds over."""
        return self.results[0].shape, ()

    def axis_map(self) -> AxisMap:
        """By default any element may depend on any other."""
        return self._axis_map(mixed=range(self.result.rank))

    def _axis_map(self, *reads: Sequence[Along], mixed: Iterable[int] = ()) -> AxisMap:
        """Over the result's axes. Operands after the last of `reads` follow none of them."""
        shapes = [x.shape for x in self.operands]
        rest = [[FIXED] * len(shape) for shape in shapes[len(reads) :]]
        return AxisMap(self.results[0].shape, shapes, [*reads, *rest], (), tuple(mixed))

    @property
    def cycles(self) -> float:
        """Rough cycles of arithmetic for one vector of points."""
        return 0.5

    @property
    def flops(self) -> int:
        return 0

    @property
    def operand(self) -> Value:
        return self.operands[0]

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def label(self) -> str:
        """What to call it before a user."""
        return self.name

    def like(self, operands: Sequence[Value], types: Iterable[Type] | None = None, **changes: Any) -> Self:
        """The same op on other operands, by default with the same types. It shares this one's regions."""
        # Most ops are made here, and the constructor's keywords would double the cost.
        twin = object.__new__(type(self))
        if self.fields:
            twin.__dict__ = self.__dict__ | changes  # type: ignore[misc]
        twin.operands, twin.regions, twin.source = list(operands), self.regions.copy(), self.source
        twin.has_effect = self.has_effect or (bool(self.regions) and any([x.has_effect for x in self.regions]))
        if types is None:
            twin.results = [Value(x.dtype, x.shape, twin, index) for index, x in enumerate(self.results)]
        else:
            twin.results = [Value(dtype, shape, twin, index) for index, (dtype, shape) in enumerate(types)]
        return twin

    def __repr__(self) -> str:
        return f"{self.label} at {self.source or Source()}"


class Parameter(Op, name="parameter"):
    """The producer of every parameter, so that a rule can ask any value what made it."""


PARAMETER: Op = Parameter([], ())


class Control(Op):
    """Its regions work on arrays, and are graphs that passes enter. It has an effect if anything in them has."""

    def inputs(self, region: Graph) -> dict[Value, Value]:
        """For each parameter of a region that is the same whenever the region runs: the operand that it is."""
        return dict(zip(region.parameters, self.operands[1:], strict=True))


@dataclass(eq=False)
class Graph:
    """Ops in an order that respects their dependencies. A graph is closed: it reads only its own values."""

    parameters: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    @property
    def has_effect(self) -> bool:
        return any(map(_HAS_EFFECT, self.ops))

    def uses(self) -> Uses:
        return Uses(self)

    def walk(self) -> Iterator[Op]:
        """Every op, those in regions included."""
        pending = [self]
        while pending:
            for op in pending.pop().ops:
                yield op
                pending += op.regions

    def bodies(self) -> list[Graph]:
        """This graph and the regions of all control flow in it, outer before inner."""
        found = [self]
        for graph in found:
            found += [region for op in graph.ops if op.regions and isinstance(op, Control) for region in op.regions]
        return found

    def copy_into(self, ops: list[Op], arguments: Sequence[Value]) -> list[Value]:
        """Appends a copy of this graph, applied to `arguments`, to `ops`, and gives the copy's results."""
        copies = dict(zip(self.parameters, arguments, strict=True))
        for op in self.ops:
            ops.append(clone(op, [copies[operand] for operand in op.operands]))
            copies.update(zip(op.results, ops[-1].results, strict=True))
        return [copies[result] for result in self.results]

    def copy(self) -> Graph:
        graph = Graph([Value(*parameter.type) for parameter in self.parameters])
        graph.results = self.copy_into(graph.ops, graph.parameters)
        return graph


class Uses(dict[Value, list[Op]]):
    """A graph's use lists: the ops that read each value, once for each operand slot. `replace` keeps them right."""

    def __init__(self, graph: Graph) -> None:
        super().__init__({value: [] for value in graph.parameters})
        self.graph, self._returned = graph, set(graph.results)
        for op in graph.ops:
            for operand in op.operands:
                self[operand].append(op)
            for result in op.results:
                self[result] = []

    def is_returned(self, value: Value) -> bool:
        return value in self._returned

    def is_read_once(self, value: Value) -> bool:
        """Whether one operand slot reads it, and it is no result of the graph."""
        return len(self[value]) == 1 and value not in self._returned

    def replace(self, old: Value, new: Value) -> None:
        readers, self[old] = self[old], []
        for op in readers:
            op.operands[op.operands.index(old)] = new
        self.setdefault(new, []).extend(readers)
        if old in self._returned:
            self.graph.results = [new if result is old else result for result in self.graph.results]
            self._returned = set(self.graph.results)


def types_of(values: Iterable[Value]) -> list[Type]:
    return [(x.dtype, x.shape) for x in values]


def clone(op: Op, operands: Sequence[Value]) -> Op:
    """The same op on other operands, with regions of its own."""
    twin = op.like(operands)
    if op.regions:
        twin.regions = [region.copy() for region in op.regions]
    return twin


def collect(parameters: Sequence[Value], results: Sequence[Value]) -> Graph:
    """The graph of the free-standing ops that compute `results` from `parameters`."""
    return Graph(list(parameters), new_ops(results, {PARAMETER}), list(results))


def new_ops(values: Iterable[Value], known: set[Op]) -> list[Op]:
    """The ops behind `values` that are not yet `known`, in dependency order. They become known."""
    ordered: list[Op] = []
    stack = [(value.producer, False) for value in reversed(list(values))]
    while stack:
        op, expanded = stack.pop()
        if expanded:
            ordered.append(op)
        elif op not in known:
            known.add(op)
            stack.append((op, True))
            stack += [(x.producer, False) for x in reversed(op.operands) if x.producer not in known]
    return ordered
