"""Winograd's method, forced on wherever it applies, at other processors' widths."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import loomgrad_cpu
from loomgrad import Context, Tensor, TinyJit
from loomgrad.extend import Built, clear_caches, collect_events
from loomgrad_cpu.kernels import propose, winograd

BOTH = {"cpu winograd", "cpu winograd weight gradient"}


@pytest.fixture
def machine(monkeypatch):
    """Sets the bytes in a vector, the registers and the cores."""

    def use(vector_bytes=32, vector_registers=16, cores=2):
        sizes = {"vector_bytes": vector_bytes, "vector_registers": vector_registers, "cores": cores}
        monkeypatch.setattr(winograd, "_DIRECT_CYCLES", 1e9)
        monkeypatch.setattr(
            loomgrad_cpu,
            "propose",
            lambda kernel, target: propose(kernel, dataclasses.replace(target, **sizes)),
        )
        clear_caches()

    yield use
    clear_caches()


def templates_for(*tensors):
    with collect_events() as events:
        Tensor.realize(*tensors)
    return {event.template for event in events if isinstance(event, Built)}


def check(function, theirs, *shapes):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    tensors = [Tensor(each, "CPU") for each in arrays]
    exact = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
    found = [function(Tensor.conv2d, *tensors)]
    found += found[0].square().sum().gradient(*tensors)
    with torch.enable_grad():
        wanted = [function(theirs, *exact)]
        wanted += torch.autograd.grad(wanted[0].square().sum(), exact)
    assert templates_for(*found) >= BOTH
    for result, reference in zip(found, wanted, strict=True):
        reference = reference.numpy(force=True)
        assert np.abs(result.numpy() - reference).max() <= 3e-6 * np.abs(reference).max()


@pytest.mark.parametrize("sizes", [(64, 32, 3), (16, 32, 1)])
def test_odd_sizes_in_both_layouts(machine, sizes):
    def twice(convolve, x, v, bias, w):  # what lies between the two has its channels last
        return convolve(convolve(x * 0.1, v, bias, padding=1).tanh(), w)

    machine(*sizes)
    check(twice, functional.conv2d, (3, 19, 9, 21), (35, 19, 3, 3), (35,), (5, 35, 3, 3))


def test_groups_with_rows_and_channels_that_are_cut_up(machine):
    machine()
    shapes = (1, 262, 4, 201), (266, 131, 3, 3)
    check(lambda convolve, x, w: convolve(x, w, groups=2, padding=2), functional.conv2d, *shapes)


def test_a_volume(machine):
    machine()
    shapes = (2, 5, 4, 7, 6), (9, 5, 3, 3, 3)
    check(lambda convolve, x, w: convolve(x, w, padding=1), functional.conv3d, *shapes)


def test_a_result_depends_on_its_own_window_alone(machine):
    machine()
    random = np.random.default_rng(0)
    x = np.zeros((1, 8, 12, 12), np.float32)
    x[0, :, 3, 4], x[0, 0, 8, 9] = 1e30, np.nan
    y = Tensor(x, "CPU").conv2d(Tensor(random.standard_normal((8, 8, 3, 3), np.float32), "CPU"))
    assert "cpu winograd" in templates_for(y)
    untouched = np.ones((10, 10), bool)
    untouched[1:4, 2:5] = untouched[6:9, 7:10] = False
    assert (y.numpy()[..., untouched] == 0).all()
    assert np.isnan(y.numpy()[..., 6:9, 7:10]).all()


def _spike(*values):
    def spoil(array, random):
        array.flat[random.choice(array.size - 1, len(values), replace=False)] = values
        array.flat[-1] = values[0]  # beside the zeros that fill the last tile

    return spoil


def _alternate(array, random):
    """The transforms overflow, and no product does."""
    array[-1, -1] = 3e38 * (-1) ** np.arange(array.shape[-1])


def _plain_loops(function, *arrays):
    with Context(NOOPT=1):
        return [each.numpy() for each in function(*(Tensor(each, "CPU") for each in arrays))]


def _assert_alike(found, wanted):
    """Infinities and NaN must be in the same places. Each channel has a scale of its own."""
    finite = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    scale = finite.max((2, 3), keepdims=True).astype(np.float64) + 1e-3
    np.testing.assert_allclose(found / scale, wanted / scale, rtol=0, atol=2e-5)


@pytest.mark.parametrize("sizes", [(64, 32, 3), (16, 16, 1)])
def test_extreme_operands_give_what_the_direct_sum_does(machine, sizes):
    def with_gradients(x, w, seed):
        y = x.conv2d(w, padding=1, groups=2)
        return y, *y.gradient(x, w, gradient=seed)

    machine(*sizes)
    random, templates = np.random.default_rng(0), set()
    shapes = (3, 38, 11, 21), (42, 19, 3, 3), (3, 42, 11, 21)
    spoilers = _spike(np.inf), _spike(-np.inf, np.inf, np.nan), _alternate
    for spoil, which in itertools.product(spoilers, range(3)):
        arrays = [random.uniform(-1e-3, 1e-3, shape).astype(np.float32) for shape in shapes]
        spoil(arrays[which], random)
        found = with_gradients(*(Tensor(each, "CPU") for each in arrays))
        templates |= templates_for(*found)
        for result, wanted in zip(found, _plain_loops(with_gradients, *arrays), strict=True):
            _assert_alike(result.numpy(), wanted)
    assert templates >= BOTH


def test_products_that_overflow_do_not_cancel(machine):
    machine()
    w = np.zeros((8, 8, 3, 3), np.float32)
    w[..., 0], w[..., 2] = 1e20, -1e20
    y = Tensor(np.full((1, 8, 6, 6), 1e20, np.float32), "CPU").conv2d(Tensor(w, "CPU"))
    assert "cpu winograd" in templates_for(y)
    assert not np.isfinite(y.numpy()).any()


def test_prepacked_filters_may_become_extreme_and_recover(machine):
    machine()
    random = np.random.default_rng(0)
    x, plain = (random.random(shape, np.float32) for shape in [(1, 9, 7, 8), (40, 9, 3, 3)])
    spoiled, w = plain.copy(), Tensor(plain, "CPU").realize()
    spoiled[37, 4, 1, 2] = -np.inf
    convolve = TinyJit(lambda x: x.conv2d(w))
    with collect_events() as events:
        for weights in plain, plain, plain, spoiled, plain:
            w.assign(Tensor(weights, "CPU")).realize()
            (wanted,) = _plain_loops(lambda x, w: [x.conv2d(w)], x, weights)
            _assert_alike(convolve(Tensor(x, "CPU")).numpy(), wanted)
    built = [event for event in events if isinstance(event, Built)]
    assert any(it.template == "cpu winograd" and it.sources[0].signature.prepares for it in built)


@pytest.mark.parametrize(
    ("channels", "options", "pays"),
    [(32, {}, True), (2, {}, False), (32, {"stride": 2}, False), (32, {"dilation": 2}, False)],
)
def test_it_is_used_where_it_applies_and_pays(channels, options, pays):
    clear_caches()
    x, w = (
        Tensor.empty(count, channels, size, size, device="CPU")
        for count, size in [(8, 34), (64, 3)]
    )
    assert ("cpu winograd" in templates_for(x.realize().conv2d(w.realize(), **options))) is pays
