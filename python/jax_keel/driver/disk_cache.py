"""A folder of entries that processes share. Whatever is wrong with it costs a recompile and nothing else.

An entry is one file, with a hard link for each of its keys. It appears by a rename, so it is whole or absent.
It holds machine code, so it is trusted only if this user wrote it and nobody else can.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import struct
import threading
import zlib
from collections.abc import Sequence

from jax_keel import config

CAPACITY_BYTES = 512 << 20
# The folder is measured about this many times while a capacity's worth is written, so it overshoots by one part.
_TRIMS_PER_CAPACITY = 16
LARGEST_ENTRY_BYTES = CAPACITY_BYTES // _TRIMS_PER_CAPACITY
_BLOCK_BYTES = 4096

_MAGIC = b"KEELCACHE1"
# The magic, a checksum of all that follows the header, and the length of the list of keys.
_HEADER = struct.Struct("<10sII")
_SUFFIX = ".keel"


def digest(*parts: str | bytes | memoryview) -> str:
    """A key. Each part's length counts, so that moving a byte from one part to the next changes it."""
    state = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:32]


@functools.lru_cache(maxsize=1)
def _folder(*variables: str | None) -> str:
    # The XDG specification says that a relative path is invalid, and to be ignored.
    if not os.path.isabs(base := os.environ.get("XDG_CACHE_HOME", "")):
        base = os.path.expanduser("~/.cache")
    return config.settings().cache_dir or os.path.join(base, "jax-keel")


def folder() -> str:
    return _folder(os.environ.get(config.PREFIX + "CACHE_DIR"), os.environ.get("XDG_CACHE_HOME"))


def read(key: str) -> bytes | None:
    try:
        # Without O_NONBLOCK, a named pipe of this name would never open.
        descriptor = os.open(f"{folder()}/{key}{_SUFFIX}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
            return None
        data = os.read(descriptor, min(status.st_size, CAPACITY_BYTES))
        magic, checksum, length = _HEADER.unpack_from(data)
        if magic != _MAGIC or checksum != zlib.crc32(memoryview(data)[_HEADER.size :]):
            return None
        if key.encode() not in data[_HEADER.size : _HEADER.size + length].split():
            return None
        with contextlib.suppress(OSError):
            os.utime(descriptor)
        return data[_HEADER.size + length :]
    except (OSError, struct.error):
        return None
    finally:
        os.close(descriptor)


def write(keys: Sequence[str], payload: bytes) -> None:
    """Stores one payload under several keys."""
    if len(payload) > LARGEST_ENTRY_BYTES:
        return
    place, data = folder(), _entry(keys, payload)
    draft = f"{place}/draft-{os.urandom(8).hex()}{_SUFFIX}"
    try:
        _create(draft, data)
        for key in keys[1:]:
            _link(draft, f"{place}/{key}{_SUFFIX}")
        os.replace(draft, f"{place}/{keys[0]}{_SUFFIX}")
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        return
    # The checksum serves as a die, so that processes need share no count of what they have written.
    if _HEADER.unpack_from(data)[1] % (CAPACITY_BYTES // _TRIMS_PER_CAPACITY) < len(data) + _BLOCK_BYTES:
        trimming = threading.Thread(target=trim, args=(place,), name="keel-cache")
        # No thread can start while the interpreter shuts down.
        with contextlib.suppress(RuntimeError):
            trimming.start()


def _entry(keys: Sequence[str], payload: bytes) -> bytes:
    names = " ".join(keys).encode()
    return _HEADER.pack(_MAGIC, zlib.crc32(payload, zlib.crc32(names)), len(names)) + names + payload


def _create(path: str, data: bytes) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        descriptor = os.open(path, flags, 0o600)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        descriptor = os.open(path, flags, 0o600)
    try:
        if os.write(descriptor, data) != len(data):
            raise OSError("the disk is full")
    finally:
        os.close(descriptor)


def _link(source: str, path: str) -> None:
    # On a file system without hard links, an entry is found by its first key alone.
    with contextlib.suppress(OSError):
        try:
            os.link(source, path)
        except FileExistsError:
            os.unlink(path)
            os.link(source, path)


def _entries(place: str) -> list[tuple[float, int, list[str]]]:
    """The last use, size and paths of each entry. Other files in the folder are not ours to count or remove."""
    found: dict[int, tuple[float, int, list[str]]] = {}
    with contextlib.suppress(OSError), os.scandir(place) as files:
        for file in files:
            if file.name.endswith(_SUFFIX):
                with contextlib.suppress(OSError):
                    status = file.stat(follow_symlinks=False)
                    size = -(-status.st_size // _BLOCK_BYTES) * _BLOCK_BYTES
                    found.setdefault(status.st_ino, (status.st_mtime, size, []))[2].append(file.path)
    return list(found.values())


def fault() -> str | None:
    """Why an entry that is written cannot be read back, found by trying. None if it can."""
    key = f"probe-{os.urandom(8).hex()}"
    path = f"{folder()}/{key}{_SUFFIX}"
    try:
        _create(path, _entry([key], b""))
        if read(key) is not None:
            return None
        status = os.stat(path)
        return (
            f"a file written there has owner {status.st_uid} and mode {stat.S_IMODE(status.st_mode):o}, "
            f"and Keel reads only those that user {os.geteuid()} alone can write"
        )
    except OSError as error:
        return f"nothing can be written there: {error.strerror or error}"
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def used_bytes() -> int:
    return sum(size for _, size, _ in _entries(folder()))


def trim(place: str) -> None:
    """Removes the entries that were used longest ago, until there is room for the writes before the next trim."""
    room = CAPACITY_BYTES - 2 * CAPACITY_BYTES // _TRIMS_PER_CAPACITY
    for _, size, paths in sorted(_entries(place), reverse=True):
        room -= size
        for path in paths if room < 0 else ():
            with contextlib.suppress(OSError):
                os.unlink(path)
