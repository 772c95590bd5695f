import inspect
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jax_keel

pytestmark = pytest.mark.usefixtures("keel")
X = np.array([1.0, -2.0, 3.0], np.float32)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_check_nans.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def failure(function, *arguments, mode=True, **keywords):
    with jax_keel.options(check_nans=mode), pytest.raises(FloatingPointError) as caught:
        jax.jit(function, **keywords)(*arguments)
    return str(caught.value)


def test_the_first_op_is_named_with_its_line_scope_and_operands():
    def function(x):
        with jax.named_scope("head"):
            y = jnp.log(x)
        return jnp.sqrt(-x) + y @ jnp.ones((3, 3))

    message = failure(function, X)
    assert f"log at {line_of(function, 'jnp.log')} in head" in message
    assert "float32[3]: min -2, max 3" in message


def test_a_masked_nan_is_neither_an_error_nor_blamed():
    def masked(x):
        return jnp.where(x > 0, jnp.log(x), 0)

    with jax_keel.options(check_nans=True):
        np.testing.assert_allclose(jax.jit(masked)(X), np.log([1, 1, 3]), rtol=1e-6)
    assert "made by sqrt" in failure(lambda x: (jnp.log(x) + jnp.sqrt(2 - x))[::2], X)


def test_each_enclosing_loop_gives_its_iteration():
    def function(x):
        def outer(total, i):
            def inner(j, y):
                return y + lax.cond(i > 3, lambda: jnp.sqrt(jnp.where((i == 37) & (j == 5), -x, x * x)), lambda: x)

            return lax.fori_loop(0, 8, inner, total), None

        return lax.scan(outer, x, jnp.arange(50))[0]

    message = failure(function, X)
    assert f"sqrt at {line_of(function, 'jnp.sqrt')}" in message
    assert message.index("iteration 37 ") < message.index("iteration 5 ")


def test_the_overflow_that_led_to_it_is_named_too():
    def function(x):
        big = jnp.exp(40 * x)
        return big / big.sum()

    message = failure(function, X)
    assert f"made by divide at {line_of(function, 'big /')}" in message
    assert f"infinity led to it, which was first made by exponential at {line_of(function, 'jnp.exp')}" in message


def test_a_nan_in_an_argument_is_said_to_be_there():
    assert "already in argument 1" in failure(lambda x, y: x + y, X, X * np.nan)


def test_a_donated_argument_is_replayed_as_it_was():
    assert "min -1, max 4" in failure(lambda x: jnp.log(x + 1), jnp.asarray(X), donate_argnums=0)


def test_a_replay_repeats_no_effect_and_uses_recorded_results():
    calls = []

    def draw():
        calls.append(None)
        return np.float32(6 - len(calls))

    def function(x):
        first = io_callback(draw, x[0], ordered=True)
        return lax.fori_loop(0, 9, lambda _, y: y + jnp.sqrt(io_callback(draw, x[0], ordered=True)), x * first)

    assert "iteration 5 " in failure(function, X)
    assert len(calls) == 10


@pytest.mark.parametrize("mode", [True, "all"])
def test_a_sunk_loop_is_checked_step_by_step_and_keeps_its_state(mode):
    batches = [np.float32(value) for value in (4, 9, -1, 16)]
    with jax_keel.options(check_nans=mode):
        loop = jax_keel.sink(
            lambda state, batch, _: (state + jnp.sqrt(batch), None), np.float32(0), batches, sink_size=2
        )
        with pytest.raises(FloatingPointError, match="(?s)made by sqrt at .* iteration 0 of .* iteration 2 "):
            list(loop)
    assert (loop.steps, float(loop.state)) == (2, 5.0)


def test_it_acts_on_functions_called_before_and_ends_with_its_block():
    function = jax.jit(jnp.log)
    function(X)
    with jax_keel.options(check_nans=True), pytest.raises(FloatingPointError):
        function(X)
    assert np.isnan(function(X)[1])


def test_a_nan_is_traced_through_a_callback():
    assert "made by log" in failure(lambda x: jax.pure_callback(np.negative, x, jnp.log(x)), X)


