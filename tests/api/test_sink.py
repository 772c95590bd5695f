import itertools
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.sharding import NamedSharding, PartitionSpec

import jax_keel
from jax_keel import KeelError, _native
from support import meshes


def train(state, batch, control):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(batch["x"] @ w) - batch["y"]) ** 2))(state["w"])
    momentum = 0.9 * state["momentum"] + gradient
    return {"w": state["w"] - 0.1 * momentum, "momentum": momentum}, (loss, gradient[0])


def start():
    return {"w": jnp.full((5, 3), 0.1), "momentum": jnp.zeros((5, 3))}


def data(*sizes):
    rng = np.random.default_rng(0)
    return [{"x": rng.standard_normal((n, 5), np.float32), "y": rng.standard_normal((n, 3), np.float32)} for n in sizes]


def one_by_one(step, state, batches):
    outputs, jitted = [], jax.jit(step)
    for batch in batches:
        state, output = jitted(state, batch, None)
        outputs.append(output)
    return state, jax.tree.map(lambda *x: np.stack(x), *outputs)


def joined(launches):
    return jax.tree.map(lambda *x: np.concatenate(x), *launches)


def assert_close(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-6), actual, expected)


def add(total, batch, control):
    return total + batch.sum(), total


def numbers(count=None):
    return (np.array([n], np.int32) for n in itertools.islice(itertools.count(1), count))


def triangle(n):
    return n * (n + 1) // 2


@pytest.mark.parametrize(("sink_size", "lengths"), [(1, [1] * 16), (7, [7, 7, 2]), (8, [8, 8]), (10**12, [16])])
def test_a_sunk_run_agrees_with_steps_called_one_by_one(sink_size, lengths):
    batches = data(*[4] * 16)
    loop = jax_keel.sink(train, start(), batches, sink_size=sink_size)
    launches = list(loop)
    assert [len(losses) for losses, _ in launches] == lengths and loop.steps == 16
    assert_close((loop.state, joined(launches)), one_by_one(train, start(), batches))


@pytest.mark.parametrize("platform", ["cpu", "keel"])
def test_results_are_on_the_default_device(platform):
    with jax.default_device(jax.devices(platform)[0]):
        loop = jax_keel.sink(add, jnp.int32(0), numbers(3))
        assert next(loop).device.platform == loop.state.device.platform == platform
    assert loop.state == 6


def test_control_counts_steps_and_launches():
    control = joined(jax_keel.sink(lambda state, batch, control: (state, control), (), numbers(5), sink_size=2))
    assert [x.tolist() for x in control] == [[0, 1, 0, 1, 0], [1, 2, 1, 2, 1], [0, 0, 1, 1, 2]]
    assert {x.dtype for x in control} == {np.dtype(np.int32)}


def test_state_and_control_are_updated_at_their_own_addresses(monkeypatch):
    launch, carried, seen = _native.DataQueue.launch, [], []

    def spying(queue, program, carries, finished, *roster):
        carried.append(carries[0])
        launch(queue, program, carries, finished, *roster)

    def step(total, batch, control):
        io_callback(lambda: seen.append([int(x) for x in carried[-1]]), None)
        return add(total, batch, control)

    monkeypatch.setattr(_native.DataQueue, "launch", spying)
    list(jax_keel.sink(step, np.int32(0), numbers(4), sink_size=2))
    assert [x.ctypes.data for x in carried[0]] == [x.ctypes.data for x in carried[1]]
    assert seen == [[0, 0, 0, 0], [1, 1, 0, 1], [0, 0, 1, 3], [1, 1, 1, 6]]


def test_the_initial_state_and_states_that_were_read_stay_valid():
    first = jnp.zeros(64, jnp.int32)
    loop = jax_keel.sink(add, first, numbers(6), sink_size=2)
    states = [first, loop.state, *[loop.state for _ in loop]]
    assert [int(state[0]) for state in states] == [0, 0, 3, 10, 21]


