import operator

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from loomgrad import Context, Tensor, Variable, dtypes

INF, NAN = np.inf, np.nan
MAGNITUDES = [0, 1e-30, 1e-8, 1e-3, 0.49, 0.5, 0.999, 1, 1.001, 2.5, 3, 6, 30, 89, 1e4, 1e20, 3e38]
EDGES = np.array([*MAGNITUDES, INF, *(-float(each) for each in MAGNITUDES), -INF, NAN], np.float32)

FUNCTIONS = {
    name: getattr(torch, name)
    for name in [
        *("neg", "abs", "square", "sqrt", "rsqrt", "reciprocal", "trunc", "ceil", "floor", "round"),
        *("exp", "exp2", "log", "log2", "log10", "erf", "sigmoid"),
        *("sin", "cos", "tan", "asin", "acos", "atan"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    ]
}
ACTIVATIONS = {
    name: getattr(functional, name)
    for name in [
        *("relu", "relu6", "leaky_relu", "hardsigmoid", "hardtanh", "hardswish"),
        *("logsigmoid", "silu", "mish", "softsign", "softplus", "elu", "celu"),
    ]
} | {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "selu": lambda x: 1.0507 * functional.elu(x, 1.67326),
}
UNARY = FUNCTIONS | ACTIVATIONS


@pytest.mark.parametrize("name", UNARY)
def test_unary_and_two_gradients(compare, name):
    x = np.linspace(-4.1, 4.3, 13)
    if name in ("asin", "acos", "atanh"):
        x /= 4.5
    elif name in ("sqrt", "rsqrt", "log", "log2", "log10", "acosh"):
        x += 5.2
    order = 1 if name in ("hardsigmoid", "trunc", "ceil", "floor", "round") else 2
    compare(getattr(Tensor, name), UNARY[name], x, order=order)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", UNARY)
def test_unary_is_relatively_accurate_at_edge_values(name, dtype):
    x = EDGES.astype(dtype)
    # PyTorch's activations multiply infinity by 0, where the limit is finite.
    given = np.clip(x, -1e100, 1e100, dtype=float) if name in ACTIVATIONS else x.astype(float)
    want = UNARY[name](torch.tensor(given)).numpy()
    if name in ACTIVATIONS:
        want = np.where(np.abs(want) > 1e90, np.copysign(INF, want), want)
    with np.errstate(over="ignore"):
        want = want.astype(dtype)
    # The reference for these two is itself inexact: it cancels, or cuts over to x.
    # For the others, a subnormal intermediate may be flushed to 0.
    floor = {"gelu": 1e-15, "softplus": 1e-12}.get(name, 1e-36)
    tolerance = 4e-6 if dtype == "float32" else 1e-12
    got = getattr(Tensor(x), name)().numpy()
    assert_allclose(got, want, tolerance, floor, strict=True)


@pytest.mark.parametrize("name", ["asinh", "acosh"])
def test_inverse_hyperbolics_are_exact_on_both_sides_of_their_huge_arguments(name):
    x = 2.0**28 * np.array([0.9, 1.1, 1000])
    assert_allclose(getattr(Tensor(x), name)().numpy(), getattr(np, f"arc{name[1:]}")(x), 1e-14)


@pytest.mark.parametrize("name", [*ACTIVATIONS, "sigmoid", "tanh", "asinh", "atan", "erf"])
def test_gradient_is_finite_for_any_number(name):
    x = Tensor(EDGES[:-1])
    reference = torch.tensor(np.clip(EDGES[:-1], -1e30, 1e30), dtype=float, requires_grad=True)
    UNARY[name](reference).sum().backward()
    got = getattr(x, name)().sum().gradient(x)[0].numpy()
    assert_allclose(got, reference.grad.numpy(), 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["sin", "tan", "asin", "sinh", "asinh", "atanh", "ceil", "sqrt"])
def test_odd_functions_keep_the_sign_of_zero(name):
    assert np.signbit(getattr(Tensor([0.0, -0.0]), name)().numpy()).tolist() == [False, True]


@pytest.mark.parametrize("name", ["rsqrt", "mish", "gelu", "softplus", "selu", "sinh", "log10"])
def test_half_is_rounded_once(name):
    x = Tensor(np.linspace(0.01, 9, 257).astype(np.float16))
    got, want = getattr(x, name)(), getattr(x.float(), name)().half()
    assert_array_equal(got.numpy(), want.numpy(), strict=True)


@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_narrow_gradient_does_not_use_the_rounded_result(name):
    x = Tensor([3.0, 5.0], dtype="bfloat16")
    got, want = (getattr(y, name)().sum().gradient(x)[0].numpy() for y in (x, x.float()))
    assert_array_equal(got, want)


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite", "sign", "logical_not"])
def test_predicates(name):
    assert_array_equal(
        getattr(Tensor(EDGES), name)().numpy(), getattr(np, name)(EDGES), strict=True
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.gelu("none"), functional.gelu),
        (lambda x: x.softplus(3), lambda x: functional.softplus(x, 3)),
        (lambda x: x.celu(0.3), lambda x: functional.celu(x, 0.3)),
        (lambda x: x.clip(-0.5, 0.4) ** 2, None),
        *[(lambda x, n=n: x**n, None) for n in (1, 2, 3, 7, -1, -2, 11)],
        *[(lambda x, n=n: (x.abs() + 0.1) ** n, None) for n in (0.5, -0.5, 1.7)],
        (lambda x: 2.5**x, None),
    ],
)
def test_functions_with_parameters(compare, ours, theirs):
    compare(ours, theirs, (7,), order=2)


