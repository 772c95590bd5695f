"""What Keel knows of each CPU, and which of them this machine is."""

import ctypes
import functools
import os
import platform
from dataclasses import dataclass, replace

from jax_keel import config


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    llvm_cpu: str
    # By LLVM's names. The host must have them all, and they decide which rows of the ISA's table apply.
    features: tuple[str, ...]
    vector_bytes: int
    vector_registers: int
    has_fma: bool = True
    # Masked loads and stores cost no more than plain ones, so a loop needs no separate tail.
    cheap_masks: bool = False
    # A dot of 8-bit integers has an instruction of its own if this divides its depth. Zero if it never has.
    byte_dot_depth: int = 0
    # The smallest caches found in each class of CPU. They are not probed, because blocking decides the
    # order of sums, and results must not depend on which core a process starts on.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    def lanes(self, element_bytes: int) -> int:
        return max(self.vector_bytes // element_bytes, 1)


_AVX2_FEATURES = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "popcnt")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd")
# Every ABI for AArch64 requires these.
_ARMV8_FEATURES = ("fp-armv8", "neon")

SSE2 = Target("x86-64", "x86_64", "x86-64", (), 16, 16, has_fma=False, byte_dot_depth=2, l2_bytes=256 << 10)
AVX2 = Target("haswell", "x86_64", "haswell", _AVX2_FEATURES, 32, 16, byte_dot_depth=2, l2_bytes=256 << 10)
AVX_VNNI = replace(AVX2, name="alderlake", features=(*_AVX2_FEATURES, "avxvnni"))
AVX512 = Target("skylake-avx512", "x86_64", "skylake-avx512", _AVX512_FEATURES, 64, 32, True, True, 2, l2_bytes=1 << 20)
AVX512_VNNI = replace(AVX512, name="cascadelake", llvm_cpu="cascadelake", features=(*_AVX512_FEATURES, "avx512vnni"))
AVX512_BF16 = replace(AVX512, name="cooperlake", llvm_cpu="cooperlake", features=(*AVX512_VNNI.features, "avx512bf16"))
NEON = Target("neon", "aarch64", "generic", _ARMV8_FEATURES, 16, 32, l1_bytes=64 << 10)
NEON_DOT = replace(NEON, name="neon-dotprod", features=(*_ARMV8_FEATURES, "dotprod"), byte_dot_depth=4)

# Best first within each architecture.
TARGETS = {target.name: target for target in (AVX512_BF16, AVX512_VNNI, AVX512, AVX_VNNI, AVX2, SSE2, NEON_DOT, NEON)}

# Of every buffer, in bytes: a cache line, and the widest vector.
ALIGNMENT = 64


def _has_arm_dot_product() -> bool:
    """LLVM does not always look for it. Linux says so in a bit of AT_HWCAP."""
    at_hwcap, asimddp = 16, 1 << 20
    return os.uname().machine == "aarch64" and bool(ctypes.CDLL(None).getauxval(at_hwcap) & asimddp)


def _host_supports(target: Target) -> bool:
    import llvmlite.binding as llvm

    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())
    # LLVM may know nothing of an Arm host, as on macOS. Then only what the ABI requires is taken to be there.
    found = dict(llvm.get_host_cpu_features())
    if machine == target.architecture == "aarch64" and "dotprod" in target.features:
        found.setdefault("dotprod", _has_arm_dot_product())
    return machine == target.architecture and all(found.get(x, x in _ARMV8_FEATURES) for x in target.features)


@functools.cache
def host_target() -> Target:
    """The best target that this machine runs, or the one that JAX_KEEL_CPU names."""
    wanted, usable = config.settings().cpu, [name for name, target in TARGETS.items() if _host_supports(target)]
    if not usable:
        raise ValueError(f"Keel runs on x86-64, and on aarch64 with NEON. This {platform.machine()} CPU is neither.")
    if wanted not in (None, *usable):
        raise ValueError(f"JAX_KEEL_CPU is {wanted!r}, but on this machine must be one of {', '.join(usable)}.")
    return TARGETS[wanted or usable[0]]
