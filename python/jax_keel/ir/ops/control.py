"""Control flow, calls of functions, and barriers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jax_keel.ir.dtypes import BOOL, I32
from jax_keel.ir.graph import Control, Graph, Op, Type, Value, collect, types_of


class While(Control, name="while"):
    """The operands are the carries, then invariants. Both regions take all; the body and the op give the carries."""

    # If it is known, the condition need not run.
    trip_count: int | None = None
    # The condition is an "or" of a mask, and a trip changes nothing where that is false. Members of a batch may then
    # stop at different times, if they are also shown to be independent.
    is_lane_wise: bool = False
    # The loop of `sink`: a trip writes the carries only once it can no longer fail.
    atomic: bool = False
    spelling = ()

    @property
    def condition(self) -> Graph:
        return self.regions[0]

    @property
    def body(self) -> Graph:
        return self.regions[1]

    def inputs(self, region: Graph) -> dict[Value, Value]:
        count = len(self.results)
        return dict(zip(region.parameters[count:], self.operands[count:], strict=True))

    @property
    def invariants(self) -> dict[Value, Value]:
        """What each of the body's invariant parameters is outside."""
        return self.inputs(self.body)

    def trips_or(self, guess: float) -> float:
        return guess if self.trip_count is None else self.trip_count

    def infer(self) -> list[Type]:
        return types_of(self.body.results)

    def is_valid(self) -> bool:
        given = types_of(self.operands)
        takes = given == types_of(self.condition.parameters) == types_of(self.body.parameters)
        return takes and types_of(self.condition.results) == [(BOOL, ())] and given[: len(self.results)] == self.infer()

    @property
    def flops(self) -> int:
        """A loop of unknown length counts once."""
        return max(map(flops_of, self.regions)) * (1 if self.trip_count is None else self.trip_count)


class Case(Control, name="case"):
    """The operands are the index, then what every branch takes. An index that is out of range takes the last."""

    def infer(self) -> list[Type]:
        return types_of(self.regions[0].results)

    def is_valid(self) -> bool:
        return self.operand.type == (I32, ()) and all(calls(self, x, self.operands[1:]) for x in self.regions)

    @property
    def flops(self) -> int:
        return max(map(flops_of, self.regions))


class Parallel(Control, name="parallel"):
    """Runs its region for each of `count` blocks, side by side. The region takes the block's number, then the operands.

    The blocks' results lie one after the other along `axes`. The last block's ends where the whole does, and counts
    only beyond the one before. A result without an axis is the first block's.
    """

    count: int
    axes: tuple[int | None, ...]
    # All blocks reach the same calls of Python and of `GATHER_BLOCKS`, in the same order. Each is made once for all.
    is_lockstep: bool = False
    is_stablehlo = False

    @property
    def body(self) -> Graph:
        return self.regions[0]

    def inputs(self, region: Graph) -> dict[Value, Value]:
        return dict(zip(region.parameters[1:], self.operands, strict=True))

    def is_valid(self) -> bool:
        for whole, part, axis in zip(self.results, self.body.results, self.axes, strict=True):
            shape = list(part.shape)
            if axis is not None and (self.count - 1) * shape[axis] < whole.shape[axis] <= self.count * shape[axis]:
                shape[axis] = whole.shape[axis]
            elif axis is not None:
                return False
            if whole.type != (part.dtype, tuple(shape)):
                return False
        takes = types_of(self.body.parameters) == [(I32, ()), *types_of(self.operands)]
        return takes and (self.is_lockstep or not self.has_effect)

    @property
    def flops(self) -> int:
        return self.count * flops_of(self.body)


# The handler that gives each block of a `Parallel` the operands of all, stacked along a new first axis.
GATHER_BLOCKS = "keel_gather_blocks"


class If(Control, name="if"):
    """Like a `Case` whose index is a bool, and whose first branch is for true."""


class Call(Op, name="call"):
    """All calls of one function share its graph, which is therefore no region."""

    callee: Graph
    function_name: str

    def is_valid(self) -> bool:
        return calls(self, self.callee, self.operands)


class Barrier(Op, name="optimization_barrier"):
    """Each result is the operand at its position, and none is read until all have been computed.

    No rewrite or loop nest reaches across it. Once the ops are in order it has no operands left, and only ends streams.
    """

    def infer(self) -> list[Type]:
        return types_of(self.operands)


def calls(op: Op, region: Graph, arguments: Sequence[Value]) -> bool:
    """Whether the region takes these arguments and gives the op's results."""
    return (types_of(region.parameters), types_of(region.results)) == (types_of(arguments), types_of(op.results))


def flops_of(graph: Graph) -> int:
    return sum([op.flops for op in graph.ops])


def build(types: Sequence[Type], function: Callable[..., Value | Sequence[Value]]) -> Graph:
    """The graph of what `function` makes of parameters of these types."""
    parameters = [Value(dtype, shape) for dtype, shape in types]
    results = function(*parameters)
    return collect(parameters, [results] if isinstance(results, Value) else results)
