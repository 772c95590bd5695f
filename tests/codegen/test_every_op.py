"""Every op, in every kernel family that accepts it, against the NumPy evaluator.

A setting surrounds ops with what draws them into kernels of one family. The fusion passes say which ops it accepts,
when they are given each alone. All those of one type then share as few kernels as can be.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from jax_keel.codegen import families
from jax_keel.codegen.schedule import schedule
from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, F32, I32
from jax_keel.ir.graph import Graph, collect
from jax_keel.ir.verifier import FUSED, verify
from jax_keel.machine.target import host_target
from jax_keel.passes.attention import chains, fuse_attention
from jax_keel.passes.fusion import fuse, groups, roots, tiny
from jax_keel.passes.select import write_accumulators
from jax_keel.passes.select.dots import arrange_dots
from support.compare import assert_agrees, tolerance_of
from support.evaluator import evaluate
from support.evaluator.bounded import Bounded
from support.evaluator.table import MEANINGS
from support.kernels import run_kernel
from support.op_cases import BY_ROWS, DTYPES, KINDS, Inputs, cases, everywhere, repeat

# Rows end in a part of a vector.
SHAPE, SCORES = (2, 3, 11), (2, 35, 35)


@pytest.fixture(autouse=True)
def fusion_at_any_cost(monkeypatch):
    """What a kernel can hold then decides, and not what pays."""
    limits = {
        chains: ["MAX_OPS"],
        groups: ["MAX_ARRAYS", "MAX_OPS"],
        roots: ["MAX_OPS", "MAX_PARTS", "CUMULATED_CYCLES"],
        tiny: ["MAX_LOOP_INSTRUCTIONS"],
    }
    for module, names in limits.items():
        for name in names:
            monkeypatch.setattr(module, name, 10**6)
    monkeypatch.setattr(roots.Roots, "_is_worth_repeating", lambda *_: True)


# Each of these takes a graph of the ops and gives one value for each of its results, which shows all of that result.


def passed(mask, x):
    """`mask` is true everywhere, which the compiler cannot know. It ties all its readers to one kernel."""
    return ops.select(mask, x, ops.splat_like(0, x))


def in_a_nest(inner, new):
    return [passed(new(BOOL, x.shape, 0, everywhere), x) for x in inner.results]


def before_a_dot(inner, new):
    return [ops.dot_general(x, x, ([2], [1]), ([0], [0])) if x.rank == 3 else x for x in inner.results]


def after_a_dot(inner, new):
    @functools.cache
    def mask(shape):
        x, y = new(F32, (*shape[:2], 24), 0, everywhere), new(F32, (shape[0], 24, shape[2]), 1, everywhere)
        sums = ops.dot_general(x, y, ([2], [1]), ([0], [0]))
        return ops.compare("EQ", sums, ops.splat_like(24, sums))

    return [passed(mask(x.shape), x) if x.rank == 3 else x for x in inner.results]


def in_attention(inner, new):
    """Operands of the scores' shape pass a mask that is made of the scores, which draws their readers in."""
    queries, keys, values = (new(F32, (*SCORES[:2], 8), slot, everywhere) for slot in range(3))
    scores = ops.dot_general(queries, keys, ([2], [2]), ([0], [0]))
    mask, weights = ops.compare("EQ", scores, ops.splat_like(8, scores)), ops.Exponential.of(scores)
    sums = ops.reduce(weights, [2], "add"), ops.dot_general(weights, values, ([2], [1]), ([0], [0]))
    least = ops.Minimum.of(*[ops.reduce(x, range(x.rank), "minimum") for x in sums])
    is_positive = ops.compare("GT", least, ops.splat_like(0, least))
    results = inner.copy_into([], [passed(mask, x) if x.shape == SCORES else x for x in inner.parameters])
    return [passed(ops.broadcast_in_dim(is_positive, x.shape, ()), x) for x in results]


