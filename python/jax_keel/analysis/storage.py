"""How a dot's operand lies in memory, seen through its views and through the maps that widen narrow weights.

(q.reshape(groups, 32, n).astype(float32) * scales[:, None]).reshape(k, n)    is stored as `q` and `scales`
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, DType
from jax_keel.ir.graph import PARAMETER, Op, Value

# The most ops that unpack, widen and scale an element.
MOST_OPS = 32
# The most elements that share a stored one, as sixteen of two bits share an int32.
MOST_PACKED = 16
# A map on less than this part of the elements prepares scales or zero points. It is computed beforehand.
_SMALL_PART = 8


class Storage(NamedTuple):
    # The operand's axis along which memory runs, if there is one.
    minor: int | None
    nbytes: int
    # The ops that widen it. A kernel applies them to what it loads, so that the wide array never exists.
    widening: frozenset[Op] = frozenset()
    # A map makes it, which widens nothing.
    is_computed: bool = False


def storage(x: Value) -> Storage:
    source = x
    while _is_plain_view(source.producer):
        source = source.producer.operand
    maker = source.producer
    if isinstance(maker, (ops.Map, ops.Concatenate)):
        found = _Trace(x, source.size // _SMALL_PART)
        if found.is_widening(x):
            return Storage(found.minor, found.nbytes, frozenset(found.ops))
    if isinstance(maker, ops.Convert) and maker.operand.nbytes < source.nbytes:
        found = _Trace(x, 0, maker.operand)
        return Storage(found.minor, found.nbytes, frozenset(found.ops))
    found = _Trace(x, 0, source)
    is_computed = isinstance(maker, (ops.Map, ops.View, ops.Iota)) and not isinstance(maker, ops.Pack)
    return Storage(found.minor, found.nbytes, is_computed=is_computed)


def integer_type(x: Value) -> DType:
    """That of the integers which were converted to make `x`, if they have its low 32 bits. A sum needs no others."""
    x = x.behind(ops.StridedView, ops.DynamicSlice)
    if x.dtype.is_integer and x.dtype.bits == 32 and isinstance(x.producer, ops.Convert):
        source = x.producer.operand.dtype
        return source if source is BOOL or (source.is_integer and source.bits < 32) else x.dtype
    return x.dtype


def _is_plain_view(op: Op) -> bool:
    return isinstance(op, (ops.StridedView, ops.DynamicSlice)) and not isinstance(op, (ops.Windows, ops.Pack))


def last_axis(x: Value) -> int | None:
    """The one along which neighbours in memory lie. A single element has none."""
    return max((axis for axis, extent in enumerate(x.shape) if extent > 1), default=None)


class _Trace:
    """Follows a value back through plain views, and through cheap maps of more than `small` elements, up to `stop`."""

    def __init__(self, x: Value, small: int, stop: Value | None = None) -> None:
        self.small, self.stop = small, stop
        self.ops: set[Op] = set()
        # For each value on the way: its minor axis, and how many elements are stored for it.
        self.seen: dict[Value, tuple[int | None, int]] = {}
        # The stored arrays, each with the bytes that are read of it.
        self.leaves: dict[Value, int] = {}
        self.minor, self.elements = self._follow(x, x.size)

    @property
    def nbytes(self) -> int:
        return sum(self.leaves.values())

    def is_widening(self, wide: Value) -> bool:
        """Whether it starts from one large array that is in memory anyway, and from fewer bytes than it makes."""
        maker = max(self.leaves, key=lambda leaf: leaf.size).producer
        is_stored = maker is PARAMETER or isinstance(maker, ops.Constant)
        return is_stored and self.nbytes < wide.nbytes and MOST_PACKED * self.elements >= wide.size

    def _follow(self, x: Value, most: int) -> tuple[int | None, int]:
        """At `most` so many elements of `x` are read."""
        if x in self.seen:
            return self.seen[x]
        op, most = x.producer, min(most, x.size)
        is_map = isinstance(op, (ops.Concatenate, ops.Divide)) or (isinstance(op, ops.Map) and op.is_cheap)
        if x is self.stop or len(self.ops) >= MOST_OPS or not (_is_plain_view(op) or (is_map and x.size > self.small)):
            self.leaves[x] = most * x.dtype.size
            found = last_axis(x), most
        elif is_map:
            self.ops.add(op)
            found = max([self._follow(operand, most) for operand in op.operands], key=lambda pair: pair[1])
        else:
            self.ops.add(op)
            minor, elements = self._follow(op.operand, most)
            found = None if minor is None else _moved(op, minor), elements
        self.seen[x] = found
        return found


def _moved(view: Op, minor: int) -> int | None:
    """The axis of a view's result whose step is one along this axis of its operand."""
    shape = view.result.shape
    if isinstance(view, ops.Reshape):
        step = math.prod(view.operand.shape[minor + 1 :])
        return next((axis for axis in reversed(range(len(shape))) if math.prod(shape[axis:]) > step), None)
    terms = view.axis_map().reads[0][minor].terms
    return next((axis for axis, stride in terms if stride == 1 and shape[axis] > 1), None)
