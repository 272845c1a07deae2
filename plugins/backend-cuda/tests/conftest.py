import os

import pytest

from loomgrad import Device, Tensor, dtypes
from loomgrad.backend import DeviceError
from loomgrad_conformance.simulator import find_clang


def _heads(x):
    return x.reshape(2, 72, 3, 64).permute(0, 2, 1, 3)


def _two_outputs(x, w):
    product = x @ w
    return product, product.relu().cast(dtypes.int32)


# Products for the wgmma kernel: the operands' shapes, and what is computed from them.
_PRODUCTS = {
    "a @ b": ([(200, 328), (328, 776)], lambda a, b: a @ b),
    "a @ b.T": ([(200, 328), (776, 328)], lambda a, b: a @ b.T),
    "a.T @ b": ([(328, 200), (328, 776)], lambda a, b: a.T @ b),
    "a.T @ b.T": ([(328, 200), (776, 328)], lambda a, b: a.T @ b.T),
    "odd rows and columns": ([(131, 72), (77, 72)], lambda a, b: a @ b.T),
    "odd depth": ([(77, 40), (77, 48)], lambda a, b: a.T @ b),
    "tiles of 128": ([(1400, 128), (128, 1408)], lambda a, b: a @ b),
    "tiles of 192": ([(1400, 128), (128, 2112)], lambda a, b: a @ b),
    "several tiles of 256": ([(2810, 320), (320, 3072)], lambda a, b: a @ b),
    "pairs": ([(2810, 328), (328, 3064)], lambda a, b: a @ b),
    "pairs with an idle block": (
        [(2, 1100, 904), (2, 2600, 904)],
        lambda a, b: a @ b.transpose(1, 2),
    ),
    "packed": ([(1031, 1029), (1029, 1033)], lambda a, b: a @ b),
    "packed views": (
        [(2, 1400, 801), (2, 1000, 801)],
        lambda a, b: a[:, ::2] @ b.flip(1).transpose(1, 2),
    ),
    "batches": ([(3, 2, 70, 64), (3, 2, 64, 88)], lambda a, b: a @ b),
    "one side batched": ([(3, 70, 64), (5, 1, 64, 88)], lambda a, b: a @ b),
    "heads": ([(2, 72, 192)] * 2, lambda q, k: _heads(q) @ _heads(k).transpose(2, 3)),
    "slices": ([(3, 90, 128), (128, 96)], lambda a, b: a[1:, 3:80, 8:72] @ b[:64, 16:]),
    "transposed result": ([(96, 64), (64, 136)], lambda a, b: (a @ b).T.contiguous()),
    "bias and residual": (
        [(300, 128), (264, 128), (264,), (300, 264)],
        lambda x, w, bias, skip: (x @ w.T + bias).relu() + skip,
    ),
    "float32 result": ([(2810, 72), (72, 3064)], lambda a, b: a.matmul(b, dtype=dtypes.float32)),
    "two outputs": ([(150, 64), (64, 200)], _two_outputs),
}


@pytest.fixture(params=_PRODUCTS)
def product(request):
    """The operands' shapes, and a function that realizes and returns a list of results."""
    shapes, function = _PRODUCTS[request.param]

    def compute(*operands):
        results = function(*operands)
        results = list(results) if isinstance(results, tuple) else [results]
        Tensor.realize(*results)
        return results

    return shapes, compute


@pytest.fixture
def clang():
    try:
        find_clang()
    except DeviceError as error:
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)(str(error))


@pytest.fixture
def gpu():
    try:
        return Device["CUDA"]
    except DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")
