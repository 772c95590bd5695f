"""What a module carries from the thread that lowered it to the one that compiles it."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax_keel import config

REQUEST_ATTRIBUTE = "keel.request"
# Names a table in this process, and so belongs in no cache key.
CALLBACKS_ATTRIBUTE = "keel.callbacks"

# The debug modes that a module can carry.
OBSERVE = "observe"
OBSERVE_INPUTS = "observe inputs"


class Callbacks(list[Callable[..., Any]]):
    """A module's Python callbacks, by the `index` of their custom calls. JAX's lowering keeps it alive."""

    tag: str


_tables: weakref.WeakValueDictionary[str, Callbacks] = weakref.WeakValueDictionary()


def register_callbacks(functions: Sequence[Callable[..., Any]]) -> Callbacks:
    table = Callbacks(functions)
    table.tag = f"keel-callbacks-{os.urandom(12).hex()}"
    _tables[table.tag] = table
    return table


def callbacks_tag(code: bytes) -> str:
    """That of a module's table in this process, found without parsing it. Empty if it has none."""
    tags = (match[0].decode() for match in re.finditer(rb"keel-callbacks-[0-9a-f]{24}", code))
    return next((tag for tag in tags if tag in _tables), "") if _tables else ""


@dataclass(frozen=True)
class Request:
    options: config.Options
    modes: frozenset[str] = frozenset()
    callbacks: Sequence[Callable[..., Any]] = ()
    # The host calls that the debug passes add, as they add them.
    probes: list[Callable[..., object]] = dataclasses.field(default_factory=list)

    @property
    def has_probes(self) -> bool:
        return bool(self.options.check_nans or self.modes)

    @property
    def needs_session(self) -> bool:
        """Whether no cache may stand in for the passes: they write files, or make probes that hold source lines."""
        return self.has_probes or bool(self.options.save_graphs)

    def add_probe(self, function: Callable[..., object]) -> int:
        """The number by which an op reaches `function(inputs, outputs)`."""
        self.probes.append(function)
        return len(self.probes) - 1

    def encode(self) -> str:
        """The options and the modes."""
        return _encode(self.options, self.modes)


@functools.lru_cache(maxsize=16)
def _encode(options: config.Options, modes: frozenset[str]) -> str:
    return json.dumps([list(vars(options).values()), sorted(modes)])


@functools.lru_cache(maxsize=16)
def _decode(text: str) -> tuple[config.Options, frozenset[str]]:
    options, modes = json.loads(text)
    return config.Options(*options), frozenset(modes)


def request(attributes: Mapping[str, Any]) -> Request:
    """From a module's attributes. One that Keel did not lower gets the options that the variables give."""
    if REQUEST_ATTRIBUTE not in attributes:
        return Request(config.resolve_options({}))
    callbacks = _tables.get(attributes.get(CALLBACKS_ATTRIBUTE, ""), ())
    return Request(*_decode(attributes[REQUEST_ATTRIBUTE]), callbacks)
