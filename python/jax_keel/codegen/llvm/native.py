"""LLVM text to object code, and object code to addresses. The only user of LLVM's code generator and linker."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import itertools
import platform
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from jax_keel.errors import KeelError
from jax_keel.ir.kernel import Code
from jax_keel.machine.target import Target

# LLVM's linker frees a library's code but never its name and tables, so it is replaced after this many libraries.
_LIBRARIES_PER_LINKER = 64
# Where LLVM finds no instruction it calls these: fmod, memset, conversions of 16-bit floats, 128-bit division.
_SYSTEM_LIBRARIES = ("libm.so.6", "libgcc_s.so.1", None)


def _new_machine(target: Target, level: int) -> Any:
    if target.architecture == platform.machine():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(f"{target.architecture}-unknown-linux-gnu").create_target_machine(
        target.llvm_cpu, features, opt=level, reloc="pic", codemodel="small"
    )


# A machine serves one thread at a time.
_idle_machines: defaultdict[tuple[Target, int], list[Any]] = defaultdict(list)


def _entry(name: str, result: Any, *parameters: Any, holds_gil: bool = True) -> Any:
    """One of llvmlite's C functions, without its wrapper.

    The wrapper lets one thread into LLVM at a time, though separate contexts and machines are safe. It also gives up
    the GIL on every call, and beside a busy Python thread each return then waits. Only the long calls are worth that.
    """
    prototype = (ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE)(result, *parameters)
    return prototype((f"LLVMPY_{name}", llvm.ffi.lib))


_POINTER, _MESSAGE = ctypes.c_void_p, ctypes.POINTER(ctypes.c_char_p)
_create_context = _entry("ContextCreate", _POINTER)
_dispose_context = _entry("ContextDispose", None, _POINTER, holds_gil=False)
_parse = _entry("ParseAssembly", _POINTER, _POINTER, ctypes.c_char_p, _MESSAGE, holds_gil=False)
_verify = _entry("VerifyModule", ctypes.c_int, _POINTER, _MESSAGE, holds_gil=False)
_emit = _entry("TargetMachineEmitToMemory", _POINTER, _POINTER, _POINTER, ctypes.c_int, _MESSAGE, holds_gil=False)
_buffer_start = _entry("GetBufferStart", _POINTER, _POINTER)
_buffer_size = _entry("GetBufferSize", ctypes.c_size_t, _POINTER)
_dispose_buffer = _entry("DisposeMemoryBuffer", None, _POINTER)
_dispose_message = _entry("DisposeString", None, ctypes.c_char_p)


@functools.cache
def fingerprint(target: Target) -> str:
    """All that decides which object code a function's text becomes."""
    versions = repr((llvmlite.__version__, llvm.llvm_version_info, target))
    return hashlib.sha256(Path(__file__).read_bytes() + versions.encode()).hexdigest()


def module_text(codes: Sequence[Code]) -> str:
    """One module that defines `codes`. Callees that are not among them are imported."""
    defined = {code.name for code in codes}
    declarations = sorted(frozenset().union(*[code.declarations for code in codes]))
    imported = [line for line in declarations if line.partition("@")[2].partition("(")[0] not in defined]
    return "\n".join([*imported, *[code.definition for code in codes]])


def _generate(codes: Sequence[Code], target: Target, level: int, *, binary: bool) -> bytes:
    idle = _idle_machines[target, level]
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(target, level)
    # A context keeps every constant and type that it has seen, so each module has its own, and goes with it.
    context, message, buffer = _create_context(), ctypes.c_char_p(), None
    try:
        module = _parse(context, module_text(codes).encode(), message)
        # The code generator aborts the process on invalid input, so it is checked first.
        if not module or _verify(module, message):
            raise KeelError(f"Keel generated invalid code, which is a bug: {(message.value or b'').decode()}")
        buffer = _emit(machine, module, binary, message)
        if not buffer:
            raise KeelError(f"LLVM cannot generate code for {target.name}: {(message.value or b'').decode()}")
        return ctypes.string_at(_buffer_start(buffer), _buffer_size(buffer))
    finally:
        _dispose_buffer(buffer)
        _dispose_message(message)
        _dispose_context(context)
        idle.append(machine)


def object_code(codes: Sequence[Code], target: Target, level: int = 2) -> bytes:
    """An ELF object for any target. The level, 0 to 3, changes the speed of the code and never its results."""
    return _generate(codes, target, level, binary=True)


def assembly(codes: Sequence[Code], target: Target, level: int = 2) -> str:
    return _generate(codes, target, level, binary=False).decode()


@functools.cache
def system_symbol(name: str) -> int:
    for library in _SYSTEM_LIBRARIES:
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
    raise KeelError(f"A generated kernel calls {name}, which this system's libm and libgcc_s lack. Update them.")


@functools.lru_cache(maxsize=1)
def _linker(target: Target, generation: int) -> Any:
    return llvm.create_lljit_compiler(_new_machine(target, 0), use_jit_link=True, suppress_errors=True)


_serial_numbers = itertools.count()


class Linked:
    """An object in executable memory, which is freed with this. It serves those that `elf.place` does not."""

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
