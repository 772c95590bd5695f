"""Seeded samples of what `sweep.py` and `conformance.py` run in full."""

import random
import re
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies

from compatibility import cases
from random_programs import random_program

# Their results depend on the order of equal keys, which is left open. docs/compatibility.md lists them.
UNSPECIFIED = re.compile("approx_top_k.*bfloat16|sort_multiple_arrays.*isstable_False")


@pytest.mark.parametrize("seed", range(5))
def test_jaxs_harnesses_agree_with_stock(seed):
    checked = 0
    for name in random.Random(seed).sample(
        sorted(name for name in cases.harnesses() if not UNSPECIFIED.match(name)), 10
    ):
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
    max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(strategies.randoms(use_true_random=False).map(random_program))
def test_random_programs_agree_fused_op_by_op_and_on_stock(program):
    cases.check_program(program)


def test_stablehlos_vectors_pass(test_data):
    archive = test_data / "stablehlo-testdata.tar.xz"
    if not archive.exists():
        pytest.skip(f"KEEL_TEST_DATA holds no {archive.name}")
    command = [sys.executable, Path(__file__).with_name("conformance.py"), "--every", "47", archive]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout + process.stderr
