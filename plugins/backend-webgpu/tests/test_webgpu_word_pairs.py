"""64-bit integers on an adapter that has none. The test runs this file, with the feature hidden."""

import itertools
import operator
import subprocess
import sys

import numpy as np

from loomgrad import Device, Tensor, dtypes

EDGES = 1, 3, 0xFFFF, 2**31, 2**32 - 1, 2**32, 2**40 + 2**16 + 1, 0x1234_5678_9ABC_DEF1, 2**63 - 1
OPERATORS = "add sub mul floordiv mod and_ xor lt le eq".split()


def compare(kind):
    values = [*EDGES, *[-each for each in EDGES], 0, -(2**63) + 5]
    a, b = np.array([*itertools.product(values, values[:-2])]).astype(kind).T
    counts = (np.arange(len(a)) % 64).astype(kind)
    x, y, by = (Tensor(each.copy(), "WEBGPU") for each in (a, b, counts))
    pairs = [(f(x, y), f(a, b)) for f in (getattr(operator, name) for name in OPERATORS)]
    pairs += [(x << by, a << counts), (x >> by, a >> counts), (x.sum(), a.sum())]
    pairs += [(x.max(), a.max()), (x.cumsum(0), a.cumsum()), (x.float(), a.astype(np.float32))]
    pairs += [(x.cast(dtypes.int8).cast(x.dtype), a.astype(np.int8).astype(kind))]
    floats = (a // 3).astype(np.float32) * np.float32(0.7)
    pairs += [(Tensor(floats, "WEBGPU").cast(x.dtype), floats.astype(kind))]
    for found, expected in pairs:
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def test_arithmetic_is_exact(webgpu):
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    from loomgrad_webgpu import driver

    driver._FEATURES.remove("shader-int64")
    assert not Device["WEBGPU"].target.has_int64
    compare(np.int64)
    compare(np.uint64)
