"""Fits the polynomials of the elementary functions. It needs mpmath, and prints each fit's error to stderr.

python tools/fit_polynomials.py > python/jax_keel/codegen/elements/coefficients.py
"""

import itertools
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpmath import mp  # type: ignore[import-not-found, import-untyped, unused-ignore]

mp.dps = 50
POINTS = 400
HALF_LN2 = 0.347
LOG_RANGE = 0.02944
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


@dataclass
class Fit:
    name: str
    meaning: str
    low: float
    high: float
    function: Callable[[Any], Any]
    # Turns an error of the polynomial into a relative error of the final result.
    weight: Callable[[Any], Any]
    # The number of coefficients for each width of float.
    terms: dict[int, int]


def exp_tail(r: Any) -> Any:
    return (mp.expm1(r) - r) / r**2


def exp_weight(r: Any) -> Any:
    # Only the last binade before overflow uses the upper part of the range, and it may be less accurate.
    return r**2 / mp.exp(r) / (1 if r < HALF_LN2 else 3)


def expm1_weight(r: Any) -> Any:
    return abs(r**2 / mp.expm1(r)) if r < HALF_LN2 else exp_weight(r)


def log_tail(z: Any) -> Any:
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def odd_tail(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def erf_inv_ratio(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def stirling_tail(z: Any) -> Any:
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


FITS = [
    Fit("EXP", "exp(r) = 1 + r + r^2 P(r)", -HALF_LN2, 2 * HALF_LN2, exp_tail, exp_weight, {32: 5, 64: 11}),
    Fit("EXPM1", "expm1(r) = r + r^2 P(r)", -HALF_LN2, 2 * HALF_LN2, exp_tail, expm1_weight, {32: 6, 64: 11}),
    Fit("TANH", "expm1(r) = r + r^2 P(r)", -HALF_LN2, HALF_LN2, exp_tail, expm1_weight, {32: 5, 64: 10}),
    Fit("LOG", "2 atanh(s) = 2 s + s z P(z), z = s^2", 0, LOG_RANGE, log_tail, lambda z: z / 2, {32: 3, 64: 7}),
    Fit("POWER_EXP", "As EXP, for float32 results", -HALF_LN2, HALF_LN2, exp_tail, exp_weight, {64: 6}),
    Fit("POWER_LOG", "As LOG, for float32 results", 0, LOG_RANGE, log_tail, lambda z: z / 2, {64: 4}),
    Fit(
        "FINE_LOG",
        "2 atanh(s) = 2 s + 2 s z / 3 + s z^2 P(z)",
        0,
        LOG_RANGE,
        lambda z: (log_tail(z) - mp.mpf(2) / 3) / z,
        lambda z: 512 * z * z,
        {64: 8},
    ),
    # The count of quarter turns in a large float32 may be off by a tenth, so its range reaches well past pi / 4.
    *[
        Fit(f"SIN{bits}", "sin(r) = r + r z P(z), z = r^2", 0, high, odd_tail(mp.sin), lambda z: z, {bits: terms})
        for bits, high, terms in ((32, 0.915, 3), (64, 0.625, 6))
    ],
    *[
        Fit(
            f"COS{bits}",
            "cos(r) = 1 + z P(z), z = r^2",
            0,
            high,
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            {bits: terms},
        )
        for bits, high, terms in ((32, 0.915, 4), (64, 0.625, 7))
    ],
    Fit("ATAN", "atan(a) = a + a z P(z), z = a^2", 0, 1, odd_tail(mp.atan), lambda z: z, {32: 8, 64: 20}),
    Fit(
        "LGAMMA",
        "lgamma(2 + t) = t P(t + 1 / 4)",
        -0.501,
        0.501,
        lambda u: mp.loggamma(1.75 + u) / (u - 0.25),
        lambda u: 4,
        {32: 9, 64: 20},
    ),
    Fit(
        "STIRLING",
        "lgamma(x) = (x - 1 / 2) log x - x + log(2 pi) / 2 + P(z) / x, z = 1 / x^2",
        0,
        0.0363,
        stirling_tail,
        lambda z: z / 3,
        {32: 2, 64: 6},
    ),
    Fit(
        "DIGAMMA",
        "digamma(x) = (x - root) P(x - 3 / 2)",
        -0.5,
        0.5,
        lambda u: mp.digamma(u + 1.5) / (u + 1.5 - DIGAMMA_ROOT),
        lambda u: 1,
        {32: 11, 64: 22},
    ),
    Fit(
        "DIGAMMA_TAIL",
        "digamma(x) = log x - 1 / (2 x) - z P(z), z = 1 / x^2",
        0,
        0.04,
        lambda z: (-mp.log(z) / 2 - mp.sqrt(z) / 2 - mp.digamma(1 / mp.sqrt(z))) / z,
        lambda z: z,
        {32: 3, 64: 8},
    ),
    Fit("NEAR_SIN", "As SIN", 0, 2.25, odd_tail(mp.sin), lambda z: z, {32: 4, 64: 8}),
    Fit(
        "ERF_INV",
        "erfinv(x) = x P(w), w = -log(1 - x^2)",
        0,
        5,
        erf_inv_ratio,
        lambda w: 1 / erf_inv_ratio(w),
        {32: 10, 64: 21},
    ),
    *(
        Fit(
            f"ERF_INV_TAIL{bits}",
            "erfinv(x) = x sqrt(w) P(1 / sqrt(w) - 5 / 16)",
            low,
            0.135,
            lambda t: erf_inv_ratio((t + 0.3125) ** -2) * (t + 0.3125),
            lambda t: 1,
            {bits: terms},
        )
        for bits, low, terms in ((32, -0.063, 8), (64, -0.147, 29))
    ),
    *(
        Fit(
            f"ERF{bits}",
            "erfc(x) = exp(-x - x P(x))",
            0,
            high,
            lambda x: -mp.log(mp.erfc(x)) / x - 1,
            lambda x: x * mp.erfc(x) / mp.erf(x),
            {bits: terms},
        )
        for bits, high, terms in ((32, 4, 9), (64, 6, 24))
    ),
]


def remez(xs: list, ys: list, weights: list, terms: int) -> tuple[list, Any]:
    """The coefficients, lowest first, with the least maximum of weighted error on these points, and that error."""
    reference = [round((len(xs) - 1) * (0.02 + 0.9 * k / terms)) for k in range(terms + 1)]
    for _ in range(30):
        rows = [[xs[i] ** p for p in range(terms)] + [(-1) ** k / weights[i]] for k, i in enumerate(reference)]
        *coefficients, level = mp.lu_solve(rows, [ys[i] for i in reference])
        errors = [w * (mp.polyval(coefficients[::-1], x) - y) for x, y, w in zip(xs, ys, weights, strict=True)]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.02 * abs(level):
            break
        runs = itertools.groupby(range(len(xs)), [error > 0 for error in errors].__getitem__)
        reference = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(reference) > terms + 1:
            reference.pop(0 if sizes[reference[0]] < sizes[reference[-1]] else -1)
    return coefficients, max(sizes)


def solve(fit: Fit, bits: int) -> list:
    """Rounds the leading coefficients one at a time, and lets the others make up for it."""
    rounded = np.float32 if bits == 32 else np.float64
    xs = [fit.low + (fit.high - fit.low) * mp.sin(mp.pi * (k + 0.5) / (2 * POINTS)) ** 2 for k in range(POINTS)]
    ys, weights = [fit.function(x) for x in xs], [fit.weight(x) for x in xs]
    fixed: list = []
    while True:
        coefficients, error = remez(xs, ys, weights, fit.terms[bits] - len(fixed))
        if len(fixed) == min(2, fit.terms[bits] - 1) or fit.low < 0:
            print(f"{fit.name} float{bits}: {float(error / np.finfo(rounded).eps):.2f} eps", file=sys.stderr)
            return fixed + [rounded(float(c)) for c in coefficients]
        fixed.append(rounded(float(coefficients[0])))
        ys = [(y - float(fixed[-1])) / x for x, y in zip(xs, ys, strict=True)]
        weights = [w * x for x, w in zip(xs, weights, strict=True)]


def main() -> None:
    print('"""Minimax polynomials, lowest power first, by width of float. Written by tools/fit_polynomials.py."""')
    print("\n# fmt: off")
    for fit in FITS:
        print(f"# {fit.meaning}, on [{fit.low}, {fit.high}]\n{fit.name} = {{")
        for bits in fit.terms:
            row = f"{bits}: ({', '.join(map(str, solve(fit, bits)))}),"
            print(textwrap.fill(row, 120, initial_indent=" " * 4, subsequent_indent=" " * 9, break_on_hyphens=False))
        print("}")


if __name__ == "__main__":
    main()
