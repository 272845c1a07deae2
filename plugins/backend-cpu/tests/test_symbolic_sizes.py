"""Each template is chosen at symbolic sizes, and one build of it is right at all their values.

Every buffer starts as NaN and ends at a page that cannot be touched, so an overrun crashes.
"""

import ctypes
import dataclasses
import itertools
import math
import mmap
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import loomgrad_cpu
from loomgrad import Context, Tensor, TinyJit, dtypes
from loomgrad.backend import Ops, UOp
from loomgrad.runtime.buffer import AllocationRequest, Buffer
from loomgrad.uop.args import Var

# Bytes in a vector, registers, cores, and bytes of cache and of local memory.
MACHINES = [(32, 16, 3, 1 << 17, 1 << 20), (64, 32, 2, 1 << 20, 1 << 23)]
SIZES = 2, 3, 7, 16, 17, 33, 100, 255


def guarded(request):
    pages = -(-request.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    end = memory.ctypes.data + pages
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    handle = request.pool.allocator.adopt(end - request.nbytes, request.nbytes)
    return Buffer.borrow(request.device, request.nbytes, handle, memory)


def variable(name, hint, high, low=2):
    return UOp(Ops.DEFINE_VAR, dtypes.index, (), Var(name, low, high, hint))


def tensor_of(array, shape, device):
    flat = Tensor(array.reshape(-1), device).realize()
    return flat[: math.prod(shape)].reshape(shape).contiguous().realize()


@pytest.fixture(params=MACHINES, ids=str)
def check(request, monkeypatch, propose):
    names = "vector_bytes", "vector_registers", "cores", "cache_bytes", "local_bytes"
    machine, chosen = dict(zip(names, request.param, strict=True)), []

    def first(kernel, target):
        found = list(itertools.islice(propose(kernel, dataclasses.replace(target, **machine)), 1))
        chosen.extend(each.template for each in found if kernel.variables)
        return found

    monkeypatch.setattr(loomgrad_cpu, "propose", first)
    monkeypatch.setattr(AllocationRequest, "take", guarded)
    device = f"CPU:{54 + MACHINES.index(request.param)}"  # which has a kernel cache of its own

    def compare(templates, ours, theirs, *shapes, hint=16, high=512, sizes=SIZES, gradients=False):
        """A letter in a shape is a variable. Each takes all the sizes, in an order of its own."""
        letters = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
        sizes, random = [*sizes, high], np.random.default_rng(0)
        chosen.clear()
        for step in range(len(sizes)):
            values = {name: sizes[step - 2 * at] for at, name in enumerate(letters)}
            bound = {
                name: variable(name, hint, high, min(sizes)).bind(n) for name, n in values.items()
            }
            arrays, tensors = [], []
            for shape in shapes:
                arrays.append(random.standard_normal([values.get(n, n) for n in shape], np.float32))
                tensors.append(tensor_of(arrays[-1], [bound.get(n, n) for n in shape], device))
            exact = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
            with torch.enable_grad():
                found, wanted = [ours(*tensors)], [(theirs or ours)(*exact)]
                if gradients:
                    found += found[0].square().sum().gradient(*tensors)
                    wanted += torch.autograd.grad(wanted[0].square().sum(), exact)
            with Context(DYNAMIC=0):  # or the fixed sizes of similar tests would be symbolic too
                Tensor.realize(*found)
            for result, reference in zip(found, wanted, strict=True):
                reference = reference.numpy(force=True)
                error = np.abs(result.numpy() - reference).max(initial=0)
                assert error <= 1e-5 * np.abs(reference).max(initial=1), values
        assert set(templates.split(", ")) <= {each.partition(" ")[2] for each in chosen}

    return compare


def test_a_layer_with_symbolic_rows_and_its_gradients(check):
    shapes = (3, "T", 67), (83, 67), (83,)
    check("gemm", lambda x, w, b: (x @ w.T * 0.1 + b).tanh(), None, *shapes, gradients=True)


@pytest.mark.parametrize("hint", [32, 512])
def test_a_product_whose_sizes_are_all_symbolic(check, hint):
    sizes = {"hint": hint, "high": 1100, "sizes": (2, 3, 385, 17, 769, 100, 512, 901)}
    check("gemm", lambda a, b: a.T @ b, None, ("K", "M"), ("K", "N"), **sizes)
    check("gemm", lambda a, b: a @ b.T, None, ("M", "K"), ("N", "K"), **sizes)


def test_a_long_symbolic_sum_between_wide_operands(check):
    sizes = {"hint": 256, "high": 9000, "sizes": (2, 383, 385, 2001)}
    check("gemm", lambda a, b: a.T @ b, None, ("K", 190), ("K", 170), **sizes)


def test_a_sum_over_short_symbolic_runs(check):
    shapes = ("B", 20, "T"), ("B", 24, "T")
    check("gemm", lambda a, b: (a[:, :, None] * b[:, None]).sum((0, 3)), None, *shapes)


def test_split_products_and_reductions(check):
    sizes = {"hint": 8192, "high": 70000, "sizes": (2, 65, 4099, 8192)}
    check("split-k gemm", lambda a, b: a.T @ b, None, ("K", 29), ("K", 50), **sizes)
    check("split reduction", lambda x: x.square().sum(), None, ("T", 33), **sizes)
    check("split reduction", lambda x: x - x.mean(0), None, ("T", 24), **sizes | {"hint": 65536})


def test_gemv(check):
    check("gemv", lambda x, w: x @ w.T, None, ("T", 203), (75, 203), hint=4)
    check("gemv", lambda x, w: x @ w.T, None, (2, "K"), ("N", "K"), hint=128)


def test_flash_attention(check):
    ours, theirs = Tensor.scaled_dot_product_attention, functional.scaled_dot_product_attention
    names = "flash attention, flash attention backward"
    causal = (partial(each, is_causal=True) for each in (ours, theirs))
    check(names, *causal, *[(1, 2, "T", 20)] * 3, gradients=True)
    shapes = (2, "T", 24), (2, "S", 24), (2, "S", 13), ("T", "S")
    check(names, ours, theirs, *shapes, hint=128, gradients=True)


def test_flash_attention_with_a_padding_mask_and_a_symbolic_batch(check):
    def attend(function):
        return lambda q, k, v, kept: function(q, k, v, attn_mask=kept > -1)

    functions = Tensor.scaled_dot_product_attention, functional.scaled_dot_product_attention
    shapes = *[("B", "T", 16)] * 3, ("B", 1, "T")
    check("flash attention", *map(attend, functions), *shapes, high=130, sizes=SIZES[:-1])


def attend(q, k, v):
    return (q @ k.transpose(-1, -2) * 0.3).softmax(-1) @ v


def test_flash_decoding(check):
    names, shapes = "flash decoding, flash decoding backward", [(6, 3, 20), *[(6, "T", 20)] * 2]
    check(names, attend, None, *shapes, gradients=True)
    sizes = {"hint": 2048, "high": 5000, "sizes": (2, 33, 700, 2049)}
    check("split-k flash decoding", attend, None, (3, 64), ("T", 64), ("T", 64), **sizes)


def test_attention_with_a_few_symbolic_queries_or_a_symbolic_batch_of_values(check):
    check("flash decoding", attend, None, (2, "T", 20), *[(2, 150, 20)] * 2, hint=4)
    sizes = {"high": 70, "sizes": SIZES[:-2]}
    ours, theirs = Tensor.scaled_dot_product_attention, functional.scaled_dot_product_attention
    check("flash attention", ours, theirs, (40, 9), (130, 9), ("B", 130, 5), **sizes)
    check("flash decoding", ours, theirs, (3, 9), (130, 9), ("B", 130, 5), **sizes)


def test_attention_with_stored_scores(check):
    def stored(q, k, v):
        return (q @ k.transpose(-1, -2) * 0.3).contiguous().softmax(-1).contiguous() @ v

    check("gemm, row reduction", stored, None, *[(3, "T", 20)] * 3, hint=64, gradients=True)


def test_reductions(check):
    def theirs(x):
        return functional.layer_norm(x, x.shape[-1:]) * x

    check("row reduction", lambda x: x.layernorm() * x, theirs, ("B", "T"), gradients=True)
    check("row reduction", lambda x: x.log_softmax(-1), None, (5, "T"), hint=256)
    check("row reduction", lambda x: x.sum((0, 2)), None, ("B", 6, "T"), hint=64)
    check("column reduction", lambda x: x.softmax(1), None, (2, "B", "T"))
    check("column reduction", lambda x: x.sum(1), None, (4, "B", "T"), hint=128)


def test_an_embedding_and_cross_entropy(check):
    def loss(entropy, whole):
        def of(table, x):
            rows, labels = (whole((x + shift).abs() * 8) % 37 for shift in (0, 1))
            return entropy(table[rows], labels) + x.mean()

        return of

    ours = loss(Tensor.cross_entropy, Tensor.int)
    theirs = loss(functional.cross_entropy, torch.Tensor.long)
    check("map, row reduction", ours, theirs, (37, 43), ("T",), gradients=True)


def test_maps_and_transposes(check):
    check("map", lambda x, y: x * y, None, ("B", "T"), ("T",), hint=256)
    check("map", lambda x: x.exp(), None, ("T", "S"))
    check("map", lambda x: x[:, ::2].flip(1) * 2, None, (9, "T"))
    check("transpose", lambda x, y: x.T + y, None, ("S", "T"), ("T", "S"))


def test_scans(check):
    check("scan", lambda x: x.cumsum(0), None, ("B", "T"))
    check("scan", lambda x: x.cumsum(1), None, ("B", "T"))


def test_a_vocoder(check):
    def layers(convolve, transposed):
        def of(x, u, v):
            x = transposed(x, u * 0.1, stride=4, padding=2).tanh()
            return convolve(x, v * 0.1, padding=3, dilation=3)

        return of

    ours = layers(Tensor.conv2d, Tensor.conv_transpose2d)
    theirs = layers(functional.conv1d, functional.conv_transpose1d)
    check("gemm", ours, theirs, (2, 20, "T"), (20, 24, 8), (18, 24, 3), gradients=True)


IMAGES = {"hint": 64, "high": 210, "sizes": (2, 3, 16, 7, 33)}


@pytest.mark.parametrize("image", [("B", 3, 15, 21), (2, 3, "H", "W")], ids=str)
def test_convolutions(check, image):
    def twice(convolve):
        def of(x, v, w):
            return convolve(convolve(x, v, stride=2, padding=1).tanh(), w * 0.1, padding=1)

        return of

    names, shapes = (
        "gemm, winograd, winograd weight gradient",
        [image, (64, 3, 3, 3), (48, 64, 3, 3)],
    )
    check(names, twice(Tensor.conv2d), twice(functional.conv2d), *shapes, gradients=True, **IMAGES)


def test_winograd_sums_an_infinity_directly(check):
    def ours(x, w):
        return (x <= 3.5).where(x, math.inf).conv2d(w.abs() * 0.02, padding=1).clip(-9, 9)

    def theirs(x, w):
        return functional.conv2d(x.where(x <= 3.5, math.inf), w.abs() * 0.02, padding=1).clip(-9, 9)

    check("winograd", ours, theirs, (1, 32, "H", "W"), (32, 32, 3, 3), **IMAGES)


@pytest.mark.parametrize(
    ("image", "taps"), [((2, 19, "H", "W"), (5, 7)), (("B", 19, "T"), (31,))], ids=str
)
def test_depthwise_convolutions(check, image, taps):
    options = {"groups": 19, "padding": [each // 2 for each in taps]}
    ours = partial(Tensor.conv2d, **options)
    theirs = partial(functional.conv2d if len(taps) == 2 else functional.conv1d, **options)
    check("depthwise", ours, theirs, image, (19, 1, *taps), gradients=True, **IMAGES)


def test_sizes_of_zero_and_one(check):
    sizes = {"hint": 32, "high": 64, "sizes": (5, 0, 1, 0), "gradients": True}
    check("gemm", lambda a, b: a @ b, None, (3, "M", "K"), ("K", 40), **sizes)
    check("gemm", lambda a, b: a @ b, None, (40, "K"), ("K", "N"), **sizes)
    check("row reduction", lambda x: x.sum(1, keepdim=True) * x.sum(0), None, ("B", "T"), **sizes)
    check("flash attention", attend, None, (2, "T", 20), (2, 30, 20), (2, 30, 20), **sizes)
    for name, groups, taps in ("winograd", 1, 3), ("depthwise", 48, 5):
        options = {"groups": groups, "padding": 1}
        ours, theirs = (partial(each, **options) for each in (Tensor.conv2d, functional.conv2d))
        check(name, ours, theirs, ("B", 48, 14, 12), (48, 48 // groups, taps, taps), **sizes)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_narrow_operands(check, dtype):
    def ours(a, b):
        a, b = ((each * 4).trunc().cast(dtype).contiguous() for each in (a, b))
        return a.matmul(b, dtype="int32" if dtype == "int8" else "float32")

    def theirs(a, b):
        return (a * 4).trunc() @ (b * 4).trunc()

    check("gemm", ours, theirs, ("M", "K"), ("K", "N"), hint=64, high=2000)


def test_a_replay_launches_as_many_groups_as_its_size_needs(check):
    @TinyJit
    def step(x, rows):
        return (x[:rows].exp().contiguous() @ x[:64].T).sum(0)

    array = np.random.default_rng(0).random((4000, 96), np.float32)
    x = Tensor(array, "CPU:54").realize()
    for rows in 2, 3, 4000, 5, 700, 700, 4000:
        found = step(x, variable("rows", 64, 4000).bind(rows)).numpy()
        wanted = (np.exp(array[:rows].astype(float)) @ array[:64].T).sum(0)
        np.testing.assert_allclose(found, wanted, rtol=1e-5)
