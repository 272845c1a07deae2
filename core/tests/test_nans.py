"""`DEBUG_NANS`."""

import inspect
import math

import pytest

from loomgrad import Context, Tensor, TinyJit, nn


def line_with(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def test_it_names_the_line_that_made_the_nan():
    def f(x):
        harmless = (x > 0).where(x.log(), 0)
        root = (x * 2).sqrt()
        return (harmless + root).softmax().sum()

    where = f"test_nans.py:{line_with(f, 'sqrt')}: this line made a NaN, in sqrt"
    with Context(DEBUG_NANS=1):
        assert f(Tensor([0.0, 1.0])).item() == pytest.approx(1)
        with pytest.raises(FloatingPointError, match=where):
            f(Tensor([-1.0, 1.0])).item()


def test_it_names_the_line_whose_gradient_made_one_in_a_recorded_step():
    weight = Tensor([1.0, 2.0], requires_grad=True)
    optimizer = nn.optim.SGD([weight], 0.5)

    @TinyJit
    def step(x):
        optimizer.zero_grad()
        loss = (weight * x).square().sum()
        loss.sqrt().backward()
        optimizer.step()

    with Tensor.train():
        for _ in range(3):
            step(Tensor([1.0, 1.0]))
        line = line_with(step.fxn, "square")
        with (
            Context(DEBUG_NANS=1),
            pytest.raises(FloatingPointError, match="the gradient of") as error,
        ):
            step(Tensor([0.0, 0.0]))
    assert int(str(error.value).split(":")[1]) == line


def test_a_nan_in_the_data_is_named_where_it_is_first_used():
    with Context(DEBUG_NANS=1):
        x = Tensor([1.0, math.nan]).flip(0).contiguous().realize()
        assert x[1].exp().item() == pytest.approx(math.e)
        with pytest.raises(FloatingPointError, match=r"was given a NaN .* in exp"):
            x.exp().sum().item()
