"""What each map does to one element, written once on the builder for scalars and vectors of every type."""

from jax_keel.codegen.elements.conversion import convert, from_index
from jax_keel.codegen.elements.maps import apply, apply_region, combine, select
from jax_keel.codegen.elements.representation import (
    Complex,
    Element,
    assemble,
    constant,
    decode,
    encode,
    parts,
    register_type,
    storage_type,
    with_words,
)

__all__ = [
    "Complex",
    "Element",
    "apply",
    "apply_region",
    "assemble",
    "combine",
    "constant",
    "convert",
    "decode",
    "encode",
    "from_index",
    "parts",
    "register_type",
    "select",
    "storage_type",
    "with_words",
]