def test_batches_of_other_shapes_are_trained_on():
    batches = data(4, 4, 4, 2, 4, 4, 1)
    loop = jax_keel.sink(train, start(), batches)
    launches = list(loop)
    assert [len(losses) for losses, _ in launches] == [3, 1, 2, 1]
    assert_close((loop.state, joined(launches)), one_by_one(train, start(), batches))


def test_no_batches_means_no_launch():
    loop = jax_keel.sink(lambda *_: 1 / 0, np.int32(5), [])
    assert (list(loop), loop.steps, loop.state) == ([], 0, 5)


def test_a_loader_may_reuse_its_buffer():
    def loader(buffer=np.zeros(3, np.int32)):  # noqa: B008
        for n in range(1, 301):
            buffer[:] = n, 0, 0
            yield buffer[: 1 + n // 150]

    loop = jax_keel.sink(add, np.int32(0), loader(), sink_size=1000)
    assert joined(loop).tolist() == [triangle(n) for n in range(300)]


def test_every_kind_of_array_is_taken_as_jit_takes_it():
    base = np.arange(6).reshape(2, 3)
    batches = [base.astype(np.float32), base.astype(float), jnp.asarray(base, float), base.astype(">f4")]
    batches += [np.asfortranarray(base, np.float32), base.astype(np.float32).repeat(2, 1)[:, ::2]]
    (outputs,) = jax_keel.sink(lambda state, batch, control: (state, batch), (), batches)
    np.testing.assert_array_equal(outputs, np.stack([base] * 6).astype(np.float32), strict=True)


def test_python_numbers_are_weakly_typed():
    def step(state, batch, control):
        return (state[0] * batch + state[1], state[1]), None

    loop = jax_keel.sink(step, (jnp.bfloat16(1), 0.5), [2.0, 3.0])
    assert list(loop) == [None] and loop.state[0] == 8 and loop.state[0].dtype == jnp.bfloat16


def test_torch_tensors_are_batches():
    torch = pytest.importorskip("torch")
    batches = [(torch.full((2,), 1.5, requires_grad=True), torch.ones(2, 3, dtype=torch.bfloat16).T)] * 2
    ((x, y),) = jax_keel.sink(lambda state, batch, control: (state, batch), (), batches)
    assert (x.tolist(), y.shape, y.dtype, y.sum()) == ([[1.5] * 2] * 2, (2, 3, 2), jnp.bfloat16, 12)


def test_random_keys_may_be_in_the_state_the_batch_and_the_output():
    def step(key, batch, control):
        key, used = jax.random.split(key)
        return key, (used, jax.random.bits(batch))

    keys = list(jax.random.split(jax.random.key(1), 3))
    loop = jax_keel.sink(step, jax.random.key(0), keys)
    ((used, bits),), key = loop, jax.random.key(0)
    for position, batch in enumerate(keys):
        key, expected = step(key, batch, None)
        assert used[position] == expected[0] and bits[position] == expected[1]
    assert loop.state == key


def test_the_loader_is_not_pulled_past_a_launch_or_far_ahead_of_the_steps():
    leads = []

    def loader():
        for pulled in itertools.count():
            leads.append(pulled - loop.steps)
            yield np.ones(1 << 19, np.int32)

    loop = jax_keel.sink(add, np.int32(0), loader(), sink_size=20)
    for _ in loop:
        break
    assert (len(leads), loop.steps, loop.state) == (20, 20, 20 << 19) and max(leads) < 2
    next(loop)
    assert len(leads) == loop.steps == 40


def test_the_loader_can_read_the_state():
    def loader():
        for _ in range(10):
            yield np.asarray(loop.state).reshape(1)

    loop = jax_keel.sink(add, np.int32(1), loader())
    assert len(list(loop)) == 1 and loop.state == 1024


@pytest.mark.parametrize("count", [0, 3, 4, 6])
def test_batches_before_a_loaders_error_are_trained_on(count):
    def loader():
        yield from numbers(count)
        raise OSError("no more")

    loop, seen = jax_keel.sink(add, np.int32(0), loader(), sink_size=4), []
    with pytest.raises(OSError, match="no more"):
        for outputs in loop:
            seen += outputs.tolist()
    assert (loop.steps, loop.state, len(seen)) == (count, triangle(count), count)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_callbacks_error_leaves_whole_steps_and_the_loop_can_go_on(ordered):
    faults = [5]

    def check(n):
        if n in faults:
            raise ValueError("bad step")

    def step(state, batch, control):
        state = {"early": state["early"].at[3].add(1), "large": state["large"] + batch, "last": batch[0]}
        io_callback(check, None, state["early"][3], ordered=ordered)
        return state, batch[0]

    first = {"early": np.zeros(999, np.int32), "large": np.zeros(1 << 16, np.int32), "last": np.int32(0)}
    loop = jax_keel.sink(step, first, numbers(9))
    with pytest.raises(Exception, match="bad step"):
        next(loop)
    assert (loop.steps, loop.state["early"][3], loop.state["last"]) == (4, 4, 4)
    assert np.all(np.asarray(loop.state["large"]) == triangle(4))
    faults.clear()
    assert joined(loop).tolist() == list(range(1, 10)) and loop.state["large"][0] == triangle(9)


def interrupt_when(condition):
    def watch():
        while not condition():
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def test_ctrl_c_stops_between_steps():
    def step(state, batch, control):
        return (state[0] + 1, state[1] + batch), None

    ones = itertools.repeat(np.ones(1, np.int32))
    loop = jax_keel.sink(step, (np.zeros(1 << 16, np.int32), np.zeros(1 << 15, np.int32)), ones, sink_size=10**9)
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: loop.steps > 100)
        next(loop)
    assert loop.steps > 100 and all(np.all(np.asarray(x) == loop.steps) for x in loop.state)