def in_a_loop(inner, new):
    members = max(x.shape[0] for x in inner.results)

    def step(*arguments):
        mask, *operands = arguments[len(inner.results) :]
        return [passed(ops.broadcast_in_dim(mask, x.shape, [0]), x) for x in inner.copy_into([], operands)]

    carries = [ops.splat_like(0, x) for x in inner.results]
    return repeat(2, carries, [new(BOOL, [members], 0, everywhere), *inner.parameters], step).results[1:]


def backwards(random, dtype, shape):
    return np.broadcast_to(np.arange(shape[1])[::-1], shape)


def scatter_rows(new, updates, region):
    targets = [new(*x.type, "target") for x in updates]
    return ops.Scatter([*targets, new(I32, SHAPE[:2], 0, backwards), *updates], None, [region], **BY_ROWS).results


def take_the_right(values):
    return ops.build([(x.dtype, ()) for x in values] * 2, lambda *scalars: scalars[len(values) :])


def before_a_scatter(inner, new):
    return scatter_rows(new, inner.results, take_the_right(inner.results))


def before_a_cumulative(inner, new):
    shown = {}
    for dtype in dict.fromkeys(x.dtype for x in inner.results):
        parts = [x for x in inner.results if x.dtype is dtype]
        running = ops.Cumulative([ops.concatenate(parts, 0)], None, [take_the_right(parts[:1])], dimension=2).result
        shown |= {x: ops.slice_axis(running, 0, n * SHAPE[0], (n + 1) * SHAPE[0]) for n, x in enumerate(parts)}
    return [shown[x] for x in inner.results]


def before_a_sort(inner, new):
    operands = [new(F32, SHAPE, "key"), *inner.results]
    types = [(x.dtype, ()) for x in operands for _ in range(2)]
    comparator = ops.build(types, lambda left, right, *_: ops.compare("LT", left, right))
    return ops.Sort(operands, None, [comparator], dimension=2).results[1:]


def combining(inner, new, shape):
    """Arrays, and a region on them whose first results are the maps of operands from both of its sides."""
    count, scalars = len(inner.results), [*inner.results, *inner.parameters]

    def combine(*both):
        left, right = both[count : len(scalars)], both[len(scalars) + count :]
        return [*inner.copy_into([], [pair[slot % 2] for slot, pair in enumerate(zip(right, left))]), *right]

    arrays = [new(x.dtype, shape, max(slot - count, 0)) for slot, x in enumerate(scalars)]
    return arrays, ops.build([x.type for x in scalars] * 2, combine)


def in_a_reduction(inner, new, shape=SHAPE):
    """Of two steps, since the region is not associative."""
    arrays, region = combining(inner, new, (*shape, 2))
    initials = [ops.constant(1, x.dtype) for x in arrays]
    return ops.reduce_with(arrays, initials, [3], region).results[: len(inner.results)]


def in_a_tiny_reduction(inner, new):
    arrays = Inputs()
    results = in_a_reduction(inner, arrays, (2, 1, 1))
    reduction = collect(arrays.parameters.values(), results)
    operands = [new(*description) for description in arrays.parameters]
    return in_a_loop(collect(operands, reduction.copy_into([], operands)), new)


def in_a_scatter(inner, new):
    return scatter_rows(new, *combining(inner, new, SHAPE))[: len(inner.results)]


def in_a_comparator(inner, new):
    """Row n is ordered by result n plus a random offset, so a wrong value changes the order even if it is monotonic."""
    shape = (len(inner.results), 24)
    operands = [ops.iota(I32, shape, 1), ops.iota(I32, shape, 0), new(F32, shape, "offset")]
    operands += [new(x.dtype, shape, slot) for slot, x in enumerate(inner.parameters)]

    def key(position, row, offset, *arguments):
        chosen = zero = ops.constant(0, F32)
        for number, x in enumerate(inner.copy_into([], arguments)):
            x = ops.Add.of(ops.Real.of(x), ops.Imag.of(x)) if x.dtype.is_complex else x
            chosen = ops.select(ops.compare("EQ", row, ops.index(number)), ops.convert(x, F32), chosen)
        return ops.Add.of(ops.select(ops.IsFinite.of(chosen), chosen, zero), offset)

    types = [(x.dtype, ()) for x in operands for _ in range(2)]
    comparator = ops.build(types, lambda *both: ops.compare("LT", key(*both[::2]), key(*both[1::2])))
    order = ops.Sort(operands, None, [comparator], dimension=1, is_stable=True).result
    return [ops.slice_axis(order, 0, row, row + 1) for row in range(shape[0])]


