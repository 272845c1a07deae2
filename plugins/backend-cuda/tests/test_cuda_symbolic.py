"""The wgmma kernels at symbolic sizes: on an sm_90 if there is one, and else on the simulator."""

import numpy as np
import pytest

from loomgrad import Device, Tensor, TinyJit, Variable, dtypes
from loomgrad.backend import DeviceError, upper
from loomgrad.extend import Built, clear_caches, collect_events
from loomgrad.plugin import host
from loomgrad_cuda.hopper import gemm, operand_plan
from loomgrad_cuda.simulator import simulator

N = -1  # in a shape, the symbolic size
HINT, BOUND = 128, 300
SIZES = (2, 77, 128, BOUND)


@pytest.fixture
def hopper(request, monkeypatch):
    clear_caches()
    try:
        is_real = Device["CUDA"].target.arch == "sm_90a"
    except DeviceError:
        is_real = False
    if is_real:
        yield
        return
    request.getfixturevalue("clang")
    monkeypatch.setenv("LOOM_CUDA_SIMULATE", "sm_90a")
    monkeypatch.setattr(Device, "_open", {k: v for k, v in Device._open.items() if "CUDA" not in k})
    host.backend("CUDA").register(plugin := simulator())
    yield
    host.backend("CUDA").unregister(plugin)
    clear_caches()


def hinted(size, hint=HINT, bound=BOUND):
    variable = Variable("n", 2, bound)
    return variable.replace(arg=variable.arg._replace(hint=hint)).bind(size)


def symbolic(array, shape, n):
    axes = zip(shape, array.shape, strict=True)
    padded = np.pad(array, [(0, upper(n) - size if each == N else 0) for each, size in axes])
    part = Tensor(padded, device="CUDA")[tuple(slice(n if each == N else None) for each in shape)]
    return part.contiguous().realize()


def values_of(result, shape):
    whole = Tensor.zeros(*map(upper, result.shape), device="CUDA").contiguous()
    whole[tuple(map(slice, result.shape))].assign(result.float())
    return whole.numpy()[tuple(map(slice, shape))]


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def templates_for(shapes, function, draw, check, sizes=SIZES, **bounds):
    """Checks the results against the CPU's at each size. Only the first size may build kernels."""
    random, built = np.random.default_rng(0), []
    for size in sizes:
        n = hinted(size, **bounds)
        arrays = [draw(random, [size if each == N else each for each in at]) for at in shapes]
        arrays = [each.astype(dtypes.bfloat16.numpy) for each in arrays]
        operands = [symbolic(*pair, n) for pair in zip(arrays, shapes, strict=True)]
        with collect_events() as events:
            Tensor.realize(*(results := as_list(function(*operands))))
        built.append([event.template for event in events if isinstance(event, Built)])
        expected = as_list(function(*(Tensor(each, device="CPU").float() for each in arrays)))
        for ours, theirs in zip(results, expected, strict=True):
            check(values_of(ours, theirs.shape), theirs.numpy())
    assert not any(built[1:])
    return built[0]


def small_integers(random, shape):
    return random.integers(-3, 4, shape)


def rounded_once(ours, exact):
    np.testing.assert_array_equal(ours, exact.astype(ours.dtype).astype(dtypes.bfloat16.numpy))


def check_product(shapes, function, **options):
    templates = templates_for(shapes, function, small_integers, rounded_once, **options)
    products = [each for each in templates if "GEMM" in each]
    assert products and all("wgmma" in each for each in products)
    return products


def _heads(x):
    return x.reshape(*x.shape[:2], -1, 64).transpose(1, 2)


def _linear(x, w, bias):
    return (x.matmul(w.T, dtype=dtypes.float32) + bias).relu().cast(x.dtype)


def _weight_gradient(x, g):
    return g.flatten(0, 1).T @ x.flatten(0, 1)


_PRODUCTS = {
    "rows": ([(3, N, 136), (264, 136), (264,)], _linear),
    "columns": ([(200, 72), (N, 72)], lambda a, b: a @ b.T),
    "transposed result": ([(N, 64), (64, 136)], lambda a, b: (a @ b).T.contiguous()),
    "sums": ([(3, N, 72), (3, N, 136)], _weight_gradient),
    "sums over two ranges": (
        [(3, N, 72), (N, 3, 80)],
        lambda x, g: _weight_gradient(x, g.transpose(0, 1)),
    ),
    "all but the last row": ([(2, N, 64), (64, 72)], lambda x, w: x[:, :-1] @ w),
    "scores": ([(2, N, 128)] * 2, lambda q, k: _heads(q) @ _heads(k).transpose(2, 3)),
    "batches": ([(N, 40, 16), (N, 16, 32)], lambda a, b: a @ b),
}


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", _PRODUCTS)
def test_products_are_exact(name):
    check_product(*_PRODUCTS[name], **({"sizes": (2, 7, 35)} if name == "batches" else {}))


