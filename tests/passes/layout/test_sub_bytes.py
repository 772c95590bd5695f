"""Kernels read a packed argument where it lies. What a kernel cannot read so is unpacked once, and is still right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from jax_keel.driver import optimiser, session
from jax_keel.passes.canonical import functions
from support.compare import assert_agrees
from support.generator.coverage import observing
from support.generator.prelude import data
from support.generator.sub_bytes import SUB_BYTES
from support.stock import assert_same_bits, on_keel, on_stock

pytestmark = pytest.mark.usefixtures("keel")


def codes(*shape, dtype="int4", seed=0):
    return data("codes", shape, dtype, seed)


def whole(*shape):
    return data("whole", shape, "float32", 1)


def wide(x):
    return x.astype(np.float32)


def narrow_arrays(function, *arguments):
    """The types of those that the program writes with a byte for each element."""
    kernels = jax_keel.explain(function, *arguments).kernels
    return [x for kernel in kernels for x in kernel.results if x.partition("[")[0] in SUB_BYTES]


def assert_read_in_place(function, weights, *others):
    """Sums of small whole numbers are exact, so the bits are stock's."""
    assert_same_bits(function, weights, *others)
    report = jax_keel.explain(function, weights, *others)
    assert not narrow_arrays(function, weights, *others)
    assert report.arena_bytes < weights.size // 2


@pytest.mark.parametrize("dtype", SUB_BYTES)
@pytest.mark.parametrize("shape", [(3, 5), (67, 131), (64, 192)], ids=str)
def test_views_of_a_packed_argument(dtype, shape):
    def function(x, rows):
        views = [x, x.T, x[1:, 1:], x[::-1, ::-1], x[::2, ::3], x[rows], jnp.roll(x, 1, 1), jnp.concatenate([x, x], 1)]
        padded = jnp.pad(wide(x), 1)
        return views, list(map(wide, views)), x.astype(np.int8), padded, wide(x).sum(0), wide(x).sum(1)

    x, rows = codes(*shape, dtype=dtype), np.int32([2, 0, 1, 1])
    views = [x, x.T, x[1:, 1:], x[::-1, ::-1], x[::2, ::3], x[rows], np.roll(x, 1, 1), np.concatenate([x, x], 1)]
    expected = views, list(map(wide, views)), wide(x).astype(np.int8), np.pad(wide(x), 1), *map(wide(x).sum, (0, 1))
    assert_agrees(on_keel(function, x, rows), expected)


@pytest.mark.parametrize(
    ("dtype", "rows", "shape", "axis"),
    [
        *[("int4", rows, (512, 640), axis) for rows in (1, 16, 128) for axis in (0, 1)],
        ("uint4", 3, (321, 333), 0),
        ("int2", 1, (321, 333), 1),
        ("uint2", 40, (321, 333), 1),
        ("float4_e2m1fn", 1, (321, 333), 0),
    ],
)
def test_a_product_reads_packed_weights(dtype, rows, shape, axis):
    def function(w, x):
        return lax.dot_general(x, wide(w), (([1], [axis]), ([], [])))

    assert_read_in_place(function, codes(*shape, dtype=dtype), whole(rows, shape[axis]))


@pytest.mark.parametrize(("rows", "axis"), [(1, 0), (1, 1), (24, 0)])
def test_a_product_reads_packed_weights_that_are_scaled_by_group(rows, axis):
    def function(w, x, scales):
        return lax.dot_general(x, wide(w) * jnp.repeat(scales, 32, axis), (([1], [axis]), ([], [])))

    assert_read_in_place(function, codes(512, 512), whole(rows, 512), whole(*np.roll([16, 512], axis)))


def layer(x, w):
    return jnp.clip(x @ wide(w), -2, 2)


STACKED = {
    "scan": lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, w)[0],
    "unrolled": lambda w, x: layer(layer(x, w[1]), w[2]),
    "while": lambda w, x: lax.while_loop(
        lambda c: c[0] < 2 + x[0, 0], lambda c: (c[0] + 1, layer(c[1], w[1])), (-3, x)
    ),
    "branch": lambda w, x: lax.cond(x[0, 0] > 0, lambda: layer(x, w[0]), lambda: layer(x, w[2])),
    "barrier": lambda w, x: layer(x, lax.optimization_barrier(w)[1]),
    "lookup": lambda w, x: wide(w[1][x[0, :9].astype(np.int32) + 3]),
}


@pytest.mark.parametrize("name", STACKED)
@pytest.mark.parametrize("size", [320, 321])
def test_stacked_weights_stay_packed(name, size):
    assert_read_in_place(STACKED[name], codes(3, size, size), whole(2, size))


@pytest.mark.parametrize("rows", [512, 513], ids=["aligned bytes", "unaligned bytes"])
def test_a_part_that_must_be_in_memory_stays_packed(rows):
    def function(w, x):
        return wide(lax.optimization_barrier(w[1])) @ x, w[2]

    assert_same_bits(function, w := codes(3, rows, 64, dtype="int2"), x := whole(64))
    assert not narrow_arrays(function, w, x)


