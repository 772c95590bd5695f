"""A matrix that is aligned by chance is copied, so that it can be packed. One that was aligned on purpose is not."""

import jax
import numpy as np
import pytest

from jax_keel import _native
from jax_keel.bridge import borrowing

SHAPE, BYTES = (256, 256), 256 << 10


def matrix(memory):
    return np.frombuffer(memory, np.float32).reshape(SHAPE)


@pytest.mark.parametrize(
    ("make", "is_whole"),
    [
        (lambda: np.zeros(SHAPE, np.float32), True),
        (lambda: np.zeros(BYTES, np.uint8).view(np.float32).reshape(SHAPE), True),
        (lambda: matrix(bytes(BYTES)), True),
        (lambda: matrix(bytearray(BYTES)), True),
        (lambda: matrix(np.zeros(BYTES + 64, np.uint8)[64:]), False),
        (lambda: matrix(memoryview(bytearray(BYTES + 64))[64:]), False),
        (lambda: matrix(_native.empty(BYTES)), False),
        (lambda: np.zeros(BYTES, np.float32), False),
        (lambda: np.zeros((255, 256), np.float32), False),
        (lambda: 1.0, False),
    ],
)
def test_only_a_large_matrix_that_fills_its_block_is_aligned_by_chance(make, is_whole):
    assert borrowing._has_whole_allocation([make()]) is is_whole


@pytest.mark.parametrize("by_chance", [False, True])
def test_keel_copies_such_a_matrix_and_stock_is_left_alone(keel, monkeypatch, by_chance):
    monkeypatch.setattr(borrowing, "_has_whole_allocation", lambda _: by_chance)
    host = matrix(_native.empty(BYTES))
    host[...] = 3
    for device, is_copied in ((keel, by_chance), (jax.devices("cpu")[0], False)):
        x = jax.device_put(host, device)
        assert (x.unsafe_buffer_pointer() != host.ctypes.data) is is_copied
        np.testing.assert_array_equal(x, host)
