"""A seeded sample of what `make fuzz` runs, and that the generator can tell who is to blame."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jax_keel.driver import session
from jax_keel.ir import ops
from jax_keel.ir.rewrite import rewrite, rule
from support.generator import coverage, program_of, thresholds
from support.generator.check import Fault, check
from support.generator.shrink import shrink


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_no_stage_changes_a_random_programs_results(seed):
    check(program_of(seed), every_stage=True)


def test_random_programs_give_right_results_and_the_same_bits_on_any_threads():
    """In other processes, since the number of threads is fixed for each."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])}
    command = [sys.executable, "-m", "support.generator", "0", "200", "--shrink", "2"]
    process = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert process.returncode == 0 and "200 passed" in process.stdout, process.stdout + process.stderr


def test_every_threshold_exists():
    assert [path for group in thresholds.GROUPS for path in group if not thresholds.holders(path)] == []


def test_a_wrong_rule_is_counted_found_blamed_on_its_stage_and_shrunk(monkeypatch):
    @rule(ops.Subtract)
    def commute_difference(op):
        x, y = op.operands
        return ops.Add.of(y, ops.Negate.of(x))

    wrong = lambda stage: dataclasses.replace(stage, run=lambda graph, _: rewrite(graph, commute_difference))
    monkeypatch.setattr(session, "STAGES", [wrong(x) if x.name == "buckets" else x for x in session.STAGES])
    with coverage.counting() as counts, pytest.raises(Fault) as caught:
        for seed in range(100):
            check(program := program_of(seed))
    assert caught.value.stage == "buckets" and counts["rule commute_difference"] > 0
    smaller, fault = shrink(program, caught.value)
    assert fault.stage == "buckets" and len(smaller.main.lines()) <= 4 and not smaller.thresholds
