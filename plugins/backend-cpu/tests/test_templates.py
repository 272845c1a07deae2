"""Each template's blocks and tails, at other processors' widths and with caches made tiny.

LLVM splits or widens vectors to suit the host, so any host can run them all.
"""

import dataclasses
import itertools
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from torch.nn import functional

import loomgrad_cpu
from loomgrad import GlobalCounters, Tensor, Variable
from loomgrad.formats.ggml import Packed, format_of

# Bytes in a vector, registers, cores, and which of the proposals to take.
MACHINES = [(64, 32, 3, 0), (32, 16, 1, 1), (16, 32, 2, 2)]


@pytest.fixture(params=MACHINES, ids=str)
def check(request, monkeypatch, propose):
    vector_bytes, registers, cores, choice = request.param
    sizes = {"vector_bytes": vector_bytes, "vector_registers": registers, "cores": cores}

    def chosen(kernel, target):
        target = dataclasses.replace(target, cache_bytes=1 << 15, local_bytes=1 << 19, **sizes)
        return list(itertools.islice(propose(kernel, target), choice + 1))[-1:]

    monkeypatch.setattr(loomgrad_cpu, "propose", chosen)
    device = f"CPU:{50 + MACHINES.index(request.param)}"  # which has a kernel cache of its own

    def compare(ours, theirs, *shapes, gradients=False):
        random = np.random.default_rng(0)
        arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
        tensors = [Tensor(each, device) for each in arrays]
        exact = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
        with torch.enable_grad():
            found, wanted = [ours(*tensors)], [(theirs or ours)(*exact)]
            if gradients:
                found += found[0].square().sum().gradient(*tensors)
                wanted += torch.autograd.grad(wanted[0].square().sum(), exact)
        Tensor.realize(*found)
        for result, reference in zip(found, wanted, strict=True):
            reference = reference.numpy(force=True)
            assert np.abs(result.numpy() - reference).max() <= 1e-5 * np.abs(reference).max()

    return compare


def test_products(check):
    shapes = (151, 67), (67, 83), (151, 83)
    check(lambda a, b, c: (a @ b * 0.1 + c).tanh(), None, *shapes, gradients=True)
    check(lambda a, b: (a * 2) @ b.T, None, (45, 1701), (70, 1701))
    check(lambda a, b: a.T @ b, None, (4200, 29), (4200, 50))


def test_convolutions_and_their_gradients(check):
    def twice(convolve):  # what lies between the two has its channels last
        return lambda x, v, w: convolve(convolve(x, v, stride=2).tanh(), w, padding=1)

    shapes = (2, 3, 11, 15), (128, 3, 3, 3), (20, 128, 3, 3)
    check(twice(Tensor.conv2d), twice(functional.conv2d), *shapes, gradients=True)


def test_depthwise_windows_over_channels_last(check):
    def windows(x):
        return x.unfold(0, 3, 1).unfold(1, 3, 1)

    check(lambda x, w: (windows(x) * w).sum((3, 4)), None, (12, 14, 43), (43, 3, 3))
    check(lambda x, g: (windows(x) * g).sum((0, 1)), None, (12, 14, 83), (10, 12, 83, 1, 1))


@pytest.mark.parametrize(
    ("image", "taps", "stride"), [((2, 37, 23, 13), (5, 7), 1), ((1, 11, 9, 301), (4, 5), 2)]
)
def test_depthwise_convolutions_with_large_windows(check, image, taps, stride):
    def twice(convolve):  # what lies between the two has its channels last
        options = {"groups": image[1], "padding": 2}
        return lambda x, w: convolve(convolve(x, w, stride=stride, **options), w, **options)

    shapes = image, (image[1], 1, *taps)
    check(twice(Tensor.conv2d), twice(functional.conv2d), *shapes, gradients=True)


def test_a_depthwise_convolution_along_one_axis(check):
    ours, theirs = (
        partial(each, groups=19, padding=15) for each in (Tensor.conv2d, functional.conv1d)
    )
    check(ours, theirs, (3, 19, 200), (19, 1, 31), gradients=True)


def test_long_column_reductions(check):
    check(lambda x: x.sum(0), None, (1101, 1030))
    check(lambda x: (x - x.mean(0)) / (x - x.mean(0)).square().mean(0), None, (9001, 37))


