"""Compares an operation, and its gradients, with PyTorch's in float64."""

import numpy as np
import pytest
import torch

from loomgrad import Tensor

# Relative to each expected element, plus to the largest of them, counted as 0.01 to 100.
TOLERANCES = {"float32": 2e-5, "float64": 1e-10}


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _assert_close(got, want, tolerance, label):
    assert got.shape == want.shape, label
    assert (got.dtype.kind == "f") == (want.dtype.kind == "f"), label
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, label)
        return
    with np.errstate(over="ignore"):
        want = want.astype(got.dtype)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0.01)
    np.testing.assert_allclose(got, want, tolerance, tolerance * min(scale, 100), err_msg=label)


def _compare(ours, theirs, *inputs, order=1, dtype="float32"):
    """An input is an array, or the shape of a random one. `theirs` None means `ours` itself."""
    rng = np.random.default_rng(0)

    def both(array):
        if array.dtype.kind != "f":
            return Tensor(array), torch.tensor(
                array.astype("int64" if array.dtype != bool else bool)
            )
        array = array.astype(dtype)
        return Tensor(array), torch.tensor(array, dtype=torch.float64, requires_grad=True)

    pairs = [
        both(np.asarray(rng.standard_normal(each) if isinstance(each, tuple) else each))
        for each in inputs
    ]
    got = _as_list(ours(*(pair[0] for pair in pairs)))
    want = _as_list((theirs or ours)(*(pair[1] for pair in pairs)))
    targets = [pair for pair in pairs if pair[1].requires_grad]
    levels = [(got, want)]
    for _ in range(order):
        terms = [
            (a, b, *both(np.asarray(rng.standard_normal(tuple(b.shape)))))
            for a, b in zip(got, want, strict=True)
            if b.requires_grad
        ]
        got = sum((a * weight).sum() for a, _, weight, _ in terms).gradient(
            *(t for t, _ in targets)
        )
        want = torch.autograd.grad(
            sum((b * weight).sum() for _, b, _, weight in terms),
            [t for _, t in targets],
            create_graph=True,
            materialize_grads=True,
        )
        levels.append((got, want))
    Tensor.realize(*(each for got, _ in levels for each in got))
    for level, (got, want) in enumerate(levels):
        for at, (a, b) in enumerate(zip(got, want, strict=True)):
            label = f"derivative {level}, result {at}"
            _assert_close(a.numpy(), b.numpy(force=True), TOLERANCES[dtype], label)


@pytest.fixture
def compare():
    return _compare
