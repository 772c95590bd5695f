"""The schedules that AVX-512 gets run on every machine: natively where it has that, and else lowered for the host."""

import dataclasses

import pytest

from jax_keel.driver import session
from jax_keel.machine.target import AVX512, host_target
from support.other_cpus import PROGRAMS, listed_case, random_case


@pytest.fixture(autouse=True)
def avx512(monkeypatch):
    target = host_target()
    if not set(AVX512.features) <= set(target.features):
        shaping = ("vector_bytes", "vector_registers", "cheap_masks", "l1_bytes", "l2_bytes")
        target = dataclasses.replace(target, **{name: getattr(AVX512, name) for name in shaping})
    monkeypatch.setattr(session, "host_target", lambda: target)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_that_fill_its_tiles_and_vectors(name):
    listed_case(name).check()


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    random_case(seed).check()
