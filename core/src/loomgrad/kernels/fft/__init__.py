"""The FFT of lines that fit in local memory: mixed-radix passes in place, or Bluestein's algorithm.

Longer lines come here in two steps, by the decomposition.
"""
