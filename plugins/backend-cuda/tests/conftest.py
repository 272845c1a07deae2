import os

import numpy as np
import pytest

from loomgrad import Device, Tensor, dtypes
from loomgrad.backend import DeviceError
from loomgrad_conformance.simulator import find_clang


def _heads(x):
    return x.reshape(2, 72, 3, 64).permute(0, 2, 1, 3)


def _two_outputs(x, w):
    product = x @ w
    return product, product.relu().cast(dtypes.int32)


def _centred(x):
    return x - x.max(1, keepdim=True)


def _image(x):
    """One that is stored with its channels last."""
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))


def _channels_last(**options):
    def convolve(x, w):
        y = _image(x).conv2d(w, **options)
        return y.permute(0, *range(2, y.ndim), 1).contiguous()

    return convolve


def _gradient(of, view=lambda x: x, **options):
    def gradient(x, w, g):
        y = view(x).conv2d(w, **options)
        return y.gradient({"input": x, "weights": w}[of], gradient=view(g))[0]

    return gradient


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
    "clusters": ([(2810, 328), (328, 3064)], lambda a, b: a @ b),
    "clusters with an idle block": (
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
    "odd float32 result": ([(150, 72), (99, 72)], lambda a, b: a.matmul(b.T, dtype=dtypes.float32)),
    "two outputs": ([(150, 64), (64, 200)], _two_outputs),
    "convolution": (
        [(3, 128, 56, 56), (128, 128, 3, 3), (128,)],
        lambda x, w, bias: x.conv2d(w, bias, padding=1).relu(),
    ),
    "ragged convolution": ([(83, 72, 15, 13), (200, 72, 3, 2)], lambda x, w: x.conv2d(w)),
    "strided convolution": (
        [(24, 64, 57, 57), (136, 64, 3, 3)],
        lambda x, w: x.conv2d(w, stride=2, padding=1),
    ),
    "dilated groups": (
        [(8, 96, 40, 48), (192, 48, 3, 3)],
        lambda x, w: x.conv2d(w, groups=2, dilation=2, padding=(2, 1, 0, 3)),
    ),
    "flipped taps": (
        [(6, 64, 4000), (160, 64, 5)],
        lambda x, w: x.flip(2).conv2d(w, padding=2).flip(2).contiguous(),
    ),
    "overlapped epilogue, to padded rows": (
        [(2100, 1000), (4101, 1000), (4101,), (2100, 4101)],
        lambda x, w, bias, skip: _centred((x @ w.T + bias).relu() + skip),
    ),
    "split-K": (
        [(2, 9000, 136), (2, 9000, 200), (200,)],
        lambda a, b, bias: (a.transpose(1, 2) @ b + bias).relu(),
    ),
    "sums over two ranges": (
        [(3, 5, 200, 64), (3, 200, 72)],
        lambda a, b: a.permute(1, 3, 0, 2).reshape(320, 600) @ b.reshape(600, 72),
    ),
    "channels in the columns": (
        [(37, 104, 24, 40), (136, 104, 3, 3), (136,)],
        lambda x, w, bias: x.conv2d(w, bias, padding=1).relu(),
    ),
    "channels last": ([(11, 28, 30, 96), (136, 96, 3, 3)], _channels_last(padding=1)),
    "strided channels last": (
        [(9, 47, 40, 64), (72, 64, 4, 3)],
        _channels_last(stride=(3, 2), padding=(1, 0, 3, 2)),
    ),
    "windows with gaps": (
        [(20, 57, 56, 64), (72, 64, 3, 3)],
        _channels_last(stride=(3, 2), dilation=(2, 1), padding=(1, 0, 3, 2)),
    ),
    "strided 1x1": ([(5, 14, 14, 72), (40, 72, 1, 1)], _channels_last(stride=2)),
    "three dimensions": ([(3, 9, 10, 16, 64), (64, 64, 3, 2, 3)], _channels_last(padding=1)),
    "three channels": (
        [(5, 3, 150, 160), (64, 3, 7, 7)],
        lambda x, w: x.conv2d(w, stride=2, padding=3),
    ),
    "input gradient": (
        [(40, 14, 14, 64), (96, 64, 3, 3), (40, 14, 14, 96)],
        _gradient("input", _image, padding=1),
    ),
    "weight gradient": (
        [(37, 72, 14, 14), (80, 72, 3, 3), (37, 80, 14, 14)],
        _gradient("weights", padding=1),
    ),
    "strided weight gradient, channels last": (
        [(19, 28, 28, 64), (136, 64, 3, 3), (19, 14, 14, 136)],
        _gradient("weights", _image, stride=2, padding=1),
    ),
    "weight gradient of three channels": (
        [(6, 3, 144, 160), (64, 3, 7, 7), (6, 64, 72, 80)],
        _gradient("weights", stride=2, padding=3),
    ),
}


