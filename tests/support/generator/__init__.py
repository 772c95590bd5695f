"""Random JAX programs, checked against the reference evaluator. `python -m support.generator --help` runs many.

A seed decides the program, its data, what is donated, the memory budget and the compiler's thresholds.
"""

import random

from support.generator import arithmetic, control, folds, indexing, products, spellings, sub_bytes, views  # noqa: F401
from support.generator.writer import Writer


def program_of(seed):
    return Writer(random.Random(seed)).program()