@pytest.mark.parametrize("size", [1, 5000])
def test_ctrl_c_gives_up_a_step_that_never_ends(size):
    def step(state, batch, control):
        spun = jax.lax.while_loop(lambda x: x[0] * (batch[0] == 3) > 0, lambda x: jnp.cos(x) + 2, state[1] + 1)
        return (state[0] + batch[0], spun), None

    loop = jax_keel.sink(step, (np.int32(0), np.zeros(size, np.float32)), numbers(5))
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: loop.steps == 2)
        next(loop)
    assert (loop.steps, loop.state[0], set(np.asarray(loop.state[1]))) == (2, 3, {2})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: ({"a": s["a"][:1]}, 0), r"changes state\['a'\] from float32\[2\] to float32\[1\]"),
        (lambda s: ({"a": s["a"] > 0}, 0), r"changes state\['a'\] from float32\[2\] to bool\[2\]"),
        (lambda s: ({"b": s["a"]}, 0), r"adds state\['b'\] and drops state\['a'\]"),
        (lambda s: s, r"must return \(state, output\)"),
    ],
)
def test_a_step_that_changes_the_states_type_is_refused_by_leaf(change, message):
    loop = jax_keel.sink(lambda state, batch, control: change(state), {"a": np.ones(2, np.float32)}, numbers(2))
    with pytest.raises(KeelError, match=message):
        next(loop)
    assert loop.steps == 0 and loop.state["a"].tolist() == [1, 1]


@pytest.mark.parametrize(("platform", "explicit"), [("keel", False), ("keel", True), ("cpu", False)])
def test_a_sharded_state_stays_sharded_and_batches_are_shared_out(platform, explicit):
    mesh = meshes.mesh_of(platform, explicit=explicit, reverse=True, data=2, model=2)
    columns, rows = NamedSharding(mesh, PartitionSpec(None, "model")), []

    def step(state, batch, control):
        def local(x):
            rows.append(len(x))
            return jax.lax.psum(x.sum(0), "data")

        if len(batch) % 2:
            total = batch.sum(0)
        else:
            total = jax.shard_map(local, mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec())(batch)
        return {"w": state["w"] * 2 + total[:, None], "n": state["n"] + 1}, (state["w"].sum(), batch[:2, 0])

    w = np.arange(12, dtype=np.float32).reshape(3, 4)
    batches = [np.arange(3 * n, dtype=np.float32).reshape(n, 3) + k for k, n in enumerate((6, 6, 6, 5))]
    loop = jax_keel.sink(step, {"w": jax.device_put(w, columns), "n": np.int32(0)}, batches, sink_size=2)
    sums, firsts = joined(loop)
    for position, batch in enumerate(batches):
        assert sums[position] == w.sum() and firsts[position].tolist() == batch[:2, 0].tolist()
        w = w * 2 + batch.sum(0)[:, None]
    np.testing.assert_array_equal(loop.state["w"], w)
    assert loop.state["w"].sharding == columns and loop.state["n"] == 4 and set(rows) == {3}