@pytest.mark.usefixtures("gpu", "hopper")
@pytest.mark.parametrize(
    ("shapes", "function"),
    [
        ([(16, N, 768), (3072, 768), (3072,)], _linear),
        ([(16, N, 768), (16, N, 768)], _weight_gradient),
        ([(4, N, 8200), (8200, 264)], Tensor.matmul),
    ],
    ids=["rows", "sums", "few rows of a long sum"],
)
@pytest.mark.extended
def test_products_that_fill_a_real_gpu_are_exact(shapes, function):
    check_product(shapes, function, sizes=(2, 64, 77, 200, 256, 515), hint=256, bound=515)


def _convolution(x, w, g):
    y = x.conv2d(w, padding=1)
    return y, *y.gradient(x, w, gradient=g)


_PACKED = {
    "stored weights": ([(2, N, N), (2, N, 64)], lambda p, v: (p @ v, p.transpose(1, 2) @ v), {}),
    "odd rows": ([(2, N, 67), (67, 131)], lambda a, b: a @ b, {}),
    "convolution": (
        [(N, 64, 6, 8), (72, 64, 3, 3), (N, 72, 6, 8)],
        _convolution,
        {"sizes": (2, 7, 19), "hint": 8, "bound": 19},
    ),
    "convolution of any length": (
        [(2, 64, N), (72, 64, 5)],
        lambda x, w: x.conv2d(w, padding=2),
        {},
    ),
}


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", _PACKED)
def test_packed_products_are_exact(name, monkeypatch):
    monkeypatch.setattr(operand_plan, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(operand_plan, "_FEWEST_USES", 0)
    shapes, function, options = _PACKED[name]
    check_product(shapes, function, **options)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("rows", lambda tiling: (tiling.cluster, tiling.width, tiling.pieces)),
        ("rows", lambda tiling: (tiling.pieces > 0, -tiling.cluster, tiling.width)),
        ("rows", lambda tiling: (tiling.separate_epilogue, tiling.width)),
        ("sums", lambda tiling: tiling.split_k),
    ],
    ids=["clusters", "overlapped epilogue", "separate epilogue", "split-K"],
)
@pytest.mark.extended
def test_each_kind_of_tiling_is_exact(name, rank, monkeypatch):
    offered = gemm.timed_tilings

    def ranked(sizes, problem, cores):
        tilings = [each for _, each in offered(sizes, problem._replace(steps=16), 2 * cores)]
        return [(0, max(tilings, key=rank))]

    monkeypatch.setattr(gemm, "timed_tilings", ranked)
    check_product(*_PRODUCTS[name])


def _attend(q, k, v, mask=None, **options):
    return q.scaled_dot_product_attention(k, v, mask, **options)


def _padded(q, k, v, noise):
    mask = (noise > -1) | (noise == noise.max(1, keepdim=True))
    return _attend(*map(_heads, (q, k, v)), mask[:, None, None])


_ATTENTIONS = {
    "padding mask": ([*[(2, N, 128)] * 3, (2, N), (2, 2, N, 64)], _padded),
    "causal": ([(3, N, 64)] * 4, lambda *qkv: _attend(*qkv, is_causal=True)),
    "fixed keys": ([(2, N, 40), (2, 77, 40), (2, 77, 72), (2, N, 72)], _attend),
}


def within_rounding(ours, exact):
    step = 2.0**-dtypes.bfloat16.mantissa_bits
    np.testing.assert_allclose(ours, exact, step, step * np.abs(exact).max())


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", _ATTENTIONS)
@pytest.mark.extended
def test_attention_and_its_gradients_are_within_their_rounding(name):
    shapes, function = _ATTENTIONS[name]

    def compute(*operands):
        result = function(*operands[:-1])
        return result, *result.gradient(*operands[:3], gradient=operands[-1])

    draw = np.random.Generator.standard_normal
    templates = templates_for(shapes, compute, draw, within_rounding, (3, *SIZES[1:]))
    flash = [each for each in templates if "attention" in each]
    assert flash == ["wgmma flash attention", *["wgmma flash attention backward"] * 3]


@pytest.mark.usefixtures("hopper")
def test_a_replay_follows_new_sizes_and_addresses():
    @TinyJit
    def step(x, w, n):
        y = (x[:, :n].contiguous() @ w).clamp(-2, 2)
        return _weight_gradient(y, y.contiguous()).realize()

    random, kept = np.random.default_rng(0), []
    for size in (*SIZES, 77, 77, 2):
        x, w = small_integers(random, (2, BOUND, 64)), small_integers(random, (64, 72))
        kept += [Tensor(each.astype(dtypes.bfloat16.numpy), device="CUDA") for each in (x, w)]
        y = np.clip(x[:, :size] @ w, -2, 2).reshape(-1, 72)
        rounded_once(step(*kept[-2:], hinted(size)).float().numpy(), y.T @ y)
