"""The rule by which special functions are integrated."""

import math

QUADRATURE = [
    (u := math.exp(t - math.exp(-t)), u * (1 + math.exp(-t)) / 16)
    for t in (each / 16 for each in range(-64, 64))
]
"""Points and weights of the double exponential rule, for a decaying function on (0, inf)."""