def test_a_data_parallel_run_agrees_with_steps_called_one_by_one():
    batches, everywhere = data(*[8] * 5), NamedSharding(meshes.mesh_of(data=4), PartitionSpec())
    loop = jax_keel.sink(train, jax.device_put(start(), everywhere), batches, sink_size=3)
    outputs = joined(loop)
    assert_close((loop.state, outputs), one_by_one(train, start(), batches))


def test_an_error_on_one_device_leaves_whole_steps_on_all():
    def check(n):
        if n == 3:
            time.sleep(0.05)
            raise ValueError("bad step")

    def step(state, batch, control):
        jax.debug.callback(check, batch[0])
        return state + batch[0], None

    split = NamedSharding(meshes.mesh_of(data=4), PartitionSpec("data"))
    loop = jax_keel.sink(step, jax.device_put(np.zeros(4096, np.int32), split), numbers(5))
    with pytest.raises(Exception, match="bad step"):
        next(loop)
    assert loop.steps == 2 and set(np.asarray(loop.state)) == {3}


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="sink_size is 0"):
        jax_keel.sink(add, 0, [], sink_size=0)
    with pytest.raises(KeelError, match="Put its value in the state"):
        reference = jax.new_ref(jnp.zeros(2))
        next(jax_keel.sink(lambda state, batch, control: (state, reference[0]), 0, [0]))
    with pytest.raises(TypeError, match=r"batch\['name'\] is a str"):
        next(jax_keel.sink(add, 0, [{"name": "cat"}]))


def test_the_progress_bar_moves_during_a_launch(capsys):
    def loader():
        for batch in numbers(4):
            time.sleep(0.06)
            yield batch

    assert len(list(jax_keel.sink(add, np.int32(0), loader(), progress=True))) == 1
    shown = capsys.readouterr().err
    assert "4step" in shown and any(f"{n}step" in shown for n in (1, 2, 3))


def test_leaves_that_are_no_arrays_stay_as_they_are():
    def step(state, batch, control):
        return state | {"x": state["function"](state["x"] + batch) * len(state["name"])}, None

    loop = jax_keel.sink(step, {"function": jnp.abs, "name": "ab", "x": np.float32(-3)}, np.ones(2, np.float32))
    list(loop)
    assert loop.state == {"function": jnp.abs, "name": "ab", "x": 10}
    with pytest.raises(KeelError, match=r"changes state\[0\] from 'ab' to 'abab'. Only arrays can change"):
        next(jax_keel.sink(lambda state, batch, control: ([state[0] * 2], None), ["ab"], [0]))


def test_an_equinox_models_numbers_stay_static_unless_the_step_changes_them():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        dropout: eqx.nn.Dropout
        weight: jax.Array
        calls: int

    def step(model, batch, control):
        assert model.dropout.inference is True and model.dropout.p == 0.5
        return Model(model.dropout, model.weight + model.dropout(batch), model.calls + 1), None

    loop = jax_keel.sink(step, Model(eqx.nn.Dropout(0.5, inference=True), jnp.zeros(2), 0), np.ones((3, 2), np.float32))
    list(loop)
    assert loop.state.weight.tolist() == [3, 3] and loop.state.calls == 3 and loop.state.dropout.inference is True
