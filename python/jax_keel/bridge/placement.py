"""Reads which devices run a program from XLA's compile options, a protocol buffer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

# Field numbers, each in the message that the one before it names.
_BUILD_OPTIONS, _DEVICE_ASSIGNMENT, _PARTITION, _DEVICES = 3, 9, 3, 1
_OVERRIDES = 7
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# One replica of one partition, on device 0.
_FIRST_DEVICE = b"\x08\x01\x10\x01\x1a\x03\x0a\x01\x00"


@dataclass(frozen=True)
class Placement:
    """Which devices run a program: `replicas` rows of them. The rest is the same in XLA's own encodings."""

    devices: list[int]
    replicas: int
    assignment: bytes
    options: bytes


def read_placement(options: bytes) -> Placement:
    """jaxlib would first parse some hundred debug options, and its bindings do not show the devices."""
    assignment = next(_fields(next(_fields(options, _BUILD_OPTIONS), b""), _DEVICE_ASSIGNMENT), _FIRST_DEVICE)
    partitions = [[*_varints(b"".join(_fields(part, _DEVICES)))] for part in _fields(assignment, _PARTITION)]
    devices = [device for replica in zip(*partitions, strict=True) for device in replica]
    return Placement(devices, len(partitions[0]), assignment, options)


def has_compiler_options(options: bytes) -> bool:
    """Whether the program has passed any to `jit` or `compile`."""
    return next(_fields(options, _OVERRIDES), None) is not None


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = shift = 0
    while (byte := data[position]) >= 0x80:
        number, shift, position = number | (byte & 0x7F) << shift, shift + 7, position + 1
    return number | byte << shift, position + 1


def _varints(data: bytes) -> Iterator[int]:
    position = 0
    while position < len(data):
        number, position = _varint(data, position)
        yield number


def _fields(message: bytes, wanted: int) -> Iterator[bytes]:
    """The contents of the fields of this number that are messages or packed numbers."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        field, kind = divmod(tag, 8)
        if kind == _VARINT:
            _, position = _varint(message, position)
        elif kind == _DELIMITED:
            length, start = _varint(message, position)
            position = start + length
            if field == wanted:
                yield message[start:position]
        else:
            position += _FIXED_BYTES[kind]
