"""A few numbers that describe an array."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np


class Statistics(NamedTuple):
    """The first three leave NaNs out, and are NaN if nothing else is there. Complex numbers count by magnitude."""

    min: float
    max: float
    mean: float
    nan: int
    infinity: int
    zero: int

    def __str__(self) -> str:
        counts = f"{self.nan} NaN, {self.infinity} infinite, {self.zero} zero"
        return f"min {self.min:.6g}, max {self.max:.6g}, mean {self.mean:.6g}, {counts}"


def statistics(array: np.ndarray) -> Statistics:
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            array = np.where(np.isnan(array), np.nan, np.abs(array))
        elif array.dtype.kind not in "iu" and array.dtype not in (np.float32, np.float64):
            array = array.astype(np.float32)
        nans = int(np.isnan(array).sum())
        numbers = array[~np.isnan(array)] if nans else array
        if not numbers.size:
            return Statistics(math.nan, math.nan, math.nan, nans, 0, 0)
        extremes = numbers.min().item(), numbers.max().item(), float(numbers.mean(dtype=np.float64))
        return Statistics(*extremes, nans, int(np.isinf(numbers).sum()), int((numbers == 0).sum()))
