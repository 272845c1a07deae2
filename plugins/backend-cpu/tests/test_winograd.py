"""Winograd's method, forced on wherever it applies, at other processors' widths."""

import dataclasses
import importlib

import numpy as np
import pytest
import torch
from torch.nn import functional

import loomgrad_cpu
from loomgrad import Tensor
from loomgrad.extend import Built, clear_caches, collect_events
from loomgrad_cpu.templates import propose

winograd = importlib.import_module("loomgrad_cpu.templates.winograd")
BOTH = {"cpu winograd", "cpu winograd gradient"}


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
