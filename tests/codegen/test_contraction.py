"""Register tiles give NumPy's products for every layout, tail and fused neighbour, and stay inside their buffers."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jax_keel.codegen import isa
from jax_keel.codegen.families import contraction
from jax_keel.codegen.families.contraction import blocks, problem, tiling, weights
from jax_keel.codegen.families.contraction.blocks import Blocks
from jax_keel.codegen.families.contraction.micro import Tile
from jax_keel.codegen.isa import x86
from jax_keel.codegen.lowering import Lowering
from jax_keel.codegen.types import F32, I32, U32
from jax_keel.driver import builds
from jax_keel.ir import dtypes, ops
from jax_keel.ir.editing import take_over
from jax_keel.ir.graph import types_of
from jax_keel.machine import splitting
from jax_keel.machine import target as targets
from jax_keel.passes.select import write_accumulators
from support.kernels import Guarded, run_kernel
from support.stock import assert_same_bits

HOST = targets.host_target()
WIDE = dataclasses.replace(HOST, vector_bytes=64, vector_registers=32, cheap_masks=True)
NARROW = dataclasses.replace(HOST, vector_bytes=16, vector_registers=32)
MEDIUM = dataclasses.replace(HOST, vector_bytes=32, vector_registers=16)
# Blocks are so small that modest arrays have many.
CRAMPED = dataclasses.replace(HOST, l1_bytes=1 << 10, l2_bytes=8 << 10)


def integers(*shape, dtype=np.float32):
    """Sums of their products are exact, in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def fusion_of(function, arrays):
    region = ops.build([(dtypes.from_numpy(array.dtype), array.shape) for array in arrays], function)
    roots = [position for position, op in enumerate(region.ops) if op.name == "dot_general"]
    dot = region.ops[roots[0]]
    region.ops[roots[0]] = take_over(dot, ops.Contraction(dot.operands, (), **vars(dot)))
    return ops.Fusion(region.parameters, types_of(region.results), [write_accumulators(region)], roots=roots)


def every_way(fusion, target):
    """A kernel for each way to pose the dot and to read its operands, whatever the model thinks of it."""
    region = fusion.regions[0]
    dot = region.ops[fusion.roots[0]]
    for posed in problem.pose(dot, Lowering(region), target):
        options = sorted(
            tiling.tilings(posed, target, np.inf), key=lambda option: -option.depth * option.rows * option.columns
        )
        for option in {option.right: option for option in options}.values():
            yield Blocks(option, region, dot, target).kernel()


def check(function, arrays, *expected, target=HOST, exhaustive=False):
    fusion = fusion_of(function, arrays)
    for kernel in [contraction.schedule(fusion, target), *(every_way(fusion, target) if exhaustive else ())]:
        actual = run_kernel(kernel, arrays, [result.type for result in fusion.results], target)
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def matmul(x, y, dtype=None):
    return ops.dot_general(x, y, ([1], [0]), dtype=dtype)


def permuted(value, permutation):
    dot = value.producer
    shape = [value.shape[axis] for axis in permutation]
    return ops.Contraction(dot.operands, [(value.dtype, tuple(shape))], **vars(dot), permutation=permutation).result


SHAPES = [
    (1, 70, 33),
    (2, 5, 9),
    (7, 1, 17),
    (13, 37, 3),
    (16, 96, 64),
    (50, 300, 41),
    (131, 1100, 150),
    (3, 1003, 701),
]


