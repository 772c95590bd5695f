"""A function that the runtime interprets from its text, until there is machine code for it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jax_keel import _native
from jax_keel.codegen.llvm import native, spelling
from jax_keel.driver.libraries import Library
from jax_keel.ir.kernel import Code
from jax_keel.machine.target import Target

# Below LLVM's levels.
INTERPRETED = -1


class Interpretation(Library):
    """It belongs to one program, and no cache holds it. Raises LookupError for code that the interpreter refuses."""

    def __init__(self, code: Code, target: Target) -> None:
        # The interpreter rounds, flushes and converts as these CPUs' instructions do.
        function = _native.Interpreted.read(code.definition) if "avx2" in target.features else None
        if function is None:
            raise LookupError(code.name)
        self.image, self.target, self.level = code.definition.encode(), target, INTERPRETED
        self.addresses, self._code, self._function = {code.name: function.address}, code, function
        # Only procedures can be called as machine code.
        self._inner = {x.name: Interpretation(x, target) for x in code.callees if not x.is_procedure}
        self._tables: list[np.ndarray] = []

    def link(self, home_of: Callable[[str], Library]) -> None:
        """`home_of` is asked for procedures."""
        for inner in self._inner.values():
            inner.link(home_of)
        self.callees = {x.name: self._inner.get(x.name) or home_of(x.name) for x in self._code.callees}
        for position, name in enumerate(self._function.imports):
            if name in self.callees:
                address = self.callees[name].addresses[name]
            elif data := spelling.table_data(self._code.declarations, name):
                self._tables.append(np.frombuffer(data, np.uint8))
                address = self._tables[-1].ctypes.data
            else:
                address = native.system_symbol(name)
            self._function.link(position, address)
