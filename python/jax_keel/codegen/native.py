"""LLVM text to object code, and object code to addresses. The only user of LLVM's code generator and linker."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from jax_keel.codegen.kernel import Code
from jax_keel.errors import KeelError
from jax_keel.target import Target

# LLVM's linker frees a library's code but never its name and tables, so it is replaced after this many libraries.
_LIBRARIES_PER_LINKER = 64
# Where LLVM finds no instruction it calls these: fmod, memset, conversions of 16-bit floats, 128-bit division.
_SYSTEM_LIBRARIES = ("libm.so.6", "libgcc_s.so.1", None)

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOL_TABLE = 2


@functools.cache
def _machine(target: Target, level: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(f"{target.architecture}-unknown-linux-gnu").create_target_machine(
        target.llvm_cpu, features, opt=level, reloc="pic", codemodel="small"
    )


def module_text(codes: Sequence[Code]) -> str:
    """One module that defines `codes`. Callees that are not among them are imported."""
    defined = {code.name for code in codes}
    declarations = sorted(frozenset().union(*[code.declarations for code in codes]))
    imported = [line for line in declarations if line.partition("@")[2].partition("(")[0] not in defined]
    return "\n".join([*imported, *[code.definition for code in codes]])


def _generate(codes: Sequence[Code], target: Target, level: int, *, assembly: bool) -> Any:
    machine = _machine(target, level)
    # A context keeps every constant and type that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(module_text(codes), context) as module:
        # The code generator aborts the process on invalid input, where this raises.
        module.verify()
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def object_code(codes: Sequence[Code], target: Target, level: int = 2) -> bytes:
    """An ELF object for any target. The level, 0 to 3, changes the speed of the code and never its results."""
    return _generate(codes, target, level, assembly=False)


def assembly(codes: Sequence[Code], target: Target, level: int = 2) -> str:
    return _generate(codes, target, level, assembly=True)


def symbols(image: bytes) -> tuple[list[str], list[str]]:
    """The global names that an ELF object defines, and those that it needs."""
    (start,), (count,) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<H", image, 0x3C)
    sections = list(_SECTION.iter_unpack(image[start : start + count * _SECTION.size]))
    _, _, _, _, offset, size, link, first_global, _, _ = next(x for x in sections if x[1] == _SYMBOL_TABLE)
    strings = sections[link][4]
    defined: list[str] = []
    needed: list[str] = []
    for name, _, _, section, _, _ in _SYMBOL.iter_unpack(image[offset + first_global * _SYMBOL.size : offset + size]):
        text = image[strings + name : image.index(0, strings + name)].decode()
        if text != "_GLOBAL_OFFSET_TABLE_":
            (defined if section else needed).append(text)
    return defined, needed


@functools.cache
def system_symbol(name: str) -> int:
    for library in _SYSTEM_LIBRARIES:
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
    raise KeelError(f"A generated kernel calls {name}, which this system's libm and libgcc_s lack. Update them.")


@functools.lru_cache(maxsize=1)
def _linker(target: Target, generation: int) -> Any:
    return llvm.create_lljit_compiler(_machine(target, 0), use_jit_link=True, suppress_errors=True)


_serial_numbers = itertools.count()


class Linked:
    """An object in executable memory, which is freed with this."""

    def __init__(self, image: bytes, exports: Sequence[str], imports: Mapping[str, int], target: Target) -> None:
        self._tracker = None
        builder = llvm.JITLibraryBuilder().add_object_img(image)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        number = next(_serial_numbers)
        self._linker = _linker(target, number // _LIBRARIES_PER_LINKER)
        self._tracker = builder.link(self._linker, f"keel{number}")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in exports}

    def __del__(self) -> None:
        # The tracker must go before its linker.
        self._tracker = None
