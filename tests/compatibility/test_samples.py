"""Seeded samples of what `sweep.py` and `conformance.py` run in full."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from compatibility import cases


@pytest.mark.parametrize("seed", range(5))
def test_jaxs_harnesses_agree_with_stock(seed):
    checked = 0
    for name in random.Random(seed).sample(sorted(cases.harnesses().keys() - cases.KNOWN_DISAGREEMENTS), 10):
        try:
            cases.check_harness(name)
        except cases.StockFails:
            continue
        except Exception as error:
            error.add_note(name)
            raise
        checked += 1
    assert checked


def test_stablehlos_vectors_pass(test_data):
    archive = test_data / "stablehlo-testdata.tar.xz"
    if not archive.exists():
        pytest.skip(f"KEEL_TEST_DATA holds no {archive.name}")
    command = [sys.executable, Path(__file__).with_name("conformance.py"), "--every", "47", archive]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout + process.stderr