class Setting(NamedTuple):
    family: str
    surround: Callable
    # It must accept at least these, or it has lost its hold on the family.
    expected: tuple
    # No axes stand for a scalar region, in which the verifier allows only maps and constants.
    shape: tuple = SHAPE
    # In registers each element takes code of its own, so maps get few.
    map_shape: tuple | None = None
    generic: bool = False
    is_batched: bool = False


INLINED = (ops.Map, ops.View, ops.Iota)
IN_NESTS = (*INLINED, ops.Reduce, ops.Contraction, ops.DynamicUpdateSlice)
IN_REGISTERS = (*INLINED, ops.Reduce, ops.Dot, ops.Cumulative, ops.Scatter, ops.Elimination, ops.Control)
SETTINGS = {
    "nest": Setting("nest", in_a_nest, IN_NESTS),
    "generic_nest": Setting("nest", in_a_nest, IN_NESTS, generic=True),
    "prologue": Setting("contraction", before_a_dot, (ops.StridedView, ops.DynamicSlice, ops.Convert), (2, 27, 27)),
    "epilogue": Setting("contraction", after_a_dot, (*groups._EPILOGUE_OPS, ops.Contraction), (2, 27, 27)),
    "attention": Setting("attention", in_attention, (ops.Add, ops.Compare, ops.Convert, ops.Select, ops.Tanh), SCORES),
    "registers": Setting("registers", in_a_loop, IN_REGISTERS, (2, 2, 3), (2, 1, 4)),
    "batched_registers": Setting("registers", in_a_loop, IN_REGISTERS, (67, 2, 2), (67, 1, 1), is_batched=True),
    "scatter": Setting("scatter", before_a_scatter, (*INLINED, ops.Scatter)),
    "cumulative": Setting("cumulative", before_a_cumulative, (*INLINED, ops.Cumulative)),
    "sort": Setting("sort", before_a_sort, (*INLINED, ops.Sort)),
    "nest_region": Setting("nest", in_a_reduction, (ops.Map,), ()),
    "registers_region": Setting("registers", in_a_tiny_reduction, (ops.Map,), ()),
    "scatter_region": Setting("scatter", in_a_scatter, (ops.Map,), ()),
    "sort_region": Setting("sort", in_a_comparator, (ops.Map,), ()),
}


def spread(x, shape):
    """A source or a counter, in the setting's shape."""
    if x.shape and x.shape[0] == shape[0] and (x.rank == 3 or not isinstance(x.producer, ops.Constant)):
        return x
    flat = ops.pad(ops.reshape(x, [x.size]), ops.constant(1, x.dtype), [0], [shape[2] - x.size]) if x.shape else x
    return ops.broadcast_in_dim(flat, shape, [2] * flat.rank)


def program(setting, chosen):
    """The graph, its inputs, and the case that each result shows."""
    new, values, shown = Inputs(), [], []
    for case in chosen:
        shape = setting.map_shape if setting.map_shape and issubclass(case.kind, ops.Map) else setting.shape
        for x in case.build(new, shape).results:
            values.append(spread(x, shape) if shape else x)
            shown.append(case)
    inner = collect(new.parameters.values(), values)
    new = new if setting.shape else Inputs()
    results = setting.surround(inner, new)
    return collect(new.parameters.values(), results), new, shown


def fused(setting, graph):
    if setting.family == "registers":
        return write_accumulators(tiny.fuse_tiny(graph))
    if setting.family == "attention":
        fuse_attention(graph)
    return fuse(write_accumulators(arrange_dots(graph, host_target())), generic=setting.generic)