def test_on_several_devices_the_one_that_made_it_explains():
    source = """if True:
        import jax, jax.numpy as jnp, jax_keel
        mesh = jax.make_mesh((2,), ("i",))
        f = jax.jit(jax.shard_map(lambda x: jax.lax.psum(jnp.log(x), "i"), mesh=mesh, out_specs=jax.P()))
        place = lambda *values: jax.device_put(jnp.array(values), jax.NamedSharding(mesh, jax.P("i")))
        print([kernel.name for kernel in jax_keel.explain(f, place(1.0, 1.0)).kernels])
        with jax_keel.options(check_nans=True):
            print(f(place(1.0, 1.0)))
            for x in (place(1.0, -2.0), place(-3.0, 1.0)):
                try:
                    f(x)
                except FloatingPointError as error:
                    print(error)"""
    environment = os.environ | {"JAX_PLATFORMS": "keel", "JAX_KEEL_DEVICES": "2"}
    output = subprocess.check_output([sys.executable, "-c", source], env=environment, text=True, timeout=120)
    assert "keel_all_reduce" in output
    assert "[0.]" in output
    assert re.findall(r"made by log at .*\n.*min (-\d)", output) == ["-2", "-3"]


@pytest.mark.parametrize("mode", [True, "all"])
@pytest.mark.parametrize("prepare", [jax.jit, lambda f: f, lambda f: jax.jit(f).lower(X).compile(), jax_keel.jit])
def test_the_error_is_the_same_after_clean_calls(prepare, mode):
    with jax_keel.options(check_nans=mode):
        function = prepare(jnp.sqrt)
        for _ in range(2):
            np.testing.assert_array_equal(function(X * X), abs(X))
            with pytest.raises(FloatingPointError, match="made by sqrt"):
                function(X)


@pytest.mark.parametrize("mode", [True, "all"])
def test_an_op_is_named_by_the_function_that_was_called(mode):
    message = failure(lambda a: jnp.linalg.cholesky(a) * 2, np.diag(X), mode=mode)
    assert re.search(r"made by cholesky (\(in its \w+\) )?at test_check_nans.py", message) and "select" not in message
    assert "operand 0: float32[3, 3]: min -2, max 3" in message and "operand 1" not in message
    assert "made by softmax" in failure(lambda x: jax.nn.softmax(x), X * np.inf, mode=mode)


def test_all_stops_at_a_masked_nan_before_any_later_effect_or_endless_loop():
    seen = []

    def function(x):
        def step(x):
            root = jnp.where(x > 0, jnp.sqrt(x), 0)
            jax.debug.callback(seen.append, root)
            return x - 1

        return lax.while_loop(lambda x: x[0] != 0.25, step, x)

    message = failure(function, X + 4.5, mode="all")
    assert re.match(rf"A NaN was made by sqrt at {line_of(function, 'jnp.sqrt')}, in iteration 3 ", message)
    assert len(seen) == 3


def test_all_allows_nans_that_were_given_or_that_jax_masks_itself():
    def function(x, y):
        padded = jnp.full(5, jnp.nan).at[:3].set(y)
        return jnp.nansum(2 * x) + jnp.nanmean(padded) + jnp.exp(jnp.logaddexp(-y * jnp.inf, -y * jnp.inf))

    missing = np.array([1, np.nan, 2], np.float32)
    with jax_keel.options(check_nans="all"):
        np.testing.assert_array_equal(jax.jit(function)(missing, abs(X)), [8] * 3)
    assert "made by log" in failure(lambda x: jnp.nansum(jnp.log(x)), missing - 1.5, mode="all")
    assert "already in argument 0" in failure(lambda x: x + 1, missing, mode="all")


def test_a_library_function_is_named_beside_the_users_line_and_the_stack_on_request():
    optax = pytest.importorskip("optax")

    def function(x):
        return optax.cosine_similarity(x * 0, x)

    place = rf"made by divide at {line_of(function, 'optax.')} \(cosine_similarity at optax/losses/\w+.py:\d+\)"
    assert re.search(place, message := failure(function, X)) and "File" not in message
    with jax_keel.options(stacks=True):
        assert re.search(r'in \S*function\n  File ".*optax.*", line \d+, in cosine_similarity$', failure(function, X))
