"""Work is shared only where that pays, and chunks are rated for all thread counts at once."""

import math

from jax_keel.machine import costs, splitting


def test_short_work_stays_on_the_calling_thread():
    least = costs.seconds(splitting.PARALLEL_CYCLES)
    assert [splitting.grain(100, x) for x in (0, 0.99 * least, 1.01 * least, 1.0, math.inf)] == [100, 100, 50, 1, 1]


def test_streamed_bytes_hide_behind_cycles_and_copied_ones_do_not():
    assert costs.seconds(1000, streamed=1000) == costs.seconds(1000) < costs.seconds(1000, copied=1000)
    assert costs.seconds(1, streamed=1000) == costs.seconds(2, streamed=1000) > costs.seconds(2)


def test_chunks_that_leave_threads_idle_are_rated_worse():
    one, three, many = (splitting.score(chunks, 1e8, 0) for chunks in (1, 3, 64))
    assert one > three > many >= 1e8
