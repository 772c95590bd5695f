"""Reads LLVM's objects, and links those for x86-64.

They refer to everything by its distance, so one runs where it lies once those are filled in. That takes a fifth of the
time of LLVM's linker, which would be most of the time of loading a stored program.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Mapping
from typing import NamedTuple

from jax_keel.errors import KeelError

_MACHINE, _X86_64 = slice(18, 20), b"\x3e\0"
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_DISTANCE = struct.Struct("<i")
# Kinds of section, and the flag of one that the code may write to.
_SYMBOL_TABLE, _RELOCATIONS, _WRITABLE = 2, 4, 1
# R_X86_64_PC32 and R_X86_64_PLT32
_TO_DATA, _TO_FUNCTION = 2, 4
# An import may be too far for a call. This is `jmp [rip + 2]`, and the address.
_STUB = struct.Struct("<8sQ")
_JUMP = b"\xff\x25\x02\0\0\0\xcc\xcc"

_protect = ctypes.PyDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Placed(NamedTuple):
    """An object in executable memory, which is freed with this."""

    memory: mmap.mmap
    addresses: dict[str, int]


class Object:
    def __init__(self, image: bytes) -> None:
        (start,), (count,) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<H", image, 0x3C)
        self._image = image
        self._sections = [*map(_Section._make, _SECTION.iter_unpack(image[start : start + count * _SECTION.size]))]
        table = next(x for x in self._sections if x.kind == _SYMBOL_TABLE)
        strings = self._sections[table.link].offset
        # Each symbol's place in the image. And by their names, the numbers of the global ones.
        self._places: list[int] = []
        self.defined: dict[str, int] = {}
        self.needed: dict[str, int] = {}
        for number, (name, _, _, section, value, _) in enumerate(_SYMBOL.iter_unpack(self._contents(table))):
            self._places.append(self._sections[section].offset + value if section < count else 0)
            if number >= table.info:
                text = image[strings + name : image.index(0, strings + name)].decode()
                if text != "_GLOBAL_OFFSET_TABLE_":
                    (self.defined if section else self.needed)[text] = number

    def _contents(self, section: _Section) -> bytes:
        return self._image[section.offset : section.offset + section.size]

    def place(self, imports: Mapping[str, int]) -> Placed | None:
        """None for an object that needs more than distances to its own constants and to functions."""
        is_movable = all(not x.flags & _WRITABLE and x.offset % max(x.alignment, 1) == 0 for x in self._sections)
        if self._image[_MACHINE] != _X86_64 or not is_movable:
            return None
        data, places, imported = bytearray(self._image), self._places.copy(), set(self.needed.values())
        data += bytes(-len(data) % _STUB.size)
        for name, number in self.needed.items():
            places[number] = len(data)
            data += _STUB.pack(_JUMP, imports[name])
        for section in [x for x in self._sections if x.kind == _RELOCATIONS]:
            start = self._sections[section.info].offset
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(self._contents(section)):
                if kind != _TO_FUNCTION and (kind != _TO_DATA or symbol in imported):
                    return None
                _DISTANCE.pack_into(data, start + offset, places[symbol] + addend - start - offset)
        try:
            memory = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError(f"There is no room for {len(data)} bytes of machine code.") from None
        memory.write(data)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if _protect(base, len(data), mmap.PROT_READ | mmap.PROT_EXEC):
            raise KeelError("The system does not let Keel make memory executable. Allow that, as for any JIT compiler.")
        return Placed(memory, {name: base + places[number] for name, number in self.defined.items()})