@pytest.mark.parametrize("size", [1, 61])
def test_symbolic_sizes_far_below_their_bounds(check, size):
    def products(n):
        return lambda a, b, c: (a[:n] @ b[:n].T) @ c[:n] * (a[:2] @ b[:n].T).sum()

    def ours(*operands):  # the other rows must stay as they are
        result, n = operands[2].clone(), Variable("n", 1, 150).bind(size)
        result[:n] = products(n)(*operands)
        return result

    def theirs(a, b, c):
        return torch.cat([products(size)(a, b, c), c[size:]])

    check(ours, theirs, (150, 70), (150, 70), (150, 90))


def test_attention_and_its_gradients(check):
    check(
        lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        *[(1, 2, 203, 20)] * 3,
        gradients=True,
    )


def attend(q, k, v, mask=0):
    return (q @ k.transpose(-1, -2) * 0.3 + mask).softmax(-1) @ v


def test_flash_decoding(check):
    check(attend, None, (3, 1, 20), (3, 203, 20), (3, 203, 37), gradients=True)
    shared = (2, 7, 3, 24), (2, 1, 1101, 24), (2, 1, 1101, 24), (7, 3, 1101)
    check(attend, None, *shared)
    transposed = (2, 2, 20), (2, 20, 301), (2, 37, 301)
    check(lambda q, k, v: attend(q, k.transpose(1, 2), v.transpose(1, 2)), None, *transposed)
    for width in 3, 19:  # which the kernel takes for its queries
        check(
            lambda q, k, v, n=width: attend(q, k, v.expand(50, n)), None, (1, 8), (50, 8), (50, 1)
        )


@pytest.mark.parametrize("queries", [1, 19])
def test_attention_whose_mask_replaces_every_score(check, queries):
    def ours(q, k, v):
        seen = Tensor.zeros(queries, 30, dtype="bool", device=q.device)
        return seen.where(q @ k.T, -9).softmax(-1) @ v

    check(ours, lambda q, k, v: v.mean(0).expand(queries, 8), (queries, 8), (30, 8), (30, 8))


@pytest.mark.parametrize("size", [3, 70, 1499])
def test_a_few_queries_in_a_window_of_a_symbolic_number_of_keys(check, size):
    """The scores are far below zero, so a part that has no keys must not set their maximum."""

    def ours(q, k, v):
        end = Variable("end", 3, 1500).bind(size)
        seen = Tensor.ones(2, end, dtype="bool", device=q.device).tril(size - 2).triu(size - 1001)
        return seen.where(q @ k[:end].T * 0.3 - 110, -np.inf).softmax(-1) @ v[:end]

    def theirs(q, k, v):
        behind = torch.arange(size - 2, size)[:, None] - torch.arange(size)
        return attend(q, k[:size], v[:size], ((behind >= 0) & (behind < 1000)).log())

    check(ours, theirs, (2, 32), (1500, 32), (1500, 32))


@pytest.mark.parametrize(
    ("kind", "rows"), [("Q4_0", 1), ("Q4_0", 3), ("Q8_0", 1), ("Q5_1", 1), ("Q4_K", 2), ("Q6_K", 1)]
)
def test_a_few_vectors_times_a_quantised_matrix_are_one_kernel(check, kind, rows):
    kind = gguf.GGMLQuantizationType[kind]
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(1).integers(0, 256, (37, 512 // elements * nbytes), np.uint8)
    data[:, 1::2] &= 0xBF  # which keeps float16 scales finite

    def ours(x):
        packed = Packed(Tensor(data, x.device).realize(), format_of(kind))
        x.realize()
        before = GlobalCounters.kernel_count
        result = (x @ packed.decode().T).realize()
        assert GlobalCounters.kernel_count == before + 1
        return result

    check(ours, lambda x: x @ torch.tensor(gguf.dequantize(data, kind)).double().T, (rows, 512))


def test_gemv(check):
    check(lambda x, w, u: (x @ w.T).relu() * (x @ u.T), None, (1, 203), (75, 203), (75, 203))
    check(lambda x, w: x @ w.transpose(1, 2), None, (2, 5, 2100), (2, 37, 2100))
    check(lambda x, w, scale: (x * (w * scale)).sum((1, 2)), None, (9, 32), (50, 9, 32), (50, 9, 1))
    shapes = (3, 8, 32), (50, 3, 8, 32), (50, 3, 1, 1), (50, 3, 8, 1)
    check(lambda x, w, scale, low: (x * (w * scale - low)).sum((1, 2, 3)), None, *shapes)