@pytest.mark.parametrize("target", [HOST, WIDE, NARROW], ids=["host", "wide", "narrow"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_products_of_awkward_shapes(rows, depth, columns, dtype, target):
    x, y = integers(rows, depth, dtype=dtype), integers(depth, columns, dtype=dtype)
    check(matmul, [x, y], x @ y, target=target)


@pytest.mark.parametrize("target", [CRAMPED, WIDE], ids=["cramped", "wide"])
@pytest.mark.parametrize("axes", [(1, 0), (0, 0), (1, 1), (0, 1)])
def test_transposed_operands_in_every_way(axes, target):
    x, y = integers(53, 275), integers(275, 75)
    arrays = [x if axes[0] else x.T.copy(), y.T.copy() if axes[1] else y]
    check(lambda x, y: ops.dot_general(x, y, ([axes[0]], [axes[1]])), arrays, x @ y, target=target, exhaustive=True)


@pytest.mark.parametrize("target", [CRAMPED, WIDE], ids=["cramped", "wide"])
@pytest.mark.parametrize(("axes", "depth"), [((1, 0), 276), ((0, 1), 276), ((1, 1), 274)])
def test_runs_of_steps_where_the_depth_is_whole_runs(axes, depth, target, monkeypatch):
    monkeypatch.setattr(blocks, "RUN_CYCLES", 0)
    x, y = integers(52, depth), integers(depth, 75)
    arrays = [x if axes[0] else x.T.copy(), y.T.copy() if axes[1] else y]
    check(lambda x, y: ops.dot_general(x, y, ([axes[0]], [axes[1]])), arrays, x @ y, target=target, exhaustive=True)


@pytest.mark.parametrize("permutation", [(0, 1, 2, 3), (0, 2, 1, 3), (3, 0, 1, 2), (2, 3, 1, 0)])
def test_batches_with_a_permuted_result(permutation):
    x, y = integers(2, 19, 3, 24), integers(2, 24, 3, 21)
    expected = np.einsum("bqhk,bkhd->bhqd", x, y).transpose(permutation)

    def function(x, y):
        return permuted(ops.dot_general(x, y, ([3], [1]), ([0, 2], [0, 2])), permutation)

    check(function, [x, y], expected, exhaustive=True)


@pytest.mark.parametrize(("channels", "stride"), [(3, 1), (32, 2), (4, 1)])
def test_windows_are_operands(channels, stride, monkeypatch):
    monkeypatch.setattr(blocks, "RUN_CYCLES", 0)
    x, kernel = integers(2, 11, 12, channels), integers(3, 3, channels, 20)
    patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::stride, ::stride]
    y = np.einsum("nhwcij,ijco->nhwo", patches, kernel[::-1])

    def windows(x):
        return ops.windows(x, (1, 2), (3, 3), (stride, stride), (1, 1))

    def forward(x, kernel):
        return ops.dot_general(windows(x), ops.reverse(kernel, [0]), ([4, 5, 3], [0, 1, 2]))

    def filter_gradient(x, y):
        return permuted(ops.dot_general(windows(x), y, ([0, 1, 2], [0, 1, 2])), (1, 2, 0, 3))

    check(forward, [x, kernel], y, exhaustive=True)
    check(filter_gradient, [x, y], np.einsum("nhwcij,nhwo->ijco", patches, y), exhaustive=True)


@pytest.mark.parametrize("axes", [(1, 0), (0, 1)])
def test_maps_pads_and_concatenations_are_applied_while_packing(axes):
    x, y = integers(37, 37), integers(30, 30)

    def function(x, y):
        wider = ops.pad(ops.concatenate([y, y], 0), ops.constant(2, y.dtype), (-24, 3), (1, 4))
        return ops.dot_general(ops.Abs.of(x), wider, ([axes[0]], [axes[1]]))

    wider = np.pad(np.concatenate([y, y])[24:], ((0, 1), (3, 4)), constant_values=2)
    check(function, [x, y], np.tensordot(abs(x), wider, axes), exhaustive=True)


def test_gathered_rows_and_dynamic_slices_are_operands():
    table, stack = integers(40, 24), integers(3, 24, 35)
    rows, layer = np.array([5, 39, 77, -1, 0, 5, 8, 9, 30], np.int32), np.array(2, np.int32)

    def function(table, rows, stack, layer):
        numbers = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0], "index_vector_dim": 1}
        weights = ops.dynamic_slice(stack, [layer, ops.index(0), ops.index(0)], (1, 24, 35))
        return matmul(ops.gather(table, rows, slice_sizes=(1, 24), **numbers), ops.reshape(weights, (24, 35)))

    check(function, [table, rows, stack, layer], table[rows.clip(0, 39)] @ stack[2], exhaustive=True)


def layer(x, y, bias, skip):
    total = ops.Add.of(matmul(x, y), ops.broadcast_in_dim(bias, skip.shape, [1]))
    return ops.reshape(ops.Maximum.of(total, skip), [skip.size]), ops.compare("GT", total, skip)


@pytest.mark.parametrize("target", [HOST, WIDE, CRAMPED], ids=["host", "wide", "cramped"])
@pytest.mark.parametrize("depth", [20, 1030])
def test_an_epilogue_gives_several_results(depth, target):
    x, y, bias, skip = arrays = [integers(45, depth), integers(depth, 43), integers(43), integers(45, 43)]
    total = x @ y + bias
    check(layer, arrays, np.maximum(total, skip).ravel(), total > skip, target=target, exhaustive=True)


