"""What a module carries from the thread that lowered it to the one that compiles it."""

from __future__ import annotations

import dataclasses
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax_keel import config

REQUEST_ATTRIBUTE = "keel.request"
# Names a table in this process, and so belongs in no cache key.
CALLBACKS_ATTRIBUTE = "keel.callbacks"


class Callbacks(list[Callable[..., Any]]):
    """A module's Python callbacks, by the `index` of their custom calls. JAX's lowering keeps it alive."""

    tag: str


_tables: weakref.WeakValueDictionary[str, Callbacks] = weakref.WeakValueDictionary()


def register_callbacks(functions: Sequence[Callable[..., Any]]) -> Callbacks:
    table = Callbacks(functions)
    table.tag = os.urandom(12).hex()
    _tables[table.tag] = table
    return table


@dataclass(frozen=True)
class Request:
    options: config.Options
    modes: frozenset[str] = frozenset()
    callbacks: Sequence[Callable[..., Any]] = ()

    def encode(self) -> str:
        """All but the callbacks."""
        return json.dumps([dataclasses.astuple(self.options), sorted(self.modes)])


def request(attributes: Mapping[str, Any]) -> Request:
    """From a module's attributes. One that Keel did not lower gets the options that the variables give."""
    if REQUEST_ATTRIBUTE not in attributes:
        return Request(config.resolve_options({}))
    options, modes = json.loads(attributes[REQUEST_ATTRIBUTE])
    callbacks = _tables.get(attributes.get(CALLBACKS_ATTRIBUTE, ""), ())
    return Request(config.Options(*options), frozenset(modes), callbacks)
