"""AArch64 with NEON."""

from jax_keel.codegen.isa.table import MULTIPLY_ADDS, Isa

ISA = Isa(MULTIPLY_ADDS, {"convert_float16": "fp-armv8", "ieee_minimum": "neon"})
