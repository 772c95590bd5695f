"""Arrays of two or four bits an element are packed on the device as on stock, by every way in and out."""

import csv
import ctypes
import dataclasses
import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding

import jax_keel
from jax_keel.driver import pjrt
from support.compare import assert_agrees
from support.generator.prelude import data
from support.generator.sub_bytes import SUB_BYTES
from support.meshes import assert_as_stock, devices, mesh_of
from support.processes import run

pytestmark = pytest.mark.usefixtures("keel")
W = data("codes", (5, 7), "int4", 0)
RELEASED = Path(__file__).parents[1] / "fixtures" / "sub_bytes"
reads_fixtures = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="their StableHLO is jax 0.12.1's")


def model(w):
    """The fixtures hold this function, so it must not change."""
    return w[::-1], w.astype(np.float32).sum(0)


def stored(x):
    x.block_until_ready()
    return ctypes.string_at(x.unsafe_buffer_pointer(), -(-x.size * jax.dtypes.itemsize_bits(x.dtype) // 8))


def packed(host):
    """The first element lowest, and no padding between rows."""
    bits = np.unpackbits(host.ravel().view(np.uint8)[:, None], axis=1, bitorder="little")
    return np.packbits(bits[:, : jax.dtypes.itemsize_bits(host.dtype)], bitorder="little").tobytes()


@pytest.mark.parametrize("dtype", SUB_BYTES)
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 5), (517, 515)], ids=str)
def test_an_array_takes_only_its_bits(keel, dtype, shape):
    host = np.asarray(data("codes", shape, dtype, 0))
    for view in (host, host.T):
        x = jax.device_put(view, keel)
        assert (x.on_device_size_in_bytes(), stored(x)) == (len(packed(view)), packed(view))
        assert np.asarray(x).tobytes() == view.tobytes()
    compiled = jax.jit(jnp.flip).lower(x).compile()
    assert stored(compiled(x)) == packed(np.flip(view))
    sizes = compiled.memory_analysis()
    assert sizes.argument_size_in_bytes == sizes.output_size_in_bytes == len(stored(x))


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="stock gives each element a byte")
@pytest.mark.parametrize("dtype", SUB_BYTES)
def test_stock_packs_them_alike(dtype):
    host = data("codes", (3, 5), dtype, 0)
    assert stored(jax.device_put(host, jax.devices("cpu")[0])) == packed(host)


def test_the_high_bits_of_a_host_byte_are_ignored():
    assert stored(jnp.asarray(np.uint8([0xF1, 0xA2, 0x73]).view(jnp.uint4))) == b"\x21\x03"


def test_memory_stats_count_the_packed_bytes(keel):
    def growth(host):
        gc.collect()
        before = keel.memory_stats()["bytes_in_use"]
        x = jax.device_put(host, keel, may_alias=False)
        return keel.memory_stats()["bytes_in_use"] - before, x.shape[0]

    assert growth(np.zeros((8, 1 << 16), jnp.int4)) == growth(np.zeros((8, 1 << 15), np.int8))


def test_copies_between_devices_and_memories():
    first, second = devices("keel")[:2]
    x = jax.device_put(W, first)
    for place in (second, x.sharding.with_memory_kind("pinned_host"), jax.devices("cpu")[0]):
        y = jax.device_put(x, place)
        assert_agrees([y, jax.device_put(y, x.sharding)], [W, W])


def test_a_result_is_read_while_its_launch_is_queued():
    slow = jax.jit(lambda w, n: lax.while_loop(lambda c: c[1] > 0, lambda c: (c[0][::-1], c[1] - 1), (w, n))[0])
    x = slow(W, 100_001)
    x.copy_to_host_async()
    assert_agrees([jax.device_put(x, may_alias=False), x], [W[::-1]] * 2)


