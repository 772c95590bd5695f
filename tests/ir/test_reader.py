import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel import KeelError
from jax_keel.bridge import tracing
from jax_keel.ir import dtypes
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.reader import read
from jax_keel.ir.stablehlo.writer import write
from support.graphs import assert_same_bits, find, names, raw_graph, run_on_stock, unified_graph

X = np.arange(24, dtype=np.float32).reshape(1, 4, 6)
TYPES = "bool int4 uint4 int8 uint32 float8_e4m3fn float8_e5m2 bfloat16 float16 float32 complex64".split()


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("count", [1, 5, 300])
def test_constants_of_every_type_are_read_and_written_exactly(name, count):
    values = (np.arange(count) % 7 * 0.9 + 1).astype(np.float32)
    values[3::4] = 0
    values = values.astype(dtypes.by_name(name).numpy)
    if name.startswith(("float", "bfloat", "complex")) and count > 1:
        values[:2] = -np.float32(0), np.nan
    graph = raw_graph(lambda: jnp.asarray(values))
    for found in (graph, read(write(graph)).graph):
        assert find(found, "constant")[0].value.tobytes() == values.tobytes()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.conv(x, x[:, :, :2], (2,), "SAME"),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 2), (1, 1, 2), "SAME"),
        lambda x: x.at[0, np.array([1, 3])].add(x[0, np.array([0, 2])]),
        lambda x: lax.scan(lambda c, row: (c + row * x[0, 0], c), x[0, 0], x[0]),
        lambda x: lax.cond(x.sum() > 0, jnp.flip, jnp.sort, x),
        lambda x: jnp.fft.rfft(x),
        lambda x: lax.reduce_precision(x, 5, 2),
    ],
)
def test_the_writer_inverts_the_reader(function):
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same_bits(run_on_stock(raw_graph(function, X), X), jax.jit(function)(X))


def test_ops_of_keels_own_are_written_as_valid_custom_calls():
    text = write(unified_graph(lambda x: jnp.cumsum(x, 1), X), sources=True)
    assert "keel.cumulative" in text
    assert mlir.parse(text, mlir.new_context()).operation.verify()


def test_calls_are_inlined_and_ops_know_their_line_and_scope():
    def function(x):
        with jax.named_scope("layer"):
            return jax.nn.softplus(x), inspect.currentframe().f_lineno

    graph = raw_graph(lambda x: function(x)[0], X)
    source = find(graph, "exponential")[0].source
    assert "call" not in names(graph)
    assert (str(source), source.scope) == (f"test_reader.py:{function(0.0)[1]}", "layer")


def test_donated_arguments_are_paired_with_results():
    code, _ = tracing.lower(jax.jit(lambda x, y: (x.sum(), y + 1), donate_argnums=1), X, X)
    assert read(code).donors == {1: 1}


def test_dynamic_shapes_are_refused():
    with pytest.raises(KeelError, match="static shape"):
        read("func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> { return %x : tensor<?xf32> }")
