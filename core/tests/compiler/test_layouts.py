"""Where temporaries lie: their axes' order, and their places in an arena."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812

from loomgrad import Context, Device, GlobalCounters, Tensor, TinyJit, nn
from loomgrad.backend import Contraction, Ops, Reduction, stride_of
from loomgrad.codegen.classify import classify
from loomgrad.extend import Launch, clear_caches


@pytest.fixture
def channels_last(monkeypatch):
    device = Device["CPU"]
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, channels_last=True))
    clear_caches()
    yield
    clear_caches()


def kernels_of(*tensors):
    return [classify(step.kernel) for step in Tensor.schedule(*tensors) if isinstance(step, Launch)]


def given(*shape):
    return Tensor.empty(*shape).realize()


def test_what_lies_between_convolutions_has_its_channels_last(channels_last):
    hidden = given(2, 3, 12, 12).conv2d(given(16, 3, 3, 3)).relu().max_pool2d()
    first, _, second = kernels_of(hidden.conv2d(given(5, 16, 3, 3), padding=1))
    strides = {axis.src[0].arg: stride_of(first.stores[0], [axis]) for axis in first.ranges}
    assert strides == {2: 1600, 10: 16, 16: 1}
    (channels,) = [axis for axis in second.k if axis.src[0].arg == 16]
    loads = [node for node in second.nodes if node.op is Ops.LOAD]
    assert sorted(stride_of(load, [channels]) for load in loads) == [1, 9]


@pytest.mark.parametrize(
    ("groups", "stride", "batch"), [(1, 1, 3), (1, 2, 1), (2, 2, 2), (8, 1, 2)]
)
def test_a_network_with_channels_last_matches_pytorch(channels_last, groups, stride, batch):
    rng = np.random.default_rng(0)
    shapes = (batch, 3, 13, 11), (8, 3, 3, 3), (16, 8 // groups, 3, 3), (16, 8, 1, 1), (16,), (16,)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    x, w0, w1, w2, scale, shift = theirs = [torch.tensor(a, requires_grad=True) for a in arrays]
    h = F.max_pool2d(F.conv2d(x, w0, padding=1).tanh(), 3, 2, 1)
    y = F.batch_norm(F.conv2d(h, w1, None, stride, 1, 1, groups), None, None, scale, shift, True)
    (y + F.conv2d(h, w2, stride=stride)).relu().flatten(1).cumsum(1).mean().backward()

    norm = nn.BatchNorm(16)
    x, w0, w1, w2, norm.weight, norm.bias = ours = [Tensor(array) for array in arrays]
    h = x.conv2d(w0, padding=1).tanh().max_pool2d(3, 2, padding=1)
    with Tensor.train():
        y = norm(h.conv2d(w1, None, groups, stride, padding=1))
    loss = (y + h.conv2d(w2, stride=stride)).relu().flatten(1).cumsum(1).mean()
    Tensor.realize(*(found := loss.gradient(*ours)))
    for got, expected in zip(found, theirs, strict=True):
        np.testing.assert_allclose(got.numpy(), expected.grad, rtol=1e-3, atol=2e-4)


def test_long_odd_rows_of_a_temporary_are_padded_to_whole_cache_lines():
    rng = np.random.default_rng(0)
    x, w = (Tensor(rng.standard_normal(shape, np.float32)) for shape in ((5, 16), (16, 2051)))

    def result():
        return (x @ w).log_softmax().exp().square() @ w.T

    first = kernels_of(result())[0]
    assert [stride_of(first.stores[0], [axis]) for axis in first.ranges] == [2080, 1]
    with Context(NOOPT=1):
        expected = result().numpy()
    np.testing.assert_allclose(result().numpy(), expected, atol=1e-5)


def test_sums_over_the_same_rows_of_one_tensor_share_a_kernel():
    a, b = given(300, 64), given(300, 64)
    (kernel,) = kernels_of(a.sum(0), (a * b).sum(0))
    assert isinstance(kernel, Reduction) and len(kernel.stores) == 2
    assert len(kernels_of(a.sum(0), b.sum(0))) == 2


def test_an_activations_gradient_is_an_epilogue_that_stores_nothing_else():
    x, w, g = given(64, 96), given(96, 80), given(64, 80)
    (kernel,) = kernels_of(*(x.gelu() @ w).gradient(x, gradient=g))
    assert isinstance(kernel, Contraction) and len(kernel.stores) == 1


def test_temporaries_of_many_sizes_take_no_more_than_those_alive_at_once():
    def several_then_one(x):
        parts = [(x + n).contiguous() for n in range(4)]
        total = sum(part.flip(0) for part in parts).contiguous()
        return total.repeat(3).contiguous()[-2:] + 0

    x, step = Tensor(np.arange(1 << 18, dtype=np.float32)), TinyJit(several_then_one)
    GlobalCounters.reset()
    before = GlobalCounters.mem_used
    assert [step(x).tolist() for _ in range(3)] == [[10, 6]] * 3
    assert GlobalCounters.mem_peak - before < x.nbytes() * 5.01  # the parts and their total
    with Context(MAX_BUFFER_SIZE=3 * x.nbytes()):
        assert several_then_one(x).tolist() == [10, 6]


def test_channels_stay_last_through_a_residual_in_a_products_epilogue(channels_last):
    x = given(2, 3, 24, 24).conv2d(given(16, 3, 2, 2), stride=2).permute(0, 2, 3, 1).layernorm()
    x = x.permute(0, 3, 1, 2)
    for _ in range(2):
        mixed = x.conv2d(given(16, 1, 3, 3), groups=16, padding=1).permute(0, 2, 3, 1).layernorm()
        x = x + (mixed @ given(16, 16)).permute(0, 3, 1, 2)
    for kernel in kernels_of(x.mean((2, 3)))[:-1]:
        strides = [(axis.src[0].arg, stride_of(kernel.stores[0], [axis])) for axis in kernel.ranges]
        assert (16, 1) in strides


def test_two_reshapes_of_one_permutation_share_its_buffer():
    q, k, v = (given(2, 4, 32, 16) for _ in range(3))
    rows = q.scaled_dot_product_attention(k, v).transpose(1, 2).reshape(64, 64)
    assert len(kernels_of(rows @ given(64, 64), rows.sum(0))) == 3


def test_a_gpu_reads_a_depthwise_filter_along_its_channels(monkeypatch):
    device = Device["PYTHON"]
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, channels_last=True))
    clear_caches()
    arrays = [np.random.default_rng(0).random(shape, "f") for shape in ((1, 8, 5, 5), (8, 1, 3, 3))]
    x, filters = (Tensor(each, "PYTHON") for each in arrays)
    y = x.conv2d(filters, groups=8, padding=1)
    last = kernels_of(y)[-1]
    (channels,) = [axis for axis in last.ranges if axis.src[0].arg == 8]
    assert 1 in [stride_of(node, [channels]) for node in last.nodes if node.op is Ops.LOAD]
    expected = F.conv2d(*map(torch.tensor, arrays), groups=8, padding=1)
    np.testing.assert_allclose(y.numpy(), expected, rtol=1e-5)
    clear_caches()