@pytest.mark.parametrize(("function", "expected"), [(lambda w: w[::-1], W[::-1]), (lambda w: w, W)])
def test_a_donated_array_gives_its_memory(function, expected):
    x = jnp.array(W)
    address, y = x.unsafe_buffer_pointer(), jax.jit(function, donate_argnums=0)(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    assert_agrees(y, expected)


def test_elements_are_packed_in_the_order_of_the_layout():
    columns = Format(Layout((1, 0)), jnp.array(W).sharding)
    x = jax.device_put(W, columns)
    assert x.format.layout.major_to_minor == (1, 0) and stored(x) == stored(jnp.array(W.T))
    assert_agrees([x, jax.jit(model, out_shardings=(x.format, None))(x)], [W, model(W)])


@pytest.mark.parametrize("spec", [jax.P("a"), jax.P(None, "a"), jax.P()], ids=str)
def test_each_shard_is_packed_by_itself(spec):
    w = data("codes", (6, 10), "int4", 0)
    assert_as_stock(model, (w, spec), a=2)
    x = jax.device_put(w, NamedSharding(mesh_of(a=2), spec))
    assert x.addressable_shards[1].data.on_device_size_in_bytes() == (15 if any(spec) else 30)
    assert_agrees(jax.device_put(x, NamedSharding(mesh_of(a=2), jax.P(None, "a"))), w)


def test_jit_takes_and_gives_them_on_either_device(keel):
    for device in (jax.devices("cpu")[0], keel):
        assert_agrees(jax_keel.jit(model)(jax.device_put(W, device)), model(W))


def test_a_sunk_loop_takes_and_gives_them():
    loop = jax_keel.sink(lambda state, batch, _: (batch[::-1], state), jnp.array(W), [W, jnp.array(W[::-1])])
    assert_agrees([list(loop), loop.state], [np.stack([W, W[::-1]]), W])


def test_a_callback_takes_and_gives_them():
    assert_agrees(jax.jit(lambda w: jax.pure_callback(lambda w: np.asarray(w)[::-1], w, w))(W), W[::-1])


def test_a_dump_has_a_value_for_each_element(tmp_path):
    with jax_keel.dump(tmp_path, tensors=True), jax_keel.options(check_nans=True):
        assert_agrees(jax.jit(model)(W), model(W))
    rows = {row["op"]: row for row in csv.DictReader((tmp_path / "statistics.csv").read_text().splitlines())}
    assert (rows["reverse"]["dtype"], rows["reverse"]["shape"]) == ("int4", "[5, 7]")
    np.testing.assert_array_equal(np.load(tmp_path / rows["reverse"]["file"]), W[::-1].astype(int))


def test_a_profile_runs_and_counts_packed_bytes():
    report = jax_keel.explain(lambda w: (w, w.astype(np.int8)), w := data("codes", (64, 64), "int4", 0))
    report.profile()
    assert [(kernel.calls, kernel.bytes) for kernel in report.kernels if kernel.family == "nest"] == [(1, 1.5 * w.size)]


def test_a_stored_program_serves_a_new_process():
    source = """
        import jax, jax.numpy as jnp, numpy as np, jax_keel
        def function(w):
            return w[::-1], sum(w[n].astype(int) for n in range(30))
        w = (np.arange(35) % 3).astype(jnp.int4)
        for platform in ("keel", "cpu"):
            y, total = jax_keel.jit(function)(x := jax.device_put(w, jax.devices(platform)[0]))
            print(y.on_device_size_in_bytes() == x.on_device_size_in_bytes(), y.tolist() == w[::-1].tolist(), total)
    """
    assert run(source) == run(source) == ["True", "True", "30"] * 2


def compiled_model():
    return jax.jit(lambda w: model(w), donate_argnums=0).lower(W).compile()


def reloaded(compiled, keel):
    serialised = serialize_executable.serialize(compiled)
    return serialize_executable.deserialize_and_load(*serialised, backend="keel", execution_devices=[keel])


def test_a_serialised_executable_takes_and_gives_them(keel):
    assert_agrees(reloaded(compiled_model(), keel)(jax.device_put(W, keel)), model(W))


@reads_fixtures
def test_an_executable_from_before_they_were_packed_still_runs(keel, monkeypatch):
    monkeypatch.setattr(pjrt.Loaded, "serialize", lambda _: (RELEASED / "0.1.0.keelexec").read_bytes())
    compiled = compiled_model()
    # JAX pickles these beside Keel's bytes.
    pickled = compiled._executable._unloaded_executable
    pickled.xla_in_layouts, pickled.xla_out_layouts = [Layout((0, 1), ())], [Layout((0, 1), ()), Layout((0,), ())]
    loaded, x = reloaded(compiled, keel), jax.device_put(W, keel)
    assert loaded.input_formats[0][0] == loaded.output_formats[0] == x.format
    assert_agrees(loaded(x), model(W))
    assert x.is_deleted()


@reads_fixtures
def test_an_export_from_before_they_were_packed_still_runs():
    exported = jax.export.export(jax.jit(model), platforms=["keel"])(W)
    exported = dataclasses.replace(exported, mlir_module_serialized=(RELEASED / "0.1.0.mlirbc").read_bytes())
    assert_agrees(exported.call(W), model(W))