def _attend(**options):
    return lambda q, k, v: q.scaled_dot_product_attention(k, v, **options)


def _masked(q, k, v, noise):
    """Half of the queries see nothing in the first blocks of keys."""
    late = (
        Tensor.arange(300, device=q.device)
        >= Tensor.arange(150, device=q.device)[:, None] % 2 * 260
    )
    return q.scaled_dot_product_attention(k, v, (noise > -1) & late)


# The same for the wgmma attention kernel.
_ATTENTIONS = {
    "one block": ([(2, 128, 64)] * 3, _attend()),
    "causal": ([(2, 3, 700, 128)] * 3, _attend(is_causal=True)),
    "several tiles for a block": ([(61, 640, 64)] * 3, _attend(is_causal=True)),
    "ragged": ([(3, 45, 40), (3, 333, 40), (3, 333, 104)], _attend()),
    "shared heads": ([(2, 6, 200, 64), *[(2, 2, 260, 64)] * 2], _attend(enable_gqa=True)),
    "heads in one matrix": (
        [(2, 72, 192)] * 3,
        lambda *qkv: _attend(is_causal=True)(*map(_heads, qkv)).transpose(1, 2).contiguous(),
    ),
    "transposed": (
        [(128, 200)] * 3,
        lambda q, k, v: q.T.scaled_dot_product_attention(k.T, v.T),
    ),
    "mask": ([(2, 150, 64), (2, 300, 64), (2, 300, 64), (150, 300)], _masked),
}


def _windowed(q, k, v):
    ago = Tensor.arange(700, device=q.device)[:, None] - Tensor.arange(700, device=q.device)
    return q.scaled_dot_product_attention(k, v, (ago >= 0) & (ago < 300))


def _lowest_scores(q, k, v, noise):
    """A mask by key, and rows whose scores are all about the lowest number."""
    odd = Tensor.arange(200, device=q.device)[:, None] % 2
    scores = q.matmul(k.transpose(1, 2), dtype=dtypes.float32) / 8 + noise.float()
    return (odd == 1).where(np.finfo(np.float32).min.item(), scores).softmax().cast(v.dtype) @ v


def _with_gradients(shapes, function):
    """It takes the result's gradient as a last operand."""

    def compute(*operands):
        result = function(*operands[:-1])
        return result, *result.gradient(*operands[:3], gradient=operands[-1])

    return [*shapes, (*shapes[0][:-1], shapes[2][-1])], compute


_ATTENTIONS |= {
    f"gradients, {name}": _with_gradients(*case)
    for name, case in {
        "causal": ([(47, 520, 64)] * 3, _attend(is_causal=True)),
        "ragged": ([(3, 45, 72), (3, 333, 72), (3, 333, 104)], _attend()),
        "window": ([(2, 700, 64)] * 3, _windowed),
        "lowest scores": ([(2, 200, 64), (2, 260, 64), (2, 260, 64), (2, 1, 260)], _lowest_scores),
    }.items()
}


def _realizing(shapes, function):
    """The operands' shapes, and a function that realizes and returns a list of results."""

    def compute(*operands):
        results = function(*operands)
        results = list(results) if isinstance(results, tuple) else [results]
        Tensor.realize(*results)
        return results

    return shapes, compute


@pytest.fixture(params=_PRODUCTS)
def product(request):
    return _realizing(*_PRODUCTS[request.param])


@pytest.fixture(params=_ATTENTIONS)
def attention(request):
    return _realizing(*_ATTENTIONS[request.param])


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
