"""What Keel knows of each CPU, and every tuning constant with its reason."""

import dataclasses
import functools
import platform
from dataclasses import dataclass

from jax_keel import config


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    llvm_cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    vector_registers: int
    has_fma: bool = True
    # Masked loads and stores cost no more than plain ones, so a loop needs no separate tail.
    cheap_masks: bool = False
    has_bf16_dot: bool = False
    # The smallest caches found in each class of CPU. They are not probed, because blocking decides the
    # order of sums, and results must not depend on which core a process starts on.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    def lanes(self, element_bytes: int) -> int:
        return max(self.vector_bytes // element_bytes, 1)


_AVX2_FEATURES = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "popcnt")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd")

SSE2 = Target("x86-64", "x86_64", "x86-64", (), 16, 16, has_fma=False, l2_bytes=256 << 10)
AVX2 = Target("haswell", "x86_64", "haswell", _AVX2_FEATURES, 32, 16, l2_bytes=256 << 10)
AVX512 = Target("skylake-avx512", "x86_64", "skylake-avx512", _AVX512_FEATURES, 64, 32, True, True, l2_bytes=1 << 20)
AVX512_BF16 = dataclasses.replace(
    AVX512, name="cooperlake", llvm_cpu="cooperlake", features=(*_AVX512_FEATURES, "avx512bf16"), has_bf16_dot=True
)
NEON = Target("neon", "aarch64", "generic", ("neon",), 16, 32, l1_bytes=64 << 10)

# Best first within each architecture.
TARGETS = {target.name: target for target in (AVX512_BF16, AVX512, AVX2, SSE2, NEON)}

# Of every buffer, in bytes: a cache line, and the widest vector.
ALIGNMENT = 64
# A kernel that takes less than this runs on the calling thread: a fork and join costs about a microsecond
# with spinning workers, and the other core's cache starts cold.
PARALLEL_SECONDS = 4e-6
# The least work that a worker claims at once, so that claiming stays a small part of it.
GRAIN_SECONDS = 2e-6
# Turns a schedule's count of cycles into seconds. Only decisions depend on it, never results.
CYCLE_SECONDS = 0.3e-9


def _host_supports(target: Target) -> bool:
    import llvmlite.binding as llvm

    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())
    if machine != target.architecture:
        return False
    return machine == "aarch64" or all(map(llvm.get_host_cpu_features().get, target.features))


@functools.cache
def host_target() -> Target:
    """The best target that this machine runs, or the one that JAX_KEEL_CPU names."""
    wanted = config.settings().cpu
    if wanted in TARGETS and _host_supports(TARGETS[wanted]):
        return TARGETS[wanted]
    if wanted is None and (best := next(filter(_host_supports, TARGETS.values()), None)):
        return best
    usable = [name for name, target in TARGETS.items() if _host_supports(target)]
    if not usable:
        raise ValueError(f"Keel runs on x86-64 and aarch64, but this machine is {platform.machine()}.")
    raise ValueError(f"JAX_KEEL_CPU is {wanted!r}, but on this machine must be one of {', '.join(usable)}.")
