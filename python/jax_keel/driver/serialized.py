"""The serialised executable: the StableHLO, which any Keel can rebuild from, and one build's product.

    magic   version   then parts, each as: length, checksum, bytes

Every version must keep that frame, and the StableHLO as its first part. All else may change with the version.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence

from jax_keel.errors import KeelError

VERSION = 1

_MAGIC = b"KEELEXEC"
_HEADER = struct.Struct("<8sI")
_PART = struct.Struct("<QI")


def join(parts: Sequence[bytes]) -> bytes:
    return b"".join(piece for part in parts for piece in (_PART.pack(len(part), zlib.crc32(part)), part))


def split(data: bytes, start: int = 0) -> tuple[list[bytes], bool]:
    """The parts up to the first damaged one, and whether that is all of them."""
    parts = []
    while start + _PART.size <= len(data):
        length, checksum = _PART.unpack_from(data, start)
        part = data[start + _PART.size : start + _PART.size + length]
        if len(part) != length or zlib.crc32(part) != checksum:
            break
        parts.append(part)
        start += _PART.size + length
    return parts, start == len(data)


def pack(code: bytes, product: Sequence[bytes]) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION) + join([code, *product])


def unpack(data: bytes) -> tuple[bytes, list[bytes]]:
    """The StableHLO, and the product if it is whole and of this version."""
    advice = "Compile the function again."
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise KeelError(f"These bytes are not an executable that Keel serialised. {advice}")
    parts, is_whole = split(data, _HEADER.size)
    if not parts or not parts[0]:
        raise KeelError(f"The serialised executable is truncated or corrupt. {advice}")
    return parts[0], parts[1:] if is_whole and _HEADER.unpack_from(data)[1] == VERSION else []
