"""Has `device_put` copy a large matrix whose memory is aligned only by chance.

The plugin borrows aligned memory, and keeps no packed copy of what it borrows. `malloc` aligns one block in four, so a
quarter of a model's weights would be packed anew at every call, and another quarter in the next process.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_keel.bridge import backends, hooks

# No smaller array gets a packed copy.
_LEAST_BYTES = 256 << 10


def install() -> None:
    hooks.wrap("jaxlib.xla_client:batched_device_put", _put)


def _put(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A sixth argument would be `force_copy`."""
    if 4 <= len(arguments) <= 5 and _has_whole_allocation(arguments[2]):
        if all(backends.is_keel(device.client) for device in arguments[3]):
            keywords.setdefault("force_copy", True)
    return stock(*arguments, **keywords)


def _has_whole_allocation(shards: Sequence[Any]) -> bool:
    """Whether the first is all of a block from NumPy or Python. Whoever wants alignment takes a part of one."""
    owner = x = shards[0] if shards else None
    if not isinstance(x, np.ndarray) or x.nbytes < _LEAST_BYTES or x.ndim < 2:
        return False
    while isinstance(owner, np.ndarray) and not owner.flags.owndata:
        owner = owner.base
    owner = owner.obj if isinstance(owner, memoryview) else owner
    if isinstance(owner, np.ndarray):
        return owner.flags.owndata and owner.nbytes == x.nbytes
    return isinstance(owner, (bytes, bytearray)) and len(owner) == x.nbytes
