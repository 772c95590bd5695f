"""Programs written by hand, through the encoder and the runtime."""

import gc
import weakref

import numpy as np
import pytest

from jax_keel import KeelError, _native
from jax_keel.ir.dtypes import BOOL, F32, I32
from jax_keel.plan.encode import encode
from jax_keel.plan.executable import load
from jax_keel.plan.program import Call, Case, Copy, Operand, Port, Program, Space, While

VECTOR = Port(F32, (4,))
X = np.arange(4, dtype=np.float32)
ARGUMENT, RESULT, CONSTANT = (
    Operand(space, 0, 0, F32, (4,)) for space in (Space.ARGUMENT, Space.RESULT, Space.CONSTANT)
)
FLAG = Operand(Space.ARENA, 0, 0, BOOL, ())


def double(inputs, outputs):
    outputs[0][...] = 2 * inputs[0]


def is_small(inputs, outputs):
    outputs[0][...] = inputs[0].sum() < 100


def program(*tasks, arguments=(VECTOR,), donor=None):
    results = [Port(F32, (4,), donor)]
    return Program(list(arguments), results, list(tasks), [X + 10], handlers=["double", "is_small"], arena_bytes=1)


def loaded(*tasks, **ports):
    return load(program(*tasks, **ports), (), [double, is_small], ["first", "second"])


DOUBLE = Call(0, (RESULT,), (RESULT,), site=1)


def test_loops_run_by_count_or_by_condition():
    counted = loaded(Copy(ARGUMENT, RESULT), While([], None, [DOUBLE], trip_count=3))
    np.testing.assert_array_equal(counted.run([X]), [8 * X])
    tested = loaded(While([Call(1, (RESULT,), (FLAG,))], FLAG, [DOUBLE]), donor=0)
    np.testing.assert_array_equal(tested.run([X]), [32 * X])
    np.testing.assert_array_equal(X, [0, 1, 2, 3])


@pytest.mark.parametrize(("index", "expected"), [(0, X), (1, X + 10), (-5, X + 10)])
def test_a_case_takes_its_last_branch_when_out_of_range(index, expected):
    case = Case(Operand(Space.ARGUMENT, 1, 0, I32, ()), [[Copy(ARGUMENT, RESULT)], [Copy(CONSTANT, RESULT)]])
    np.testing.assert_array_equal(loaded(case, arguments=(VECTOR, Port(I32, ()))).run([X, np.int32(index)]), [expected])


def test_a_result_in_its_donors_memory_is_updated_in_place():
    state = _native.empty(X.nbytes).view(np.float32)
    state[:] = X
    loaded(DOUBLE, donor=0).run_into([state], [state])
    np.testing.assert_array_equal(state, 2 * X)


def test_timings_count_each_task_that_ran():
    _, timings = loaded(Copy(ARGUMENT, RESULT), While([], None, [DOUBLE], trip_count=3)).run_timed([X])
    assert [(site, runs) for site, _, _, _, runs in timings] == [(0, 1), (1, 3)]


def test_a_callbacks_own_exception_is_raised():
    def fail(inputs, outputs):
        inputs[0][0] = 1

    with pytest.raises(ValueError, match="read-only"):
        load(program(DOUBLE), (), [fail, fail]).run([X])


def test_a_program_keeps_its_imports_alive_and_no_longer():
    def handler(inputs, outputs):
        pass

    reference, kept = weakref.ref(handler), load(program(DOUBLE), (), [handler, handler])
    del handler
    gc.collect()
    assert reference() is not None
    del kept
    assert reference() is None


def test_what_does_not_fit_is_refused():
    with pytest.raises(KeelError, match="writes what is read-only"):
        loaded(Copy(CONSTANT, ARGUMENT))
    with pytest.raises(KeelError, match="malformed"):
        load(encode(program(DOUBLE))[:-8], (), [double, is_small])
    with pytest.raises(ValueError, match="16 bytes"):
        loaded(DOUBLE).run([X[:2]])