@pytest.mark.parametrize("depth", [20, 1030])
def test_a_product_is_added_to_an_array(depth):
    x, y, skip = arrays = [integers(45, depth), integers(depth, 43), integers(45, 43)]
    check(lambda x, y, skip: ops.Add.of(skip, matmul(x, y)), arrays, x @ y + skip, exhaustive=True)


def test_a_result_may_overwrite_only_what_the_epilogue_reads_in_step():
    square = integers(32, 32)
    assert contraction.schedule(fusion_of(layer, [square, square, integers(32), square]), HOST).reuses == ((0, 3),)


@pytest.mark.parametrize("operand", ["bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("widened", [False, True])
def test_narrow_floats_are_summed_in_float32_and_rounded_once(operand, widened):
    narrow = dtypes.by_name(operand)
    result = dtypes.F32 if widened else narrow
    x, y = integers(21, 301), integers(301, 35)
    arrays = [x.astype(narrow.numpy), y.astype(narrow.numpy)]
    check(lambda x, y: matmul(x, y, result), arrays, (x @ y).astype(result.numpy))


def add_row(monkeypatch, row):
    host = isa.ISAS[HOST.architecture]
    monkeypatch.setitem(isa.ISAS, HOST.architecture, host._replace(micro_kernels=(row, *host.micro_kernels)))


def emulated_pair_products(b, left, right, total):
    for half in (lambda bits: bits & 0xFFFF0000, lambda bits: bits << 16):
        total = b.multiply_add(*(half(pairs.bitcast(U32)).bitcast(F32) for pairs in (left, right)), total)
    return total


@pytest.mark.parametrize("axes", [(1, 0), (0, 0), (1, 1), (0, 1)])
@pytest.mark.parametrize("depth", [70, 71, 2100])
def test_bfloat16_is_taken_in_pairs_where_the_cpu_can(axes, depth, monkeypatch):
    x, y = integers(21, depth), integers(depth, 75)
    arrays = [array.astype(dtypes.BF16.numpy, order="C") for array in (x if axes[0] else x.T, y.T if axes[1] else y)]

    def function(x, y):
        return ops.dot_general(x, y, ([axes[0]], [axes[1]]), dtype=dtypes.F32)

    code = contraction.schedule(fusion_of(function, arrays), targets.AVX512_BF16).code
    assert ("vdpbf16ps" in builds.assembly([code], targets.AVX512_BF16)) == (depth % 2 == 0)
    add_row(monkeypatch, x86.ISA.micro_kernels[-1]._replace(emit=emulated_pair_products, features=()))
    check(function, arrays, x @ y, target=WIDE, exhaustive=depth == 70)


def emulated_byte_products(signs, b, left, right, total):
    factors = [x.bitcast(I32 if is_signed else U32) for x, is_signed in zip((left, right), signs)]
    for shift in (0, 8, 16, 24):
        x, y = ((factor << shift >> 24).bitcast(total.type) for factor in factors)
        total += x * y
    return total


def check_integers(left, right, axes, target=HOST, result=dtypes.I32):
    """Each type's whole range, and its ends side by side, which would saturate a narrow sum."""
    rng, arrays = np.random.default_rng(0), []
    for dtype, shape in ((left, (21, 72)), (right, (72, 35))):
        limits = ml_dtypes.iinfo(dtype.numpy)
        arrays.append(rng.integers(limits.min, limits.max + 1, shape))
        arrays[-1][:4, :4] = limits.min or limits.max
    x, y = arrays

    def function(x, y):
        x, y = (z if left is right else ops.convert(z, result) for z in (x, y))
        return ops.dot_general(x, y, ([axes[0]], [axes[1]]), dtype=result)

    arrays = [(x if axes[0] else x.T).astype(left.numpy, "C"), (y.T if axes[1] else y).astype(right.numpy, "C")]
    check(function, arrays, (x @ y).astype(result.numpy), target=target)
    fusion = fusion_of(function, arrays)
    return next(problem.pose(fusion.lead, Lowering(fusion.regions[0]), target)).micro_kernel


@pytest.mark.parametrize(
    ("left", "right", "axes", "result"),
    [
        (dtypes.I8, dtypes.I8, (1, 0), dtypes.I32),
        (dtypes.I8, dtypes.I8, (0, 1), dtypes.I32),
        (dtypes.U8, dtypes.I8, (1, 1), dtypes.I32),
        (dtypes.U8, dtypes.U8, (1, 0), dtypes.U32),
        (dtypes.I16, dtypes.I16, (1, 1), dtypes.I32),
        (dtypes.I16, dtypes.I4, (1, 1), dtypes.I32),
        (dtypes.U16, dtypes.I8, (1, 0), dtypes.I32),
    ],
)
def test_small_integers_use_the_cpus_own_products_exactly(left, right, axes, result):
    row = check_integers(left, right, axes, result=result)
    assert HOST.architecture != "x86_64" or (row.depth_group > 1) == (left is not dtypes.U16)


@pytest.mark.parametrize("target", [targets.AVX_VNNI, targets.NEON_DOT], ids=["vnni", "arm"])
@pytest.mark.parametrize("right", [dtypes.I8, dtypes.U8])
@pytest.mark.parametrize("left", [dtypes.I8, dtypes.U8])
def test_rows_of_four_bytes_are_exact_with_their_instruction_emulated(left, right, target, monkeypatch):
    row = isa.best(target, (left, right), dtypes.I32, 72)
    emit = partial(emulated_byte_products, ((left is dtypes.I8) != row.flips_left, right is dtypes.I8))
    add_row(monkeypatch, row := row._replace(emit=emit, features=(), vector_bytes=None, cycles=0.1))
    assert check_integers(left, right, (1, int(target is targets.NEON_DOT))) is row and row.depth_group == 4


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "transposed", "dtype"),
    [
        (40, 301, 233, False, "float32"),
        (40, 301, 233, True, "float32"),
        (150, 1100, 140, False, "float32"),
        (150, 1100, 140, True, "float32"),
        (40, 1100, 253, False, "int8"),
        (40, 1100, 253, False, "int4"),
        (31, 1100, 257, False, "uint4"),
        (31, 301, 461, False, "bfloat16"),
        (31, 301, 461, False, "float16"),
    ],
)
def test_a_kept_copy_of_the_weights_stands_in_for_them(rows, depth, columns, transposed, dtype):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((rows, depth), np.float32), rng.standard_normal((depth, columns), np.float32)
    y = (rng.integers(-8, 8, y.shape) if dtype.endswith("int4") else 3 * y).astype(dtype)
    arrays = [x, y.T.copy() if transposed else y]
    fusion = fusion_of(lambda x, y: ops.dot_general(x, ops.convert(y, x.dtype), ([1], [int(transposed)])), arrays)
    posed = next(problem.pose(fusion.lead, Lowering(fusion.regions[0]), MEDIUM))
    # Several chunks share each block.
    cut = dataclasses.replace(tiling.choose([posed], MEDIUM), rows=24)
    written = Blocks(cut, fusion.regions[0], fusion.lead, MEDIUM, threads=2)
    assert written.groups == (2 if rows == 150 else 1)
    kernel, types = written.kernel(), types_of(fusion.results)
    copy, (plain,) = Guarded(np.uint8, (kernel.packed.nbytes,)), run_kernel(kernel, arrays, types)
    np.testing.assert_allclose(plain, x @ y.astype(np.float64), atol=1e-3)
    assert kernel.packed.nbytes < (0.55 if dtype.endswith("int4") else 1.25) * y.nbytes
    np.testing.assert_array_equal(run_kernel(kernel, arrays, types, to_fill=copy)[0], plain)
    np.testing.assert_array_equal(run_kernel(kernel, [x, np.zeros_like(arrays[1])], types, filled=copy)[0], plain)


