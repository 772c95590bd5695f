"""A target is chosen only on a host that has its features."""

import platform
import types

import llvmlite.binding as llvm
import pytest

from jax_keel import config
from jax_keel.machine import target as targets


def having(target, **changes):
    return dict.fromkeys(target.features, True) | changes


@pytest.fixture
def choose(monkeypatch):
    def choose(machine, features, wanted=None):
        with monkeypatch.context() as patch:
            patch.setattr(platform, "machine", lambda: machine)
            patch.setattr(llvm, "get_host_cpu_features", lambda: features)
            patch.setattr(config, "settings", lambda: types.SimpleNamespace(cpu=wanted))
            return targets.host_target.__wrapped__()

    return choose


@pytest.mark.parametrize("target", targets.TARGETS.values(), ids=targets.TARGETS)
def test_the_best_target_is_chosen_and_each_feature_is_needed(choose, target):
    assert choose(target.architecture, having(target)) is target
    for feature in target.features:
        with pytest.raises(ValueError, match=r"must be one of|is neither"):
            choose(target.architecture, having(target, **{feature: False}), target.name)


def test_a_host_of_which_llvm_knows_nothing_gets_what_its_abi_requires(choose, monkeypatch):
    newer = targets.Target("newer", "aarch64", "generic", (*targets.NEON.features, "bf16"), 16, 32)
    monkeypatch.setattr(targets, "TARGETS", {"newer": newer, **targets.TARGETS})
    assert choose("arm64", {}) is targets.NEON
    assert choose("aarch64", having(targets.NEON)) is targets.NEON
    assert choose("aarch64", having(newer)) is newer
    assert choose("AMD64", {}) is targets.SSE2


def test_a_lesser_target_may_be_named_but_not_a_foreign_one(choose):
    assert choose("x86_64", having(targets.AVX512), "haswell") is targets.AVX2
    with pytest.raises(ValueError, match=r"'neon', but on this machine must be one of haswell, x86-64\."):
        choose("x86_64", having(targets.AVX2), "neon")
    with pytest.raises(ValueError, match="This riscv64 CPU is neither"):
        choose("riscv64", {})
