"""A block that is called many times is compiled once. Any other function is inlined."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from jax_keel.bridge import tracing
from jax_keel.ir import ops
from jax_keel.ir.stablehlo.reader import read
from jax_keel.passes.canonical import functions
from jax_keel.passes.canonical.inline import inline
from support.stock import assert_close, on_keel

X = np.linspace(-1, 1, 16 * 32, dtype=np.float32).reshape(16, 32)
W = np.random.default_rng(0).standard_normal((8, 32, 32)).astype(np.float32) / 8


@pytest.fixture(autouse=True)
def short_programs_count(monkeypatch):
    monkeypatch.setattr(functions, "LEAST_OPS_IN_ALL", 0)


@jax.jit
def block(x, w):
    return x + jax.nn.softmax(x @ w)


@jax.jit
def with_more(x, w, more):
    return x @ w + more.sum()


def chain(layer, count=8):
    def run(x, w):
        for n in range(count):
            x = layer(x, w[n])
        return x

    return run


def calls_left(function):
    graph = read(tracing.lower(function, X, W)[0]).graph
    blocks = functions.inline_all_but_blocks(graph)
    assert not any(isinstance(op, ops.Call) for x in blocks for op in x.walk())
    return sum(isinstance(op, ops.Call) for op in graph.walk()), len(blocks)


def test_a_block_stays_a_call_also_within_a_function_that_is_called_once():
    assert calls_left(chain(block)) == calls_left(lambda x, w: jax.jit(chain(block))(x * 2, w) + 1) == (8, 1)
    assert_close(chain(block), X, W)


NEAR_MISSES = {
    "few calls": chain(block, 7),
    "only maps": chain(jax.jit(lambda x, w: jnp.tanh(x) * w[0])),
    "an operand that fuses": chain(lambda x, w: block(x, w.T)),
    "a result that fuses": lambda x, w: sum(block(x, w[n]) for n in range(8)),
    "a constant": chain(lambda x, w: block(x, W[0])),
    "an effect": chain(jax.jit(lambda x, w: jax.debug.callback(lambda: None) or x @ w)),
    "an empty operand": chain(lambda x, w: with_more(x, w, w[:0])),
    "residuals": lambda x, w: jax.vjp(chain(block), x, w),
    "in a loop": lambda x, w: lax.fori_loop(0, 9, lambda _, x: chain(block)(x, w), x),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_any_other_function_is_inlined(name):
    assert calls_left(NEAR_MISSES[name]) == (0, 0)


def test_a_short_program_is_inlined(monkeypatch):
    monkeypatch.setattr(functions, "LEAST_OPS_IN_ALL", 1000)
    assert calls_left(chain(block)) == (0, 0)


def test_a_block_may_hold_loops_update_its_operand_and_pass_one_on():
    @jax.jit
    def layer(x, w, scale):
        row = lax.fori_loop(0, 5, lambda _, row: jnp.tanh(row @ w), x[0])
        return x.at[1].add(row * scale), scale, jnp.float32(0.5)

    def run(x, w):
        first, scale = x, x[0, 0]
        for n in range(8):
            x, scale, half = layer(x, w[n], scale)
            scale *= half
        return first, x, scale

    assert calls_left(run) == (8, 1)
    assert_close(run, X, W)
    assert np.array_equal(on_keel(run, X, W)[0], X)


def test_explain_lists_the_kernels_of_each_call_and_why_a_function_was_inlined():
    report = jax_keel.explain(chain(block), X, W)
    assert sum("dot_general" in kernel.ops for kernel in report.kernels) == 8
    assert all(kernel.sources for kernel in report.kernels)
    declined = jax_keel.explain(NEAR_MISSES["a constant"], X, W).declined
    assert "one compilation of block" in [x.choice for x in declined]


def test_saved_graphs_hold_the_block(tmp_path):
    with jax_keel.options(save_graphs=str(tmp_path)):
        on_keel(chain(block), X, W)
    assert next(tmp_path.glob("*/*_fuse.mlir")).read_text().count("func.call") == 8


def test_inlining_leaves_out_repeats_only_if_asked():
    def count(merge):
        graph = inline(read(tracing.lower(lambda x: jnp.sin(x) + jnp.sin(x), X)[0]).graph, merge=merge)
        return [op.name for op in graph.ops].count("sine")

    assert (count(True), count(False)) == (1, 2)
