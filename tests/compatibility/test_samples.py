"""Seeded samples of what `sweep.py` runs in full."""

import random

import hypothesis
import pytest
from hypothesis import strategies

from compatibility import cases
from random_programs import random_program


@pytest.mark.parametrize("seed", range(8))
def test_jaxs_harnesses_agree_with_stock(seed):
    checked = 0
    for name in random.Random(seed).sample(sorted(cases.harnesses()), 10):
        try:
            cases.check_harness(name)
        except cases.StockFails:
            continue
        except Exception as error:
            error.add_note(name)
            raise
        checked += 1
    assert checked


@hypothesis.settings(
    max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(strategies.randoms(use_true_random=False).map(random_program))
def test_random_programs_agree_fused_op_by_op_and_on_stock(program):
    cases.check_program(program)
