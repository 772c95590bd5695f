import csv
import random

import numpy as np
import pytest

import jax_keel
from jax_keel.plan.program import Space
from support.fused_graphs import build, compute, plan


def arena_size(buffers, offsets):
    """Fails if buffers that are live together overlap."""
    lower, upper, size = np.array(buffers).T
    begin, end = np.array(offsets), offsets + size
    meet = np.maximum.outer(lower, lower) < np.minimum.outer(upper, upper)
    overlap = np.maximum.outer(begin, begin) < np.minimum.outer(end, end)
    assert begin.min() >= 0 and not np.triu(meet & overlap, 1).any()
    return end.max()


def most_live(buffers):
    return max(sum(size for lower, upper, size in buffers if lower <= time < upper) for time, _, _ in buffers)


def random_buffers(count, sizes):
    rng = random.Random(count)
    lowers = [rng.randrange(-count, count) for _ in range(count)]
    return [(lower, lower + rng.randint(1, 40), rng.choice(sizes)) for lower in lowers]


def test_buffers_that_only_touch_share_memory():
    assert jax_keel.plan_memory([(0, 1, 8), (1, 2, 8), (2, 2, 8), (0, 9, 0)]) == [0, 0, 0, 0]
    assert jax_keel.plan_memory([]) == []


def test_equal_sizes_are_packed_perfectly():
    buffers = random_buffers(500, [64])
    assert arena_size(buffers, jax_keel.plan_memory(buffers)) == most_live(buffers)


@pytest.mark.parametrize("count", [10, 100, 1000])
def test_mixed_sizes_are_packed_closely_reproducibly_and_aligned(count):
    buffers = random_buffers(count, [64, 128, 192, 1024, 4096])
    offsets = jax_keel.plan_memory(buffers)
    assert arena_size(buffers, offsets) <= 1.1 * most_live(buffers)
    assert offsets == jax_keel.plan_memory(np.array(buffers))
    assert all(offset % 64 == 0 for offset in offsets)


def test_searching_on_never_loses(test_data):
    for path in sorted((test_data / "minimalloc").glob("*.csv")):
        with path.open() as file:
            buffers = [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]
        quick, slow = (arena_size(buffers, jax_keel.plan_memory(buffers, seconds=seconds)) for seconds in (0, 0.05))
        assert slow <= quick <= 1.23 * int(path.suffixes[0][1:])


@pytest.mark.parametrize(
    ("buffer", "error"),
    [((0, 1), TypeError), ((0, 1, 2.5), TypeError), (7, TypeError), ((2, 1, 8), ValueError), ((0, 1, -1), ValueError)],
)
def test_a_bad_buffer_is_named(buffer, error):
    with pytest.raises(error, match="Buffer 1 is"):
        jax_keel.plan_memory([(0, 1, 8), buffer])


def test_sizes_that_would_overflow_are_refused():
    with pytest.raises(ValueError, match="add up to less"):
        jax_keel.plan_memory([(0, 1, 1 << 61)] * 4)


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "5"])
def test_bad_seconds_are_refused(seconds):
    with pytest.raises(ValueError, match="seconds is"):
        jax_keel.plan_memory([], seconds=seconds)


def test_a_result_holds_temporaries_until_it_is_written():
    program = plan(build([256], lambda x: compute(compute(compute(compute(x, size=128)), size=16), size=256)))
    assert [task.outputs[0].space for task in program.tasks[:2]] == [Space.RESULT] * 2
    assert program.arena_bytes == 64