BINARY = {
    "add": (operator.add, None),
    "sub": (operator.sub, None),
    "mul": (operator.mul, None),
    "div": (operator.truediv, None),
    "mod": (operator.mod, None),
    "fmod": (lambda a, b: a.fmod(b), None),
    "pow": (lambda a, b: a.abs() ** b, None),
    "maximum": (lambda a, b: a.maximum(b), None),
    "minimum": (lambda a, b: a.minimum(b), None),
    "copysign": (lambda a, b: a.copysign(b), None),
    "logaddexp": (lambda a, b: a.logaddexp(b), None),
    "lerp": (lambda a, b: a.lerp(b, b * a), None),
    "where": (lambda a, b: (a > b).where(a * a, b), lambda a, b: torch.where(a > b, a * a, b)),
}


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("shapes", [((3, 1, 5), (7, 1)), ((), ()), ((0, 3), (1,))])
def test_binary(compare, name, shapes):
    compare(*BINARY[name], *shapes)


@pytest.mark.parametrize("name", ["div", "pow", "logaddexp"])
def test_binary_second_gradients(compare, name):
    compare(*BINARY[name], (5,), (5,), order=2)


@pytest.mark.parametrize(
    "name",
    [
        "mod",
        "fmod",
        "pow",
        "maximum",
        "minimum",
        "copysign",
        "logaddexp",
        "isclose",
        "floor_divide",
    ],
)
def test_binary_at_edge_values(name):
    values = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 100, INF, -INF, NAN], np.float32)
    a, b = values[:, None], values
    ours = operator.floordiv if name == "floor_divide" else getattr(Tensor, name)
    with np.errstate(all="ignore"):
        assert_allclose(ours(Tensor(a), Tensor(b)).numpy(), getattr(np, name)(a, b), 1e-6, 1e-37)


def test_ties_and_bounds_share_or_pass_the_gradient(compare):
    compare(lambda a, b: a.maximum(b) + a.clamp(1, 2), None, [1.0, 2.0, 0.0], [1.0, 3.0, 0.0])


def test_powers_of_zero(compare):
    compare(lambda x: x**0 + x**1 + x**2 + x**2.5, None, [0.0, 1.0])


def test_a_nan_bound_gives_nan():
    assert_array_equal(Tensor([1.0, 5.0]).clamp(Tensor([NAN, 0]), 3).numpy(), [NAN, 3])


def test_rounding_gives_zero_gradients_to_backward():
    x = Tensor([1.5], requires_grad=True)
    x.round().sum().backward()
    assert x.grad.tolist() == [0]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_like_numpy(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, 0, 1, 2, 7, limits.max - 1, limits.max], dtype)
    a, b = values[:, None], np.concatenate([values, ~values[2:6]])
    counts = np.array([0, 1, 5, limits.bits - 1, limits.bits, 100], dtype)
    cases = [(op, b) for op in (operator.sub, operator.mul, operator.floordiv, operator.mod)]
    cases += [(op, counts) for op in (operator.lshift, operator.rshift, operator.pow)]
    cases += [(lambda a, b: abs(a) ^ ~b | -a & b, b), (lambda a, _: a**5, b)]
    for op, other in cases:
        with np.errstate(all="ignore"):
            assert_array_equal(op(Tensor(a), Tensor(other)).numpy(), op(a, other), strict=True)


def test_integer_powers():
    assert (Tensor([1, -1, -1, 2, 0]) ** Tensor([-3, -3, -2, -1, 0])).tolist() == [1, -1, 1, 0, 1]
    assert (2 ** Tensor([0, 10])).tolist() == [1, 1024]
    assert (Tensor([4, 7]) ** 0).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64"])
