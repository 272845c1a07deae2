"""Bad input is refused at the call, with the type of exception that tinygrad raises."""

import pytest

from loomgrad import Tensor, Variable

ERRORS = {
    ValueError: [
        (lambda x: x + Tensor.ones(2), "broadcast"),
        (lambda x: x.reshape(4), "reshape"),
        (lambda x: x.reshape(2, 3, None), "reshape"),
        (lambda x: x[:0].unflatten(1, (2, 2)), "reshape"),
        (lambda x: x.expand(3, 3), "broadcast"),
        (lambda x: x.expand(-2, 2, 3), "expand"),
        (lambda x: x.expand(4 - Variable("n", 1, 9).bind(6), 2, 3), "expand"),
        (lambda x: x.pad((Variable("n", -1, 1).bind(-1), 0)), "by a variable"),
        (lambda x: x.pad((1, 1, 1)), "two numbers"),
        (lambda x: x.pad(((1, 1),)), "does not fit"),
        (lambda x: x.pad((-2, -2)), "crops"),
        (lambda x: x.pad((3, 0), "reflect"), "reflect"),
        (lambda x: x.pad_to(1, 3), "cannot pad"),
        (lambda x: x[::0], "step"),
        (lambda x: x.topk(4), "top 4"),
        (lambda x: x.dropout(1.5), "1.5"),
        (lambda x: x.cross_entropy(x, "most"), "most"),
        (lambda x: x.scatter_reduce(0, x.int(), x, "most"), "most"),
        (lambda x: x.int() << -1, "negative"),
        (lambda x: x.repeat(-1, 1), "repeat"),
        (lambda x: x.keccak("md5"), "md5"),
        (lambda x: x.avg_pool2d(padding=(1, 1, 1)), "padding"),
        (lambda _: Tensor.rand(2, dtype="int32"), "randint"),
        (lambda _: Tensor.randint(2, low=3, high=3), "no integers"),
        (lambda _: Tensor.arange(200, dtype="int8"), "overflows"),
        (lambda _: Tensor.linspace(0, 1, -1), "linspace"),
        (lambda _: Tensor.eye(-1), "negative"),
    ],
    IndexError: [
        (lambda x: x.sum(2), "axis 2"),
        (lambda x: x.sort(-3), "axis -3"),
        (lambda x: x[2], "out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[True], "not an index"),
        (lambda x: x[1.0], "not an index"),
        (lambda x: x[x], "integers"),
        (lambda x: x[[True, False, True]], "mask"),
        (lambda x: x[[0, 1], [0, 1, 2]], "do not fit"),
        (lambda x: x[:0].argmax(0), "no elements"),
    ],
    RuntimeError: [
        (lambda x: x @ x, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: x.permute(0, 0), "order"),
        (lambda x: x.reshape(-1, -1), "-1"),
        (lambda x: x.flatten(1, 0), "flatten"),
        (lambda x: x[0, 0].unfold(0, 1, 1), "windows"),
        (lambda x: x & x, "float32"),
        (lambda x: x >> 1, "float32"),
        (lambda x: x.int() ** -1, "negative power"),
        (lambda x: x.clamp(), "min_"),
        (lambda x: x.bitcast("float64"), "whole number"),
        (lambda x: x.one_hot(2), "integers"),
        (lambda x: x.roll((1, 1), 0), "shift"),
        (lambda x: x.diagonal(0, 1, 1), "twice"),
        (lambda x: x.lerp(x.to("CPU:1"), 0.5), "different devices"),
        (lambda x: x.scaled_dot_product_attention(x, x, x, is_causal=True), "not both"),
    ],
    AssertionError: [
        (lambda x: x.cat(x.T), "join"),
        (lambda x: x.stack(x[0]), "join"),
        (lambda x: x.split([1, 2]), "add up"),
        (lambda x: x[None].conv2d(Tensor.ones(1, 3, 1)), "convolve"),
        (lambda x: x[None].conv2d(Tensor.ones(1, 2, 4)), "do not fit"),
        (lambda x: x[None].conv2d(Tensor.ones(1, 2, 1), x), "bias"),
        (lambda x: x.gather(0, Tensor([0])), "does not fit"),
        (lambda x: x.scatter(0, x.int(), x[:1]), "outgrows"),
        (lambda x: Tensor.einsum("ij,jk", x, x), "disagree"),
        (lambda x: Tensor.einsum("i", x), "does not fit"),
        (lambda x: Tensor.einsum("ij->k", x), "output"),
        (lambda x: x.rearrange("a b -> a"), "same axes"),
        (lambda x: x.rearrange("a (b c) -> a b c", c=2), "split"),
        (lambda x: x.rearrange("a (b -> a b"), "not a formula"),
        (lambda x: x.multinomial(4), "replacement"),
        (lambda x: x.cross_entropy(Tensor([0, 1, 2])), "labels"),
        (lambda x: x.interpolate((2,), "cubic"), "cubic"),
        (lambda x: x[0].svd(), "two axes"),
    ],
    TypeError: [
        (lambda x: Tensor.cat([x, x]), "separate"),
        (lambda x: x.reshape(1.5, 4), "integer"),
        (lambda _: Tensor.randint(2, dtype="float32"), "integers"),
    ],
    OverflowError: [
        (lambda x: x.cast("uint8") + 256, "256"),
        (lambda x: x.cast("uint8").pad((1, 1), value=-1), "-1"),
        (lambda x: x.cast("int8").scatter(0, x.int(), 300), "300"),
    ],
    NotImplementedError: [(lambda x: x.pad((1, 1), "wrap"), "wrap")],
    AttributeError: [(lambda x: x.cast("float128"), "float128")],
}


@pytest.mark.parametrize(
    ("error", "call", "words"), [(error, *case) for error in ERRORS for case in ERRORS[error]]
)
def test_refused(error, call, words):
    with pytest.raises(error, match=words):
        call(Tensor.ones(2, 3))
