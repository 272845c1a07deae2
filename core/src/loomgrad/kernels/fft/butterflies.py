"""Transforms of a few points, written out, and the choice of their sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from loomgrad.codegen.builder import multiply_add
from loomgrad.ops.fourier import Complex

_LARGEST_PRIME = 31  # a butterfly's work grows as its square, so past this Bluestein's wins
_LARGEST_COMPOSITE = 10


def radices(n: int) -> list[int] | None:
    """The sizes of the butterflies for a transform of `n`, if its prime factors are small."""
    primes = []
    for prime in range(2, _LARGEST_PRIME + 1):
        while n % prime == 0:
            primes.append(prime)
            n //= prime
    found: list[int] = []
    for prime in reversed(primes):
        fits = (at for at, each in enumerate(found) if each * prime <= _LARGEST_COMPOSITE)
        if (at := next(fits, None)) is None:
            found.append(prime)
        else:
            found[at] *= prime
    return sorted(found, reverse=True) if n == 1 else None  # the first pass has no twiddles


def butterfly(points: Sequence[Complex], sign: int) -> list[Complex]:
    """The transform of `points`."""
    n = len(points)
    prime = next((each for each in range(2, n) if n % each == 0), n)
    if n == 2:
        return [points[0] + points[1], points[0] - points[1]]
    if prime == n:
        return _odd(points, sign)
    parts = [butterfly(points[start::prime], sign) for start in range(prime)]
    columns = [
        butterfly([_rotated(part[k], k * start, n, sign) for start, part in enumerate(parts)], sign)
        for k in range(n // prime)
    ]
    return [column[row] for row in range(prime) for column in columns]


def _rotated(z: Complex, power: int, n: int, sign: int) -> Complex:
    """z exp(sign 2πi power / n). Multiples of an eighth of a turn take less work."""
    if 8 * power % n == 0:
        quarters, is_diagonal = divmod(8 * power // n, 2)
        z = (z + z.turned(sign)).scaled(math.sqrt(0.5)) if is_diagonal else z
        for _ in range(quarters):
            z = z.turned(sign)
        return z
    angle = sign * math.tau * power / n
    return z * Complex(z.real.const_like(math.cos(angle)), z.real.const_like(math.sin(angle)))


def _odd(points: Sequence[Complex], sign: int) -> list[Complex]:
    """Points j and n - j share their cosines and sines, and so do results k and n - k."""
    n, first = len(points), points[0]
    sums = [points[j] + points[n - j] for j in range(1, n // 2 + 1)]
    differences = [points[j] - points[n - j] for j in range(1, n // 2 + 1)]
    results = [sum(sums, first)] * n
    for k in range(1, n // 2 + 1):
        angles = [math.tau * (j * k % n) / n for j in range(1, n // 2 + 1)]
        even = _weighted(first, sums, [*map(math.cos, angles)])
        start = differences[0].scaled(math.sin(angles[0]))
        odd = _weighted(start, differences[1:], [*map(math.sin, angles[1:])]).turned(sign)
        results[k], results[n - k] = even + odd, even - odd
    return results


def _weighted(total: Complex, terms: Sequence[Complex], weights: Sequence[float]) -> Complex:
    for term, weight in zip(terms, weights, strict=True):
        factor = term.real.const_like(weight)
        total = Complex(
            multiply_add(term.real, factor, total.real), multiply_add(term.imag, factor, total.imag)
        )
    return total