def test_a_power_is_a_float_if_either_operand_is(dtype):
    whole = np.array([2, 7, 30])
    x = Tensor(whole.astype(dtype))
    for got, want in [
        (x**0.5, whole**0.5),
        (x**-1.0, 1 / whole),
        (x**7.0, whole**7.0),
        (x ** np.float32(1.5), whole**1.5),
        (x ** Tensor([0.5, -2.0, 0.25]), whole ** np.array([0.5, -2, 0.25])),
        (0.5**x, 0.5**whole),
    ]:
        assert got.dtype is dtypes.float32
        assert_allclose(got.numpy(), want, 1e-5)


SCALAR_USES = {
    "add": lambda x, c: c + x,
    "sub": lambda x, c: c - x,
    "mul": lambda x, c: x * c,
    "div": lambda x, c: x / c,
    "reflected div": lambda x, c: c / x,
    "floor div": lambda x, c: c // x,
    "mod": lambda x, c: c % x,
    "fmod": lambda x, c: x.fmod(c),
    "reflected pow": lambda x, c: c**x,
    "maximum": lambda x, c: x.maximum(c),
    "clamp": lambda x, c: x.clamp(max_=c),
    "lerp": lambda x, c: x.lerp(0, c),
    "leaky_relu": lambda x, c: x.leaky_relu(c),
}


@pytest.mark.parametrize("dtype", ["half", "bfloat16"])
@pytest.mark.parametrize("use", SCALAR_USES)
def test_a_scalar_keeps_float32_precision_beside_a_narrow_float(use, dtype):
    x = Tensor([-60000, -3, 0.01, 1, 1.5, 2048, 60000], dtype=dtype)
    for scalar in (100000, 2049, 1.0004, 1e-8, 0.5):
        got, wide = SCALAR_USES[use](x, scalar), SCALAR_USES[use](x.float(), scalar)
        assert got.dtype is x.dtype
        assert_array_equal(got.numpy(), wide.cast(got.dtype).numpy(), f"with {scalar}")


def test_a_comparison_takes_a_scalar_as_a_narrow_float_would_store_it():
    x = Tensor([0.1, 60000, np.inf], dtype="half")
    assert (x == 0.1).tolist() == (x <= 0.1).tolist() == [True, False, False]
    assert (x > 100000).tolist() == [False, False, True]


def test_a_scalar_keeps_its_precision_in_gradients_variables_and_a_narrow_default():
    x, seed = Tensor([3.0], dtype="half"), Tensor([49152.0], dtype="half")
    assert (x / 98304).gradient(x, gradient=seed)[0].item() == 0.5
    assert (seed / Variable("count", 1, 1 << 20).bind(98304)).item() == 0.5
    with Context(DEFAULT_FLOAT="HALF"):
        halved = Tensor([100000]) * 0.5
    assert (halved.dtype, halved.item()) == (dtypes.half, float(np.float16(50000)))


@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "int32"), ("uint8", "float32"), ("float64", "int16"), ("float16", "uint64")],
)
def test_bitcast(source, target):
    array = np.arange(1, 25).reshape(3, 8).astype(source)
    assert_array_equal(Tensor(array).bitcast(target).numpy(), array.view(target), strict=True)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda: Tensor([1], dtype="half") * 2.5, dtypes.half),
        (lambda: Tensor([1], dtype="uint8") + 1, dtypes.uint8),
        (lambda: Tensor([1], dtype="uint8") + Tensor(1, dtype="int8"), dtypes.int16),
        (lambda: Tensor([True]) + 1, dtypes.int32),
        (lambda: Tensor([1]).sinh(), dtypes.float32),
        (lambda: Tensor([1], dtype="uint8").hardtanh(), dtypes.uint8),
        (lambda: Tensor([1]).ceil(), dtypes.int32),
        (lambda: Tensor([1], dtype="bfloat16").lerp(2, 0.5), dtypes.bfloat16),
        (lambda: Tensor([1], dtype="half").logaddexp(Tensor([1.0])), dtypes.float32),
        (lambda: Tensor([1], dtype="int8").sum(), dtypes.int32),
        (lambda: Tensor([1], dtype="uint8").cumsum(), dtypes.uint32),
        (lambda: Tensor([1], dtype="half").var(), dtypes.half),
        (lambda: Tensor([1], dtype="int8") @ Tensor([1], dtype="int8"), dtypes.int8),
        (lambda: Tensor([1.0]).argsort(), dtypes.int32),
    ],
)
def test_result_dtypes(function, dtype):
    assert function().dtype is dtype
