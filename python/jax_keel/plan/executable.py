"""A program that the runtime has loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_keel import _native
from jax_keel.ir import dtypes
from jax_keel.plan.encode import DTYPE_CODES, encode
from jax_keel.plan.program import Program

# An XLA FFI handler's address or capsule, or `function(inputs, outputs)` on views that last until it returns.
Handler = int | object | Callable[[list[np.ndarray], list[np.ndarray]], None]

_native.set_numpy_types({DTYPE_CODES[name]: dtype.numpy for name, dtype in dtypes.ALL.items()})


@dataclass(frozen=True)
class Users:
    """Marks a handler that may do anything. It is called as XLA would, and its effects keep their order."""

    users_handler: Handler


@dataclass(frozen=True)
class Executable:
    """What the session gives a door."""

    program: _native.Program
    name: str
    serialize: Callable[[], bytes]
    cost: dict[str, float]
    code_bytes: int
    stablehlo: Callable[[], str]
    # Equal for programs that compile to the same, in any process.
    fingerprint: str


def load(
    program: Program | bytes,
    kernels: Sequence[int] = (),
    handlers: Sequence[Handler] = (),
    sites: Any = (),
    keep_alive: object = None,
) -> _native.Program:
    """Binds a program's imports, in the order of its tables.

    `str(sites[task.site])` describes a task, and is asked only for an error or a profile. `keep_alive` lives as long as
    the program, or any launch of it.
    """
    encoded = program if isinstance(program, bytes) else encode(program)
    return _native.load(encoded, kernels, tuple(handlers), sites, keep_alive)
