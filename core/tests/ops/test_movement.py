import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from loomgrad import Tensor, Variable

CASES = {
    "reshape": (lambda x: x.permute(2, 0, 1).reshape(-1, 3), None),
    "expand": (lambda x: x.unsqueeze(1).expand(-1, 4, -1, -1), None),
    "flip": (lambda x: x.flip(0, 2), None),
    "unflatten": (lambda x: x.flatten(1).unflatten(1, (5, -1)), None),
    "unfold": (lambda x: x.unfold(2, 3, 2), None),
    "split": (lambda x: x.split(2, 2), None),
    "chunk": (lambda x: x.chunk(2, 1), None),
    "cat": (lambda x: x.cat(x[:, :0], x * 2, dim=1), lambda x: torch.cat([x, x * 2], 1)),
    "stack": (lambda x: Tensor.stack([x, -x] * 3, dim=-1), lambda x: torch.stack([x, -x] * 3, -1)),
    "repeat": (lambda x: x.repeat(2, 1, 2, 3), None),
    "repeat none": (lambda x: x.repeat(1, 0, 1), None),
    "repeat_interleave": (lambda x: x.repeat_interleave(3, 1), None),
    "repeat_interleave flat": (lambda x: x.repeat_interleave(2), None),
    "roll": (lambda x: x.roll((1, -7), (1, 2)), None),
    "roll flat": (lambda x: x.roll(4), None),
    "triu": (lambda x: x.triu(1), None),
    "tril": (lambda x: x.tril(-1), None),
    "diagonal": (lambda x: x.diagonal(1, 1, 2), None),
    "diagonal below": (lambda x: x.diagonal(-2, 2, 0), None),
    "diagonal outside": (lambda x: x.diagonal(9), None),
    "diag": (lambda x: x.sum((0, 1)).diag(), None),
    "masked_fill": (lambda x: x.masked_fill(x > 0, 7), None),
    "shrink_to": (lambda x: x.shrink_to(1, None, 2), lambda x: x[:1, :, :2]),
    "pad_to": (lambda x: x.pad_to(3, None, 6), lambda x: functional.pad(x, (0, 1, 0, 0, 0, 1))),
    "pad pairs": (
        lambda x: x.pad(((1, 0), None, (-1, 2)), value=3),
        lambda x: functional.pad(x, (-1, 2, 0, 0, 1, 0), value=3),
    ),
    "rearrange": (
        lambda x: x.rearrange("a ... c -> (c ...) 1 a"),
        lambda x: x.permute(2, 1, 0).flatten(0, 1).unsqueeze(1),
    ),
    "rearrange split": (
        lambda x: x.flatten(1).rearrange("a (b c) -> c (a b)", c=5),
        lambda x: x.flatten(0, 1).T,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(2, 3, 5), (0, 3, 5)])
def test_movement(compare, name, shape):
    if not shape[0] and name in ("shrink_to", "pad_to"):
        shape = (2, 0, 5)
    compare(*CASES[name], shape)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(2, 1, 0, 2), (-1, 3, 1, 0)])
def test_pad(compare, mode, padding):
    compare(lambda x: x.pad(padding, mode), lambda x: functional.pad(x, padding, mode), (2, 3, 5))


def test_pad_keeps_its_value():
    assert Tensor([1]).pad((1, 0), value=-np.inf).tolist() == [-np.inf, 1]
    assert np.signbit(Tensor([1.0]).pad((1, 0), value=-0.0).numpy()[0])
    assert Tensor([np.inf]).pad((1, 0)).tolist() == [0, np.inf]


@pytest.mark.parametrize("indexing", ["ij", "xy"])
def test_meshgrid(compare, indexing):
    compare(
        lambda *xs: Tensor.meshgrid(*xs, indexing=indexing),
        lambda *xs: torch.meshgrid(*xs, indexing=indexing),
        *[(2,), (3,), ()],
    )


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("arange", (7,)),
        ("arange", (5, -6, -3)),
        ("arange", (3, 3)),
        ("arange", (0.5, 2, 0.25)),
        ("linspace", (-1, 0.7, 7)),
        ("linspace", (3, 9, 1)),
        ("linspace", (3, 9, 0)),
        ("eye", (3, 5)),
        ("eye", (0,)),
    ],
)
def test_creation(name, args):
    got, want = getattr(Tensor, name)(*args).numpy(), getattr(np, name)(*args)
    assert got.shape == want.shape
    assert_allclose(got, want, 1e-6)


VIEWS = {
    "slice": lambda x: x[::-1],
    "reshape": lambda x: x.T.reshape(4),
    "unfold": lambda x: x.unfold(0, 1, 1),
    "diagonal": lambda x: x.diagonal(),
    "rearrange": lambda x: x.rearrange("a b -> (b a)"),
    "shrink_to": lambda x: x.shrink_to(2, 2),
    "chunk": lambda x: x.chunk(1)[0],
}
COPIES = {
    "pad": lambda x: x.pad((0, 0)),
    "pad mode": lambda x: x.pad((0, 0), "reflect"),
    "pad_to": lambda x: x.pad_to(2, 2),
    "index": lambda x: x[[0, 1]],
    "cast": lambda x: x.float(),
    "bitcast": lambda x: x.bitcast("float32"),
    "cat": lambda x: x.cat(),
    "repeat": lambda x: x.repeat(1, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(1, 0),
    "roll": lambda x: x.roll(0),
    "diag": lambda x: x.diag(),
    "sum": lambda x: x.sum(()),
    "pow": lambda x: x**1,
    "einsum": lambda x: Tensor.einsum("ij->ij", x),
    "dropout": lambda x: x.dropout(),
    "interpolate": lambda x: x.interpolate((2, 2), "nearest"),
    "max_pool2d": lambda x: x.max_pool2d(1),
    "logcumsumexp": lambda x: x[:1].logcumsumexp(),
}


@pytest.mark.parametrize("name", VIEWS | COPIES)
def test_views_alias_and_copies_do_not(name):
    base = Tensor([[1.0, 2.0], [3.0, 4.0]])
    result = (VIEWS | COPIES)[name](base)
    base += 10
    assert (result.numpy().min() > 10) == (name in VIEWS)
    result.assign(0)
    assert (base.numpy().min() == 0) == (name in VIEWS)


def test_one_hot():
    assert_array_equal(Tensor([1, 0]).one_hot(3).numpy(), [[0, 1, 0], [1, 0, 0]])
    assert Tensor([1], dtype="uint8").one_hot(300).sum().item() == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.pad((1, 2), "reflect"),
        lambda x: x.pad_to(3, 8, value=1),
        lambda x: x.repeat_interleave(2, 1).triu(1),
        lambda x: x.cat(x.roll(1, 0), dim=1),
        lambda x: x.expand(3, 3, -1).diagonal(),
        lambda x: x[:, -100:100:2],
        lambda x: x.topk(2)[0],
        lambda x: Tensor.full((2, 2), x.shape[1]),
    ],
)
def test_symbolic_sizes(function):
    x = Tensor(np.arange(24, dtype=np.float32).reshape(3, 8))
    want = function(x[:, :5])
    got = function(x[:, : Variable("length", 1, 8).bind(5)]).shrink_to(want.shape)
    assert_array_equal(got.numpy(), want.numpy(), strict=True)
