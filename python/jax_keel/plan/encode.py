"""Writes a program in the form that xla_ffi/runtime/loader.cc reads.

Everything is a little-endian int64. A sequence is its length and then its items; a blob is its length in bytes and
then those bytes, padded to a whole word.

    program    magic, arena bytes, seconds (float64), kernel count, handler count,
               [argument type], [result type, donor + 1], [constant blob], list
    type       dtype, [extent]; 64 is added to the dtype of a port whose elements share bytes
    operand    space, index, offset, type
    list       [tag, stream, site, [wait], and then by tag:]
      launch   [input operand], [output operand], kernel, chunks, grain, scratch bytes, [extent]
      packing  as a launch, and before its extents: argument, key, bytes of the packed copy
      call     [input operand], [output operand], handler, attributes
      copy     [source], [destination]
      while    predicate operand, condition list, body list
      repeat   trip count, body list
      case     index operand, [list]
      parallel count, grain, lockstep, arenas operand, [output operand], index operand,
               for each output a part operand and its rows, body list
    attributes [name blob, XLA FFI attribute type, and then attributes, or a blob, or a dtype and a blob], by name
"""

import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_keel.plan.program import Call, Case, Copy, Launch, Operand, Parallel, Port, Program, Task, While

_MAGIC = b"KEELPRG1"
_LAUNCH, _CALL, _COPY, _WHILE, _REPEAT, _CASE, _PACKING, _PARALLEL = range(8)
_PACKED = 64
_ARRAY, _DICTIONARY, _SCALAR, _STRING = range(1, 5)

# XLA's numbers for element types.
DTYPE_CODES = {
    name: code
    for code, name in enumerate(
        """- bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 - - complex64 bfloat16 token
        complex128 float8_e5m2 float8_e4m3fn int4 uint4 float8_e4m3b11fnuz float8_e5m2fnuz float8_e4m3fnuz int2 uint2
        float8_e4m3 float8_e3m4 int1 uint1 float4_e2m1fn float8_e8m0fnu - float6_e3m2fn float6_e2m3fn""".split()
    )
    if name != "-"
}


def encode(program: Program) -> bytes:
    head = [len(program.kernels), len(program.handlers), len(program.arguments)]
    for port in program.arguments:
        head += _port(port)
    head.append(len(program.results))
    for port in program.results:
        donor = 0 if port.donor is None else port.donor + 1
        head += (*_port(port), donor)
    head.append(len(program.constants))

    # A constant may be huge, so its bytes are copied only by the final join.
    pieces: list[Any] = [struct.pack("<8sqd", _MAGIC, program.arena_bytes, program.seconds), array("q", head)]
    for constant in program.constants:
        raw = np.ascontiguousarray(constant).reshape(-1).view(np.uint8)
        pieces += (struct.pack("<q", raw.size), raw.data, bytes(-raw.size % 8))
    words: list[int] = []
    _add_tasks(words, program.tasks)
    return b"".join([*pieces, array("q", words)])


def _port(port: Port) -> tuple[int, ...]:
    return (DTYPE_CODES[port.dtype.name] + _PACKED * port.is_packed, len(port.shape), *port.shape)


def _add_tasks(words: list[int], tasks: Sequence[Task]) -> None:
    words.append(len(tasks))
    for task in tasks:
        header = (task.stream, task.site, len(task.waits), *task.waits)
        if isinstance(task, Launch):
            words += (_PACKING if task.packed else _LAUNCH, *header)
            _add_operands(words, task.inputs, task.outputs)
            words += (task.kernel, task.chunks, task.grain, task.scratch_bytes, *(task.packed or ()))
            words += (len(task.extents), *task.extents)
        elif isinstance(task, Call):
            words += (_CALL, *header)
            _add_operands(words, task.inputs, task.outputs)
            words.append(task.handler)
            _add_attributes(words, task.attributes)
        elif isinstance(task, Copy):
            words += (_COPY, *header)
            _add_operands(words, (task.source,), (task.destination,))
        elif isinstance(task, Case):
            words += (_CASE, *header, *_operand(task.index), len(task.branches))
            for branch in task.branches:
                _add_tasks(words, branch)
        elif isinstance(task, Parallel):
            words += (_PARALLEL, *header, task.count, task.grain, task.is_lockstep, *_operand(task.arenas))
            _add_operands(words, task.outputs)
            words += _operand(task.index)
            for part, rows in zip(task.parts, task.rows, strict=True):
                words += (*_operand(part), rows)
            _add_tasks(words, task.body)
        else:
            assert isinstance(task, While)
            if task.trip_count is None:
                assert task.predicate is not None
                words += (_WHILE, *header, *_operand(task.predicate))
                _add_tasks(words, task.condition)
            else:
                words += (_REPEAT, *header, task.trip_count)
            _add_tasks(words, task.body)


def _operand(operand: Operand) -> tuple[int, ...]:
    shape = operand.shape
    return (operand.space, operand.index, operand.offset, DTYPE_CODES[operand.dtype.name], len(shape), *shape)


def _add_operands(words: list[int], *lists: Sequence[Operand]) -> None:
    for operands in lists:
        words.append(len(operands))
        for operand in operands:
            words += _operand(operand)


def _add_blob(words: list[int], blob: bytes) -> None:
    words.append(len(blob))
    words += array("q", blob + bytes(-len(blob) % 8))


def _add_attributes(words: list[int], attributes: Mapping[str, Any]) -> None:
    words.append(len(attributes))
    for name in sorted(attributes):
        value = attributes[name]
        _add_blob(words, name.encode())
        if isinstance(value, Mapping):
            words.append(_DICTIONARY)
            _add_attributes(words, value)
        elif isinstance(value, str | bytes):
            words.append(_STRING)
            _add_blob(words, value.encode() if isinstance(value, str) else value)
        else:
            numbers = np.asarray(value)
            words += (_ARRAY if numbers.ndim else _SCALAR, DTYPE_CODES[numbers.dtype.name])
            _add_blob(words, numbers.tobytes())
