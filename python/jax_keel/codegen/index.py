"""Symbolic indices: integer sums of atoms with known bounds.

There is no remainder atom. `x % d` is `x - d * (x // d)`, so an index that one reshape takes apart and the next
puts together cancels by plain addition.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax_keel.errors import KeelError

_serials = itertools.count()


class Atom:
    """An integer from `low` to `high`, both included."""

    __slots__ = ("high", "low")

    def __init__(self, low: int, high: int) -> None:
        self.low = low
        self.high = high


class Axis(Atom):
    """One dimension of an iteration space."""

    __slots__ = ("extent", "serial")

    def __init__(self, extent: int) -> None:
        super().__init__(0, extent - 1)
        self.extent = extent
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return f"a{self.serial}<{self.extent}>"


class Quotient(Atom):
    """`dividend // divisor`, of a dividend that is never negative."""

    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Index, divisor: int) -> None:
        if dividend.high >> 63:
            raise KeelError("An index of a fused kernel would not fit 64 bits, which is a bug in Keel.")
        super().__init__(dividend.low // divisor, dividend.high // divisor)
        self.dividend = dividend
        self.divisor = divisor

    def __eq__(self, other: object) -> bool:
        return type(other) is Quotient and self.divisor == other.divisor and self.dividend == other.dividend

    def __hash__(self) -> int:
        return hash(self.dividend) + self.divisor

    def __repr__(self) -> str:
        return f"({self.dividend}) // {self.divisor}"


class Index:
    """`constant + sum(coefficient * atom)`. Immutable. Terms keep the order in which they were added."""

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant
        self._hash: int | None = None

    @property
    def low(self) -> int:
        return self.constant + sum([c * (atom.low if c > 0 else atom.high) for atom, c in self.terms.items()])

    @property
    def high(self) -> int:
        return self.constant + sum([c * (atom.high if c > 0 else atom.low) for atom, c in self.terms.items()])

    def __eq__(self, other: object) -> bool:
        return type(other) is Index and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __repr__(self) -> str:
        return " + ".join([*(f"{c} * {atom}" for atom, c in self.terms.items()), str(self.constant)])

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return combine(((self, 1), (other, 1)))

    def __sub__(self, other: Index | int) -> Index:
        return self + -other if isinstance(other, int) else combine(((self, 1), (other, -1)))

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else combine(((self, factor),))

    def __mod__(self, divisor: int) -> Index:
        return combine(((self, 1), (self // divisor, -divisor)))

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole = {atom: c // divisor for atom, c in self.terms.items() if c % divisor == 0}
        rest = Index({atom: c for atom, c in self.terms.items() if c % divisor}, self.constant)
        shift = rest.low // divisor
        rest -= shift * divisor
        quotient = Index(whole, shift)
        return quotient if rest.high < divisor else quotient + _divide_rest(rest, divisor)

    def stride(self, atom: Atom) -> int:
        return self.terms.get(atom, 0)

    def quotients(self) -> Iterator[Quotient]:
        """Those inside other quotients too."""
        for atom in self.terms:
            if type(atom) is Quotient:
                yield atom
                yield from atom.dividend.quotients()

    def atoms(self) -> set[Atom]:
        """Everything that it depends on, seen through quotients."""
        inside = (atom for quotient in self.quotients() for atom in quotient.dividend.terms)
        return {atom for atom in itertools.chain(self.terms, inside) if type(atom) is not Quotient}


def _divide_rest(rest: Index, divisor: int) -> Index:
    """Divides an index that is never negative, and has no coefficient that the divisor divides."""
    if len(rest.terms) == 1:
        ((atom, coefficient),) = rest.terms.items()
        if type(atom) is Quotient and coefficient == 1:
            return (atom.dividend + rest.constant * atom.divisor) // (atom.divisor * divisor)
    # (g * a + s) // (g * d) = a // d, if 0 <= s < g
    factor = divisor
    for coefficient in sorted(rest.terms.values(), key=abs, reverse=True):
        factor = math.gcd(factor, coefficient)
        if factor == 1:
            break
        small = Index({atom: c for atom, c in rest.terms.items() if c % factor}, rest.constant)
        if small.low // factor == small.high // factor:
            return rest // factor // (divisor // factor)
    return Index({Quotient(rest, divisor): 1})


ZERO = Index({})


def of(atom: Atom) -> Index:
    return Index({}, atom.low) if atom.low == atom.high else Index({atom: 1})


def combine(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """`constant + sum(index * factor)`"""
    terms: dict[Atom, int] = {}
    for index, factor in parts:
        constant += index.constant * factor
        for atom, coefficient in index.terms.items():
            if total := terms.get(atom, 0) + coefficient * factor:
                terms[atom] = total
            else:
                terms.pop(atom, None)
    return Index(terms, constant)


def substitute(index: Index, replacements: Mapping[Atom, Index]) -> Index:
    parts = []
    for atom, coefficient in index.terms.items():
        if type(atom) is Quotient:
            parts.append((substitute(atom.dividend, replacements) // atom.divisor, coefficient))
        else:
            parts.append((replacements.get(atom) or Index({atom: 1}), coefficient))
    return combine(parts, index.constant)


def strides(shape: Sequence[int]) -> list[int]:
    result = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        result[axis - 1] = result[axis] * shape[axis]
    return result


def flatten(position: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major offset of a position."""
    return combine(zip(position, strides(shape), strict=True))


def unflatten(offset: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    position, above = [], ZERO
    for extent, stride in zip(shape, strides(shape), strict=True):
        if extent == 1:
            position.append(ZERO)
        else:
            quotient = offset // stride
            position.append(combine(((quotient, 1), (above, -extent))))
            above = quotient
    return tuple(position)


def group_axes(shape: Sequence[int], groups: Sequence[Sequence[int]]) -> tuple[list[Axis], tuple[Index, ...]]:
    """One flat axis for each group of dimensions, and the position in `shape` at which they stand."""
    axes, position = [Axis(math.prod(shape[x] for x in group)) for group in groups], dict[int, Index]()
    for axis, group in zip(axes, groups, strict=True):
        position.update(zip(group, unflatten(of(axis), [shape[x] for x in group]), strict=True))
    return axes, tuple([position.get(x, ZERO) for x in range(len(shape))])


def reshape(position: Sequence[Index], shape: Sequence[int], to: Sequence[int]) -> tuple[Index, ...]:
    """The position in shape `to` that has the same row-major offset. Axes that both shapes share stay as they are."""
    if shape == to:
        return tuple(position)
    result: list[Index] = []
    start = 0
    while len(result) < len(to):
        first = len(result)
        if to[first] == 1:
            result.append(ZERO)
            continue
        stop, last, have, want = start, first + 1, 1, to[first]
        while have != want:
            if have < want:
                have, stop = have * shape[stop], stop + 1
            else:
                want, last = want * to[last], last + 1
        offset = position[start] if stop == start + 1 else flatten(position[start:stop], shape[start:stop])
        result.extend((offset,) if last == first + 1 else unflatten(offset, to[first:last]))
        start = stop
    return tuple(result)