@pytest.mark.parametrize("target", [MEDIUM, WIDE], ids=["medium", "wide"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "is_added"), [(13, 448, 640, False), (26, 1088, 269, False), (50, 256, 1030, True)]
)
def test_the_first_strip_of_rows_widens_scaled_weights(rows, depth, columns, is_added, target, monkeypatch):
    """In chunks of 24 rows, so that the last may have less than a strip, and be the first that a worker takes."""

    def layer(x, codes, scales, addend):
        repeated = ops.reshape(ops.broadcast_in_dim(scales, (depth // 32, 32, columns), (0, 2)), codes.shape)
        product = matmul(x, ops.Multiply.of(ops.convert(codes, x.dtype), repeated))
        return ops.Add.of(product, addend) if is_added else product

    def run(most_rows):
        monkeypatch.setattr(weights, "FIRST_STRIP_ROWS", most_rows)
        kernel = Blocks(cut, fusion.regions[0], fusion.lead, target)
        assert kernel.weights.is_packed_by_tiles == (most_rows >= rows and target is WIDE)
        return run_kernel(kernel.kernel(), arrays, types_of(fusion.results))[0]

    x, codes = integers(rows, depth), integers(depth, columns, dtype=np.int8)
    arrays = [x, codes, integers(depth // 32, columns), integers(rows, columns)]
    fusion = fusion_of(layer, arrays)
    posed = next(problem.pose(fusion.lead, Lowering(fusion.regions[0]), target))
    cut = dataclasses.replace(chosen := tiling.choose([posed], target), rows=splitting.round_up(24, chosen.tile.rows))
    expected = x @ (codes * np.repeat(arrays[2], 32, 0)) + is_added * arrays[3]
    np.testing.assert_array_equal(run(rows), expected)
    np.testing.assert_array_equal(run(rows - 1), expected)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_four_bit_weights_are_paired_unless_vectors_are_long(vector_bytes, dtype):
    target = dataclasses.replace(HOST, vector_bytes=vector_bytes, vector_registers=32)
    x, y = integers(20, 700), np.random.default_rng(0).integers(-8, 8, (700, 395)).astype(dtype)
    fusion = fusion_of(lambda x, y: matmul(x, ops.convert(y, x.dtype)), [x, y])
    kernel = contraction.schedule(fusion, target)
    assert not kernel.packed if vector_bytes == 64 else kernel.packed.nbytes < 0.6 * y.nbytes
    np.testing.assert_array_equal(run_kernel(kernel, [x, y], types_of(fusion.results))[0], x @ y.astype(np.float32))


@pytest.mark.parametrize(
    ("rows", "dtype", "columns"),
    [(40, np.float32, 100), (600, np.float32, 1000), (200, np.int8, 1000)],
    ids=["small", "many rows", "narrow"],
)
def test_no_copy_is_kept_that_gains_little_or_is_wider(rows, dtype, columns):
    arrays = [integers(rows, 600), integers(600, columns, dtype=dtype)]
    assert not contraction.schedule(fusion_of(lambda x, y: matmul(x, ops.convert(y, x.dtype)), arrays), HOST).packed


@pytest.mark.parametrize(("depth", "columns"), [(384, 1536), (1536, 384)])
def test_weights_are_the_right_operand_though_the_rows_fill_a_tile(depth, columns):
    assert contraction.schedule(fusion_of(matmul, [integers(16, depth), integers(depth, columns)]), HOST).packed


@pytest.mark.parametrize(("threads", "depth", "chunks"), [(1, 40, 150), (2, 40, 150), (3, 40, 153), (3, 16, 153)])
def test_a_tall_product_is_cut_into_groups_of_rows(threads, depth, chunks):
    x, y = integers(1195, 37), integers(37, 85)
    fusion = fusion_of(lambda x, y: ops.Negate.of(matmul(x, y)), [x, y])
    posed = next(problem.pose(fusion.lead, Lowering(fusion.regions[0]), HOST))
    chosen = tiling.choose([posed], HOST)
    cut = dataclasses.replace(chosen, tile=Tile(6, 32), rows=24, columns=32, depth=depth, right=tiling.Reading.ACROSS)
    kernel = Blocks(cut, fusion.regions[0], fusion.lead, HOST, threads).kernel()
    assert kernel.chunks == chunks
    np.testing.assert_array_equal(run_kernel(kernel, [x, y], types_of(fusion.results))[0], -(x @ y))


@pytest.mark.parametrize(("rows", "threads", "groups"), [(120, 2, 2), (119, 2, 1), (120, 1, 1), (301, 8, 2)])
def test_many_rows_times_weights_are_cut_into_two_groups_with_the_same_bits(rows, threads, groups):
    x, y = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((rows, 600), (600, 333)))
    fusion = fusion_of(matmul, [x, y])
    chosen = tiling.choose([next(problem.pose(fusion.lead, Lowering(fusion.regions[0]), HOST))], HOST)
    alone, shared = (Blocks(chosen, fusion.regions[0], fusion.lead, HOST, count) for count in (1, threads))
    assert shared.groups == groups
    first, second = (run_kernel(each.kernel(), [x, y], types_of(fusion.results))[0] for each in (alone, shared))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(second, x @ y.astype(np.float64), atol=1e-3)


def test_a_run_of_steps_never_crosses_a_windows_edge(monkeypatch):
    monkeypatch.setattr(blocks, "RUN_CYCLES", 0)
    x, kernel = integers(9, 12, 3), integers(2, 2, 3, 40)
    expected = np.einsum("hwcij,ijco->hwo", np.lib.stride_tricks.sliding_window_view(x, (2, 2), (0, 1)), kernel)

    def convolve(x, kernel):
        return ops.dot_general(ops.windows(x, (0, 1), (2, 2), (1, 1), (1, 1)), kernel, ([3, 4, 2], [0, 1, 2]))

    check(convolve, [x, kernel], expected, exhaustive=True)


@pytest.mark.parametrize(("rows", "depth", "height"), [(49, 300, 5), (49, 100, 6), (48, 300, 6)])
def test_weights_take_a_lower_tile_to_spare_a_thin_last_strip(rows, depth, height):
    x, y = integers(rows, depth), integers(depth, 256)
    fusion = fusion_of(matmul, [x, y])
    posed = next(problem.pose(fusion.lead, Lowering(fusion.regions[0]), targets.AVX2))
    assert tiling.choose([posed], targets.AVX2).tile.rows == height
    check(matmul, [x, y], x @ y)


def test_gathered_narrow_floats_are_packed():
    x, y = integers(24, 40, 3), integers(40, 9, 3)

    def function(x, y):
        return ops.dot_general(x, y, ([1], [0]), ([2], [2]), dtypes.F32)

    check(function, [x.astype(dtypes.BF16.numpy), y.astype(dtypes.BF16.numpy)], np.einsum("mkb,knb->bmn", x, y))


def test_infinities_and_nans_reach_only_their_own_sums():
    x, y = integers(13, 20) + 5, integers(20, 11) + 5
    x[12, 19], y[3, 10] = np.inf, np.nan
    check(matmul, [x, y], (x[:, :, None] * y).sum(1), exhaustive=True)


def test_shapes_share_their_tile_functions():
    kernels = [contraction.schedule(fusion_of(matmul, [integers(n, 80), integers(80, n)]), HOST) for n in (192, 384)]
    assert kernels[0].code.name != kernels[1].code.name
    assert [code.name for code in kernels[0].code.callees] == [code.name for code in kernels[1].code.callees]


@pytest.mark.parametrize(
    ("contracting", "left", "right"),
    [(([0], [0]), (1030, 100), (1030, 250)), (([1], [0]), (40, 700), (700, 300)), (([1], [1]), (45, 900), (130, 900))],
)
def test_many_threads_get_finer_chunks_with_the_same_bits(contracting, left, right, monkeypatch):
    monkeypatch.setattr(splitting, "MOST_FINER_COST", 10)
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in (left, right)]
    fusion = fusion_of(lambda x, y: ops.Tanh.of(ops.dot_general(x, y, contracting)), arrays)
    one, two, many = (contraction.schedule(fusion, HOST, threads=threads) for threads in (1, 2, 64))
    assert one.code.name == two.code.name and many.chunks > two.chunks
    np.testing.assert_array_equal(*[run_kernel(kernel, arrays, types_of(fusion.results)) for kernel in (two, many)])
    monkeypatch.setattr(splitting, "MOST_FINER_COST", -1)
    assert contraction.schedule(fusion, HOST, threads=64).chunks == two.chunks


@pytest.mark.parametrize("target", targets.TARGETS.values(), ids=targets.TARGETS)
def test_a_large_product_has_work_for_many_threads(target):
    square = np.empty((2048, 2048), np.float32)
    assert contraction.schedule(fusion_of(matmul, [square, square]), target).chunks >= 64


@pytest.mark.parametrize("target", targets.TARGETS.values(), ids=targets.TARGETS)
def test_code_is_generated_for_every_target(target):
    fusion = fusion_of(layer, [integers(45, 300), integers(300, 75), integers(75), integers(45, 75)])
    assert builds.object_code([kernel.code for kernel in every_way(fusion, target)], target).startswith(b"\x7fELF")


def test_an_operand_that_repeats_a_short_sum_is_not_fetched_ahead(monkeypatch):
    def function(w, terms):
        return jnp.broadcast_to(terms.sum(), (3, 96)) @ w, w.T[:400] @ jnp.broadcast_to(terms.max(), (96, 200))

    monkeypatch.setattr(tiling, "WEIGHT_BYTES", 1)
    assert_same_bits(function, integers(96, 900), integers(2))
