"""Chooses a nest's vector axis, its lanes and the axes that are written out, by a count of cycles."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from jax_keel.codegen import isa
from jax_keel.codegen.access import SHUFFLE_SPAN
from jax_keel.codegen.expression import Apply, Fold, Guard, Load, Lookup, Node, walk
from jax_keel.codegen.families.nest.axes import find_axes
from jax_keel.codegen.families.nest.body import Body
from jax_keel.codegen.index import Atom, Axis, Index
from jax_keel.codegen.point import UNROLLED_FOLD
from jax_keel.ir import dtypes, ops
from jax_keel.machine import costs
from jax_keel.machine.target import Target

# Axes up to this extent may be written out, and a loop's body may thereby grow to this many instructions.
SHORT_AXIS = 4
UNROLLED_SIZE = 320
# A body larger than this is not written a second time for the last, partial vector.
TAIL_SIZE = 48
# How large the copies of a body between breaks may be in all, where masks could do instead.
BROKEN_SIZE = 400
MAX_BREAKS = 15
# Below this many cycles in all, wider vectors than the CPU's do not repay their compile time.
HOT_CYCLES = 4000
# From this many, maps as deep as a logarithm get four vectors side by side, which makes them up to twice as fast.
LONG_CHAIN_CYCLES = 200_000
# A body of up to this size is written twice if one chain is this share of it. It is then too long for the CPU to start
# on the next vector while it waits for this one.
SERIAL_SIZE, SERIAL_SHARE = 640, 0.7
# A sum that carries its errors along a row gets a further vector only for this many steps of each.
COMPENSATED_STEPS = 16
# A kernel that a launch runs many times counts as one that is larger by that number over this one.
HOT_REPEATS = 50
# Past this many points, generic code that moves its lanes one by one loses more than a call costs.
GENERIC_POINTS = 4096
# Past that, a fold of this many steps has other generic code: four vectors side by side, and no masks but at the end.
GENERIC_LONG_ROW = 512


@dataclass
class Loops:
    kept: list[Axis]
    reduced: list[Axis]
    bindings: dict[Atom, Index]
    vector: Axis | None = None
    lanes: int = 1
    # These have no loop: the code is written out for each of their places.
    unrolled: list[Axis] = field(default_factory=list)
    # Every vector is masked. Otherwise a last, partial vector has code of its own.
    is_masked: bool = False
    # That code has a mask. Otherwise it has just the lanes that are left.
    masks_tail: bool = False
    # Of generic code: whole vectors have a loop without masks.
    masks_last_only: bool = False
    # Places along the vector axis where a branch changes. No vector straddles one, so the branch is gone.
    breaks: list[int] = field(default_factory=list)
    is_generic: bool = False
    seconds: float = 0.0
    flops: int = 0
    reuses: list[tuple[int, int]] = field(default_factory=list)


@dataclass(slots=True)
class _Access:
    """A load or a store, or another use of an index if `size` is 0."""

    index: Index
    size: int
    times: int
    at_points: bool
    is_store: bool = False
    is_condition: bool = False
    # The axes on which it depends, and those on which it depends in no simple way.
    axes: set[Atom] = field(default_factory=set)
    irregular: set[Atom] = field(default_factory=set)


class _Survey:
    """The work of one point and of one row."""

    def __init__(self, body: Body) -> None:
        self.accesses: list[_Access] = []
        self.loads: list[Load] = []
        self.stages = body.stages
        self.cycles = [0.0, 0.0]
        self.instructions = self.flops = 0
        self.widths: Counter[int] = Counter()
        self.folds = [fold for stage in body.stages for fold, _ in stage.folds]
        # Each branch then has its own share of the instructions, as the pieces of a concatenation have.
        self.is_partitioned = not self.folds and all(type(node) is Guard for node in body.stages[0].values)
        self.accumulators = max(sum(_registers(fold) for fold, _ in stage.folds) for stage in body.stages)
        self.fold_cycles = sum(map(_fold_cycles, self.folds))
        self.cycles[True] += self.fold_cycles
        for at_points, work in zip((True, False), body.work(), strict=True):
            for node, times in work:
                self._add(node, times, at_points)
        for stage in body.stages:
            for at_points, stores in ((True, stage.stores), (False, stage.row_stores)):
                for store in stores:
                    self.accesses.append(_Access(store.address, store.dtype.size, 1, at_points, is_store=True))
                    self.widths[store.dtype.size] += 1
        self.instructions += len(self.accesses) + 2 * len(self.folds)

    def _add(self, node: Node, times: int, at_points: bool) -> None:
        copies = times if times <= UNROLLED_FOLD else 1
        if type(node) is Apply:
            cost = node.op.cycles
            self.cycles[at_points] += cost * times
            self.instructions += math.ceil(cost) * copies
            self.flops += times * at_points * (2 if isinstance(node.op, ops.Fma) else 1)
            dtype = node.op.operands[-1].dtype
            self.widths[4 if dtype.is_float and dtype.size < 4 else dtypes.component(dtype).size] += math.ceil(cost)
        elif type(node) is Load:
            self.loads.append(node)
            self.accesses.append(_Access(node.address, node.dtype.size, times, at_points))
            self.widths[dtypes.component(node.dtype).size] += 1
            self.instructions += copies
        elif type(node) is Fold:
            self.cycles[at_points] += _fold_cycles(node) * node.steps * times
        else:
            for index in node.indices():
                self.accesses.append(_Access(index, 0, times, at_points, is_condition=type(node) is Guard))

    def chain_cycles(self) -> float:
        """Of the longest chain of maps in which each needs the one before."""

        @functools.cache
        def ending_in(node: Node) -> float:
            return max(map(ending_in, node.children()), default=0) + (node.op.cycles if type(node) is Apply else 0)

        return max([ending_in(node) for stage in self.stages for node in stage.values], default=0)

    def element_bytes(self) -> int:
        """The width whose vectors do most of the work. Masks and narrow storage go with whatever else there is."""
        wide = [(count, size) for size, count in self.widths.items() if size >= 4]
        return min(max(wide)[1], 8) if wide else max(self.widths, default=4)


def _is_widened(fold: Fold) -> bool:
    term = fold.inputs[0]
    if type(term) is not Apply or not isinstance(term.op, ops.Convert):
        return False
    return dtypes.component(fold.dtypes[0]) is dtypes.F64 and dtypes.component(term.op.operands[0].dtype).size < 8


def _registers(fold: Fold) -> int:
    """Those that the accumulators take for each vector of terms. Between runs, the sum can wait on the stack."""
    count = 1 if fold.held.run_type else len(fold.dtypes) * (1 + _is_widened(fold))
    return count * (1 + fold.dtypes[0].is_complex)


def _carries_errors(fold: Fold) -> bool:
    """Whether it does so at every step."""
    return fold.held.is_compensated and not fold.held.run_type


def _fold_cycles(fold: Fold) -> float:
    if fold.region is not None:
        return 1.0 + len(fold.region.ops) / 2
    return 3.5 if _carries_errors(fold) else 1.0


def _note_dependencies(access: _Access, bindings: dict[Atom, Index]) -> None:
    for quotient in access.index.quotients():
        access.irregular.update(quotient.dividend.terms)
    access.axes = access.index.atoms()
    for lookup in [atom for atom in access.axes if type(atom) is Lookup]:
        for node, _ in walk([lookup.node]):
            for index in node.indices():
                for atom in index.atoms():
                    access.irregular.update(bindings[atom].terms if atom in bindings else ())
    access.axes |= access.irregular


def choose_loops(body: Body, target: Target, generic: bool, repeats: float = 1) -> Loops:
    survey = _Survey(body)
    axes = find_axes(body.axes, body.reduced, [access.index for access in survey.accesses])
    for access, index in zip(survey.accesses, axes.indices, strict=True):
        access.index = index
        _note_dependencies(access, axes.bindings)
    kept = [axis for axis in axes.loops if axis not in axes.reduced]
    loops = Loops(kept, [axis for axis in axes.loops if axis in axes.reduced], axes.bindings)
    lanes = target.lanes(survey.element_bytes())
    is_ordered = any(fold.held.is_ordered for fold in survey.folds)
    candidates: list[Axis | None] = [*reversed(kept if is_ordered else axes.loops)]
    if generic:
        # Generic code takes the last axis that is not short, so that few shapes need another.
        only = min(candidates, key=_is_short, default=None)
        generic = loops.is_generic = body.size <= GENERIC_POINTS or _fills_masked_vectors(survey, only, lanes, target)
    candidates = [only] if generic else [*candidates, None]
    options = []
    for vector in candidates:
        unrolled = [] if generic else _unrolled(survey, loops, axes.loops, vector)
        options.append((_cycles(survey, loops, vector, unrolled, lanes, target, generic), vector, unrolled))
    cycles, loops.vector, loops.unrolled = min(options, key=lambda option: option[0])
    if loops.vector:
        _choose_lanes(survey, loops, lanes, cycles * max(repeats / HOT_REPEATS, 1), target, generic)
    moved = sum(min(x.size, body.size) * x.dtype.size for x in (*body.region.parameters, *body.region.results))
    loops.seconds = costs.seconds(cycles, streamed=moved)
    loops.flops = (survey.flops + len(survey.folds)) * body.size
    loops.reuses = body.reuses(survey.loads)
    return loops


def _is_short(axis: Axis | None) -> bool:
    return axis is None or axis.extent < SHORT_AXIS


def _fills_masked_vectors(survey: _Survey, vector: Axis | None, lanes: int, target: Target) -> bool:
    if not vector or vector.extent < 4 * lanes or not _has_masks(survey, target):
        return False
    return not any(load.dtype.is_complex for load in survey.loads) and not any(
        vector in access.irregular or access.index.stride(vector) not in (0, 1) or access.is_condition
        for access in survey.accesses
    )


def _unrolled(survey: _Survey, loops: Loops, order: list[Axis], vector: Axis | None) -> list[Axis]:
    """Short axes that decide a branch or lie within the vector axis, and the last steps of a short fold."""
    chosen: list[Axis] = []
    size = survey.instructions
    deciding = {axis for access in survey.accesses if access.is_condition for axis in access.axes}
    deciding.update(axis for access in survey.accesses for q in access.index.quotients() for axis in q.dividend.terms)
    within = order[order.index(vector) + 1 :] if vector else []
    for axis in reversed(loops.kept):
        if axis is vector or axis.extent > SHORT_AXIS:
            continue
        # Rows side by side share the loads that do not depend on them, and keep several sums in flight.
        shares = loops.reduced and any(axis not in a.axes and a.at_points and a.size for a in survey.accesses)
        rows = math.prod([other.extent for other in chosen]) * axis.extent
        if (axis in within or axis in deciding or shares) and size * axis.extent <= UNROLLED_SIZE and rows <= 12:
            chosen.append(axis)
            size *= axis.extent
    for axis in reversed(loops.reduced):
        if axis is vector or axis.extent > (SHORT_AXIS if vector in loops.reduced else 16):
            break
        if size * axis.extent > UNROLLED_SIZE // 2:
            break
        chosen.append(axis)
        size *= axis.extent
    return [axis for axis in order if axis in chosen]


def _has_masks(survey: _Survey, target: Target) -> bool:
    is_narrow = any(0 < access.size < 4 for access in survey.accesses)
    return target.cheap_masks or (isa.has(target, "mask_words") and target.vector_bytes >= 32 and not is_narrow)


def _breaks(survey: _Survey, vector: Axis, unrolled: list[Axis], lanes: int, target: Target) -> list[int]:
    """Where the branches along an axis change, if they depend on no other loop and the copies stay small."""
    found = set()
    for access in survey.accesses:
        if access.is_condition and vector in access.axes:
            index = access.index
            if vector not in index.terms or not set(index.terms) <= {vector, *unrolled}:
                return []
            slope, starts = index.terms[vector], {index.constant}
            for axis in unrolled:
                starts = {start + at * index.stride(axis) for start in starts for at in range(axis.extent)}
            found.update([-(start // slope) if slope > 0 else start // -slope + 1 for start in starts])
    breaks = sorted([place for place in found if 0 < place < vector.extent])
    is_large = survey.instructions * (2 if survey.is_partitioned else len(breaks) + 2) > BROKEN_SIZE
    has_other_way = _has_masks(survey, target) or all(place % lanes == 0 for place in breaks)
    return [] if len(breaks) > MAX_BREAKS or (is_large and has_other_way) else breaks


def _access_cycles(access: _Access, vector: Axis | None, unrolled: list[Axis], lanes: float, target: Target) -> float:
    if vector not in access.axes:
        # An index that is read must be clamped, and a quotient takes a product.
        return 2.0 if access.irregular else 0.5
    if not access.size:
        return 8.0 if vector in access.irregular else 2.0
    stride = abs(access.index.terms.get(vector, 0))
    if vector not in access.irregular:
        if stride == 1:
            return 1.0 if access.is_store else 0.5
        is_interleaved = target.cheap_masks or any(abs(access.index.terms.get(axis, 0)) == 1 for axis in unrolled)
        if stride <= SHUFFLE_SPAN and (is_interleaved or not access.is_store):
            return 1.0 + stride
    return lanes * (2.0 if access.is_store or vector in access.irregular else 1.25)


def _cycles(
    survey: _Survey, loops: Loops, vector: Axis | None, unrolled: list[Axis], lanes: int, target: Target, generic: bool
) -> float:
    # How often the loops down to each axis run. An access is hoisted to the innermost loop that it depends on.
    runs: dict[Atom, int] = {}
    count, vectors = 1, 1
    breaks = _breaks(survey, vector, unrolled, lanes, target) if vector and not generic else []
    if vector:
        vectors = sum([-((start - stop) // lanes) for start, stop in itertools.pairwise([0, *breaks, vector.extent])])
    for axis in (*loops.kept, *loops.reduced):
        if axis not in unrolled:
            count *= vectors if axis is vector else axis.extent
            runs[axis] = count
    points = count * math.prod([axis.extent for axis in unrolled])
    rows = math.prod([vectors if axis is vector else axis.extent for axis in loops.kept])
    cycles = points * survey.cycles[True] + rows * survey.cycles[False] + sum(runs.values())
    if vector in loops.reduced:
        cycles += rows * survey.fold_cycles * 3 * math.log2(min(lanes, vector.extent))
    # Where lanes may disagree at a branch, both arms run, and load under masks.
    diverges = not breaks and any(access.is_condition and vector in access.axes for access in survey.accesses)
    used = vector.extent / vectors if vector and not generic else lanes
    for access in survey.accesses:
        if breaks and access.is_condition and vector in access.axes:
            continue
        repeats = max([runs.get(axis, 1) for axis in access.axes], default=1)
        repeats *= math.prod([axis.extent for axis in unrolled if axis in access.axes])
        each = _access_cycles(access, vector, unrolled, used, target)
        cycles += repeats * access.times * each * (4 if diverges and each > 2 and not target.cheap_masks else 1)
        if access.size and vector in access.axes and access.at_points and loops.reduced and vector in loops.kept:
            # A column sweep uses only part of each cache line that it fetches.
            cycles += repeats * 0.25
    return cycles


def _choose_lanes(survey: _Survey, loops: Loops, lanes: int, cycles: float, target: Target, generic: bool) -> None:
    assert loops.vector
    if generic:
        loops.lanes, loops.is_masked = lanes * _generic_width(survey, loops, target), True
        loops.masks_last_only = loops.lanes > lanes
        return
    extent = loops.vector.extent
    loops.breaks = _breaks(survey, loops.vector, loops.unrolled, lanes, target)
    width = 1
    if not any(access.is_condition and loops.vector in access.axes for access in survey.accesses):
        width = max(_hot_width(survey, loops, lanes, cycles, target), _serial_width(survey, loops, lanes, cycles))
    loops.lanes = min(lanes * width, 1 << (extent - 1).bit_length())
    has_tail = extent > loops.lanes and extent % loops.lanes > 0 and not loops.breaks
    is_large = _body_size(survey, loops) > TAIL_SIZE
    loops.is_masked = has_tail and is_large and _is_dense(survey, loops.vector) and _has_masks(survey, target)
    loops.masks_tail = target.cheap_masks and not loops.breaks and not _moves_single_lanes(survey, loops.vector)


def _body_size(survey: _Survey, loops: Loops) -> int:
    return survey.instructions * math.prod([axis.extent for axis in loops.unrolled])


def _is_dense(survey: _Survey, vector: Axis) -> bool:
    moves = [access for access in survey.accesses if access.size]
    return all(vector not in access.irregular and abs(access.index.terms.get(vector, 0)) <= 1 for access in moves)


def _moves_single_lanes(survey: _Survey, vector: Axis) -> bool:
    moves = [access for access in survey.accesses if access.size]
    return any(vector in x.irregular or abs(x.index.terms.get(vector, 0)) > SHUFFLE_SPAN for x in moves)


def _generic_width(survey: _Survey, loops: Loops, target: Target) -> int:
    """How many vectors go side by side in generic code: four in a light fold of long rows."""
    assert loops.vector
    points = math.prod([axis.extent for axis in (*loops.kept, *loops.reduced)])
    is_long = loops.vector in loops.reduced and loops.vector.extent >= GENERIC_LONG_ROW and points >= GENERIC_POINTS
    is_light = 4 * survey.accumulators <= target.vector_registers // 2 and survey.instructions <= TAIL_SIZE
    return 4 if is_long and is_light else 1


def _hot_width(survey: _Survey, loops: Loops, lanes: int, cycles: float, target: Target) -> int:
    """How many go side by side in a hot loop, to hide the latency of a fold's steps or of a long chain of maps."""
    assert loops.vector
    vector, extent = loops.vector, loops.vector.extent
    is_long_chain = cycles > LONG_CHAIN_CYCLES and survey.cycles[True] >= ops.Log.float_cycles
    # The sweeps of short rows wait for each other, which costs more than moving their lanes one by one.
    waits = is_long_chain and len(survey.folds) > 1 and vector in loops.kept
    is_regular = _is_dense(survey, vector) or (waits and not any(vector in x.irregular for x in survey.accesses))
    if cycles <= HOT_CYCLES or not is_regular:
        return 1
    rows = math.prod([axis.extent for axis in loops.unrolled if axis in loops.kept])
    most = (8 if vector in loops.kept else 4) if loops.reduced else 4 if is_long_chain else 2
    if vector in loops.reduced and any(map(_carries_errors, survey.folds)):
        # Its steps have enough work to overlap, and each further vector is as much work again at the row's end.
        most = min(most, extent // (COMPENSATED_STEPS * lanes))
    width = 1
    while (
        2 * width <= most
        and 2 * width * lanes <= extent
        and 2 * width * _body_size(survey, loops) <= UNROLLED_SIZE
        and 2 * width * rows * survey.accumulators <= target.vector_registers // 2
        and (extent % (2 * width * lanes) == 0 or extent >= 8 * width * lanes)
    ):
        width *= 2
    return width


def _serial_width(survey: _Survey, loops: Loops, lanes: int, cycles: float) -> int:
    """Two go side by side in a costly loop of maps that is mostly one chain, though the body is large."""
    assert loops.vector
    is_costly = not loops.reduced and cycles > LONG_CHAIN_CYCLES and loops.vector.extent >= 16 * lanes
    if not is_costly or _body_size(survey, loops) > SERIAL_SIZE:
        return 1
    return 2 if survey.chain_cycles() > max(SERIAL_SHARE * survey.cycles[True], UNROLLED_SIZE / 4) else 1
