"""Finds the fewest loops over which every index of a nest is a plain sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax_keel.codegen import index as indexing
from jax_keel.codegen.index import ZERO, Atom, Axis, Index


@dataclass
class Axes:
    loops: list[Axis]
    reduced: set[Axis]
    # Each original axis in terms of the loops. Of axes that were merged, the last stands for all and the others are 0.
    bindings: dict[Atom, Index]
    # The indices that were given, in terms of the loops.
    indices: list[Index]

    def _replace(self, replacements: dict[Atom, Index]) -> None:
        self.bindings = {axis: indexing.substitute(index, replacements) for axis, index in self.bindings.items()}
        self.indices = [indexing.substitute(index, replacements) for index in self.indices]

    def _split_once(self) -> bool:
        """a // d, with a = d * high + low, is just high."""
        for index in self.indices:
            for quotient in index.quotients():
                for axis, coefficient in quotient.dividend.terms.items():
                    if type(axis) is not Axis or axis not in self.loops or quotient.divisor % coefficient:
                        continue
                    extent = quotient.divisor // abs(coefficient)
                    if 1 < extent < axis.extent and axis.extent % extent == 0:
                        high, low = Axis(axis.extent // extent), Axis(extent)
                        position = self.loops.index(axis)
                        self.loops[position : position + 1] = high, low
                        if axis in self.reduced:
                            self.reduced |= {high, low}
                        self._replace({axis: Index({high: extent, low: 1})})
                        return True
        return False

    def _merge(self) -> None:
        sums = [*self.indices, *(quotient.dividend for index in self.indices for quotient in index.quotients())]
        runs: list[list[Axis]] = []
        for axis in self.loops:
            outer = runs[-1][-1] if runs else None
            if (
                outer is not None
                and (outer in self.reduced) == (axis in self.reduced)
                and all(index.terms.get(outer, 0) == index.terms.get(axis, 0) * axis.extent for index in sums)
            ):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        replacements: dict[Atom, Index] = {}
        self.loops = []
        for *outers, last in runs:
            merged = last
            for outer in outers:
                merged = Axis(merged.extent * outer.extent)
                replacements |= {outer: ZERO, last: Index({merged: 1})}
            if last in self.reduced:
                self.reduced.add(merged)
            self.loops.append(merged)
        if replacements:
            self._replace(replacements)


def find_axes(axes: Sequence[Axis], reduced: set[Axis], indices: list[Index]) -> Axes:
    found = Axes(list(axes), set(reduced), {axis: Index({axis: 1}) for axis in axes}, indices)
    while found._split_once():
        pass
    found._merge()
    found.reduced.intersection_update(found.loops)
    return found
