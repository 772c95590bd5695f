"""The pieces of LLVM's text that recur, and so are remembered."""

import functools
import hashlib
from collections.abc import Iterable

from jax_keel.codegen.types import Type


@functools.cache
def spell(type_: Type, lanes: int) -> str:
    return type_.llvm if lanes == 1 else f"<{lanes} x {type_.llvm}>"


@functools.cache
def suffix(type_: Type, lanes: int) -> str:
    return type_.suffix if lanes == 1 else f"v{lanes}{type_.suffix}"


@functools.lru_cache(maxsize=4096)
def literal(type_: Type, spelling: str, value: float) -> tuple[float, str]:
    """The value in that type, and LLVM's text for it. The spelling keeps the two zeros apart in the cache."""
    value = type_.wrap(value)
    return value, type_.literal(value)


@functools.lru_cache(maxsize=1024)
def vector_literal(type_: Type, spelling: str, values: tuple[float, ...]) -> str | None:
    """None if all lanes are alike."""
    literals = [type_.literal(type_.wrap(value)) for value in values]
    return f"<{', '.join(f'{type_.llvm} {x}' for x in literals)}>" if len(set(literals)) > 1 else None


@functools.lru_cache(maxsize=1024)
def declaration(returns: str, name: str, *parameters: str) -> str:
    return f"declare {returns} @{name}({', '.join(parameters)})"


@functools.lru_cache(maxsize=4096)
def picks(*lanes: int) -> str:
    return f"<{len(lanes)} x i32> <{', '.join([f'i32 {lane}' if lane >= 0 else 'i32 poison' for lane in lanes])}>"


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:24]


def table_definition(name: str, data: bytes, alignment: int) -> str:
    escaped = "\\" + data.hex("\\")
    return f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align {alignment}'


def table_data(declarations: Iterable[str], name: str) -> bytes | None:
    """The inverse of `table_definition`, if one of them defines that name."""
    found = next((line for line in declarations if line.startswith(f"@{name} =")), None)
    return bytes.fromhex(found.split('"')[1].replace("\\", "")) if found else None