def kernels_with(setting, graph, case):
    fusions = [op for op in graph.ops if isinstance(op, ops.Fusion) and op.family == setting.family]
    fusions = [op for op in fusions if bool(getattr(op, "batch_axes", ())) == setting.is_batched]
    return [op for op in fusions if case.is_in(op.regions[0])]


def accepts(setting, case):
    if not setting.shape and not issubclass(case.kind, ops.Map):
        return False
    # Only registers hold what is not fusable. Its results need not have the shape that other settings rely on.
    if setting.family != "registers" and not issubclass(case.kind, (*ops.FUSABLE, ops.Constant)):
        return False
    return bool(kernels_with(setting, fused(setting, program(setting, [case])[0]), case))


def run(graph, arrays, kernels, generic):
    """The ops other than these kernels only fetch and carry for them, and are left to the evaluator."""
    values = dict(zip(graph.parameters, arrays, strict=True))
    for op in graph.ops:
        operands = [values[x] for x in op.operands]
        if op in kernels:
            schedule(Graph([], [op]), host_target(), generic=generic)
            found = run_kernel(op.kernel, operands, [x.type for x in op.results])
        else:
            found = [x.value for x in evaluate(Graph(op.operands, [op], op.results), operands)]
        values.update(zip(op.results, found, strict=True))
    return [values[x] for x in graph.results]


def tightened(expected, dtype):
    """The evaluator bounds few complex functions, since branch cuts defeat it. These operands keep clear of them."""
    if not dtype.is_complex:
        return expected
    usual = tolerance_of(dtype.numpy) * (1 + abs(expected.wide))
    return Bounded(expected.value, np.where(expected.errors == np.inf, usual, expected.errors))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SETTINGS)
def test_ops_agree_with_the_evaluator(name, dtype):
    setting = SETTINGS[name]
    chosen = [case for kind in KINDS for case in cases(kind, dtype) if accepts(setting, case)]
    graph, new, shown = program(setting, chosen)
    arrays = new.arrays()
    expected = evaluate(graph, arrays)
    graph = fused(setting, graph)
    verify(graph, FUSED, "fuse")
    homes = {case: kernels_with(setting, graph, case) for case in chosen}
    assert not [case.label for case in chosen if not homes[case]], f"in no {setting.family} kernel"
    found = run(graph, arrays, {kernel for kernels in homes.values() for kernel in kernels}, setting.generic)
    for case, x, y in zip(shown, found, expected, strict=True):
        y = tightened(y, dtype)
        assert (np.isfinite(y.wide) & (y.errors < np.inf)).any(), f"{case.label} has no element that can be checked"
        assert_agrees(x, y.value, error=y.errors, label=case.label)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_draws_in_the_ops_of_its_family(name):
    setting = SETTINGS[name]
    for kind in KINDS:
        # A pack is wanted for its copy, so it is never inlined.
        if issubclass(kind, setting.expected) and kind is not ops.Pack:
            assert any(accepts(setting, case) for dtype in DTYPES for case in cases(kind, dtype)), kind.__name__


def test_every_op_has_a_case_that_some_family_accepts():
    for kind in KINDS:
        assert kind.name in MEANINGS, f"Give {kind.name} its meaning in tests/support/evaluator/."
        listed = [case for dtype in DTYPES for case in cases(kind, dtype)]
        assert listed, f"Add a case for ops.{kind.__name__} to _MAKERS in tests/support/op_cases.py."
        assert any(accepts(setting, case) for case in listed for setting in SETTINGS.values()), (
            f"No kernel family takes the cases of ops.{kind.__name__} in tests/support/op_cases.py."
        )


def test_every_family_has_a_setting():
    # A blank kernel has no code.
    computing = {module.name for module in pkgutil.iter_modules(families.__path__)} - {"blank"}
    assert {setting.family for setting in SETTINGS.values()} == computing, "Add the new family to SETTINGS."