def test_a_repeated_block_takes_packed_and_unpacked_weights(monkeypatch):
    monkeypatch.setattr(functions, "LEAST_OPS_IN_ALL", 0)
    block = jax.jit(layer)

    def function(weights, x):
        computed = lax.optimization_barrier(-weights[0])
        for w in [*weights, computed]:
            x = block(x, w)
        return x

    arguments = [codes(48, 48, seed=seed) for seed in range(12)], whole(4, 48)
    blocks = {}
    with observing(lambda stage, _, compilation: blocks.update({stage.name: sorted(compilation.blocks.values())})):
        assert narrow_arrays(function, *arguments) == ["int4[48,48]"]
    assert (blocks["fuse"], blocks["sub_bytes"]) == ([13], [1, 12])
    assert_same_bits(function, *arguments)


def test_what_a_loop_cannot_read_packed_is_unpacked_before_it():
    def function(w, carried, trips):
        def step(_, carry):
            return w, wide(carry[0]) + carry[1]

        return lax.fori_loop(0, trips, step, (carried, jnp.zeros(w.shape)))

    arguments = codes(300, 301), codes(300, 301, seed=1), 3
    assert_same_bits(function, *arguments)
    kernels = jax_keel.explain(function, *arguments).kernels
    assert [kernel.loops for kernel in kernels if kernel.name == "unpack"] == [(), ()]


@pytest.mark.parametrize(
    ("shape", "part", "is_in_place"),
    [((4, 300, 64), (4, 2, 64), True), ((4, 300, 63), (4, 2, 63), False), ((4, 300, 64), (4, 2, 62), False)],
    ids=["whole rows", "rows that share a byte", "parts of rows"],
)
def test_an_update_of_whole_rows_changes_the_bytes_in_place(shape, part, is_in_place):
    def function(cache, new, at):
        updated = lax.dynamic_update_slice(cache, new.astype(cache.dtype), (0, at, at))
        return updated, wide(updated).sum(1), wide(cache).sum(1)

    arguments = codes(*shape), whole(*part), np.int32(7)
    donating = jax.jit(function, donate_argnums=0)
    assert_agrees(donating(*jax.device_put(arguments)), on_stock(function, *arguments))
    assert (f"int4{list(shape)}".replace(" ", "") not in narrow_arrays(donating, *arguments)) == is_in_place


def test_a_result_does_not_overwrite_bytes_that_hold_later_elements():
    x = codes(4096, dtype="uint4")
    half = jax.jit(lambda x: x[:2048].astype(np.uint8)).lower(x).as_text()
    donating = half.replace("tensor<4096xui4>)", "tensor<4096xui4> {jax.buffer_donor = true})", 1)
    program = session.compile_module(donating.encode(), packs_ports=True).program
    assert program.donors == [0]
    assert_agrees(program.run([x])[0], x[:2048].astype(np.uint8))


def test_attention_reads_a_packed_cache():
    def function(keys, values, queries):
        return jax.nn.dot_product_attention(queries, wide(keys) / 8, wide(values))

    arguments = codes(1, 1024, 4, 64), codes(1, 1024, 4, 64, seed=1), whole(1, 40, 4, 64)
    assert_agrees(on_keel(function, *arguments), on_stock(function, *arguments), tolerance=1e-4)
    assert "attention" in [kernel.family for kernel in jax_keel.explain(function, *arguments).kernels]


def test_other_families_read_packed_arguments():
    def function(x, at):
        scattered = jnp.zeros((9, 131)).at[at].add(wide(x))
        return (
            scattered,
            x.at[at[0]].set(x[3]),
            jnp.cumsum(wide(x), 1),
            lax.sort((wide(x), x.astype(np.int8)), num_keys=2),
        )

    assert_same_bits(function, codes(67, 131), np.arange(67, dtype=np.int32) % 9)


def test_a_packed_copy_of_packed_weights_gives_the_same_bits():
    function, (x, w) = jax.jit(layer), jax.device_put((whole(16, 1024), codes(1024, 515)))
    first = function(x, w)
    optimiser.wait()
    assert_agrees([first, *[function(x, w) for _ in range(3)]], [on_stock(layer, x, w)] * 4)


def quantised(x):
    scales = abs(x).max(1, keepdims=True) / 4
    return jnp.clip(jnp.round(x / scales), -7, 7).astype("int4"), scales


@pytest.mark.parametrize("shape", [(300, 512), (301, 511)], ids=str)
@pytest.mark.parametrize(
    "function",
    [lambda x: x.astype("int4"), lambda x: abs(x).astype("uint2").ravel(), quantised],
    ids=["int4", "uint2", "scaled"],
)
def test_a_map_packs_its_result_without_a_temporary(function, shape):
    with jax_keel.options(memory_budget=20_000):
        assert_same_bits(function, whole(*shape))
