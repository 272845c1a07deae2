import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from loomgrad import Tensor, Variable
from loomgrad.backend import AttentionBackward, Contraction
from loomgrad.extend import Built, collect_events


@pytest.mark.parametrize(
    "shapes",
    [
        ((7,), (7,)),
        ((3, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 1, 5, 13), (3, 13, 7)),
        ((3, 0), (0, 2)),
    ],
)
def test_matmul(compare, shapes):
    compare(lambda a, b: a @ b, None, *shapes)


def test_linear(compare):
    compare(Tensor.linear, lambda x, w, b: x @ w + b, (3, 7), (7, 5), (5,), order=2)
    compare(Tensor.linear, lambda x, w, b: x * w + b, (3, 7), (7,), (7,))


def test_a_bias_joins_the_sum_before_it_is_rounded():
    x, w, b = (Tensor(each, dtype="half") for each in ([[2048, 1]], [[1], [1]], [-2048]))
    assert x.linear(w, b).item() == x.unsqueeze(0).conv2d(w.T.unsqueeze(0), b).item() == 1


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("ij,jk", [(3, 5), (5, 7)]),
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ij", [(3, 2, 3)]),
        ("i,j->ji", [(2,), (3,)]),
        (",i->", [(), (3,)]),
        ("...ij, ...jk -> ...ik", [(2, 1, 3, 5), (4, 5, 2)]),
        ("a...,...->a", [(2, 3, 4), (4,)]),
        ("ij,ij->j", [(1, 3), (5, 3)]),
        ("ab,cd,bc,d->a", [(2, 3), (5, 7), (3, 5), (7,)]),
        ("bi,bj,bk->b", [(2, 3), (2, 5), (2, 0)]),
    ],
)
def test_einsum(compare, formula, shapes):
    compare(lambda *xs: Tensor.einsum(formula, *xs), lambda *xs: torch.einsum(formula, xs), *shapes)


def test_einsum_contracts_pair_by_pair():
    one = Tensor(np.ones((128, 128), np.float32))
    assert Tensor.einsum("ab,cd,ef,bc,de,fa", [one] * 6).item() == 128**6


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 3, 11), (4, 3, 3), {"stride": 3, "padding": 2}),
        ((2, 4, 7, 5), (6, 2, 3, 2), {"groups": 2, "dilation": (2, 1), "padding": (1, 0)}),
        ((1, 3, 5, 5), (3, 1, 3, 3), {"groups": 3, "stride": 2}),
        ((1, 2, 3, 4, 5), (3, 2, 2, 1, 3), {"stride": (1, 2, 2)}),
        ((1, 1, 1), (1, 1, 1), {"stride": 5, "padding": 2}),
        ((0, 2, 3), (1, 2, 2), {}),
    ],
)
def test_convolution(compare, x, w, options):
    theirs = getattr(functional, f"conv{len(x) - 2}d")
    compare(lambda *a: Tensor.conv2d(*a, **options), lambda *a: theirs(*a, **options), x, w, w[:1])


def test_convolution_with_uneven_padding_and_its_second_gradients(compare):
    compare(
        lambda x, w: x.conv2d(w, stride=2, padding=(1, 0, -1, 2)) ** 2,
        lambda x, w: functional.conv2d(functional.pad(x, (1, 0, -1, 2)), w, stride=2) ** 2,
        *[(2, 2, 5, 6), (3, 2, 3, 2)],
        order=2,
    )


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 3, 5), (3, 2, 3), {"stride": 3, "padding": 1, "output_padding": 2}),
        ((1, 4, 3, 4), (4, 3, 2, 3), {"groups": 2, "stride": (2, 1), "dilation": 2}),
        ((1, 2, 4), (2, 1, 2), {"dilation": 3, "output_padding": 2}),
    ],
)
def test_transposed_convolution(compare, x, w, options):
    theirs = getattr(functional, f"conv_transpose{len(x) - 2}d")
    bias = (w[1] * options.get("groups", 1),)
    compare(
        lambda *a: Tensor.conv_transpose2d(*a, **options),
        lambda *a: theirs(*a, **options),
        x,
        w,
        bias,
    )


POOLS = [
    {"kernel_size": 2},
    {"kernel_size": (3, 2), "stride": (2, 1), "padding": 1},
    {"kernel_size": 3, "stride": 3, "padding": 1, "ceil_mode": True},
    {"kernel_size": 2, "stride": 3, "ceil_mode": True},
    {"kernel_size": (2, 1, 3)},
]


@pytest.mark.parametrize("options", [*POOLS, {"kernel_size": 2, "dilation": 2, "stride": 1}])
def test_max_pool(compare, options):
    theirs = (
        functional.max_pool3d if np.size(options["kernel_size"]) == 3 else functional.max_pool2d
    )
    options = options | {"return_indices": True}
    compare(lambda x: x.max_pool2d(**options), lambda x: theirs(x, **options), (2, 3, 5, 7))


@pytest.mark.parametrize("options", [*POOLS, POOLS[2] | {"count_include_pad": False}])
def test_avg_pool(compare, options):
    theirs = (
        functional.avg_pool3d if np.size(options["kernel_size"]) == 3 else functional.avg_pool2d
    )
    compare(lambda x: x.avg_pool2d(**options), lambda x: theirs(x, **options), (2, 3, 5, 6))


def test_max_pool_never_picks_padding():
    x = Tensor([[-128, -128]], dtype="int8")
    values, indices = x.max_pool2d((1, 2), padding=(0, 1), return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([[-128, -128]], [[0, 1]])


def test_max_unpool(compare):
    compare(
        lambda x: Tensor.max_unpool2d(*x.max_pool2d(return_indices=True), output_size=x.shape),
        lambda x: functional.max_unpool2d(
            *functional.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape
        ),
        (2, 3, 5, 4),
    )


@pytest.mark.parametrize("size", [(7, 3), (1, 10)])
@pytest.mark.parametrize(
    ("mode", "corners"),
    [("linear", False), ("linear", True), ("nearest", None), ("nearest-exact", None)],
)
def test_interpolate(compare, size, mode, corners):
    theirs = "bilinear" if mode == "linear" else mode
    compare(
        lambda x: x.interpolate(size, mode, corners),
        lambda x: functional.interpolate(x, size, mode=theirs, align_corners=corners),
        (1, 2, 3, 5),
    )


def test_batchnorm(compare):
    compare(
        Tensor.batchnorm,
        lambda x, w, b, mean, scale: ((x.mT - mean) * scale * w + b).mT,
        (2, 3, 5),
        *[(3,)] * 4,
    )


@pytest.mark.parametrize(
    ("heads", "mask", "options"),
    [
        (4, [], {}),
        (4, [], {"is_causal": True}),
        (2, [], {"enable_gqa": True}),
        (4, [(3, 5)], {}),
        (1, [np.tri(3, 5, 1, bool)], {}),
    ],
)
def test_attention(compare, heads, mask, options):
    compare(
        lambda *a: Tensor.scaled_dot_product_attention(*a, **options),
        lambda *a: functional.scaled_dot_product_attention(*a, **options),
        *[(2, 4, 3, 7), (2, heads, 5, 7), (2, heads, 5, 2), *mask],
    )


def _left_padded(queries, keys):
    """The first sequence's first two queries may attend to nothing."""
    return np.tri(queries, keys, dtype=bool) & (np.arange(keys) >= [[2], [0]])[:, None, None]


@pytest.mark.parametrize(("queries", "keys", "order"), [(1, 37, 1), (19, 23, 1), (3, 4, 2)])
@pytest.mark.parametrize("kind", ["bool", "int64", "bias"])
def test_a_query_that_may_attend_to_nothing_gives_zeros(compare, kind, queries, keys, order):
    allowed = _left_padded(queries, keys)
    bias = np.where(allowed, np.linspace(-1, 1, keys), -np.inf)

    def theirs(q, k, v, mask):
        scores = q @ k.transpose(-1, -2) / 4 + (mask if kind == "bias" else 0)
        flags = torch.tensor(allowed)
        return (scores.masked_fill(~flags, -1e30).softmax(-1) * flags) @ v

    mask = bias if kind == "bias" else (allowed * 3).astype(kind)
    shapes = (2, 2, queries, 16), (2, 1, keys, 16), (2, 1, keys, 8)
    compare(Tensor.scaled_dot_product_attention, theirs, *shapes, mask, order=order)


def test_dropout_keeps_a_wholly_masked_query_finite():
    x = Tensor.ones(2, 1, 5, 4).contiguous()
    with Tensor.train():
        result = x.scaled_dot_product_attention(x, x, Tensor(_left_padded(5, 5)), 0.5)
    assert np.isfinite(result.sum().gradient(x)[0].numpy()).all()
    assert_array_equal(result.numpy()[0, 0, :2], 0)


@pytest.mark.parametrize(("shape", "keys"), [((2, 2, 48, 16), 48), ((3, 35, 24), 37)])
def test_flash_attention_drops_what_dropout_would_and_stores_no_scores(shape, keys):
    Tensor.manual_seed(0)
    sizes = shape, *[(*shape[:-2], keys, shape[-1])] * 2, (shape[-2], keys)
    q, k, v, bias = given = [Tensor.randn(each).realize() for each in sizes]

    def by_hand():
        scores = (q @ k.transpose(-1, -2) * shape[-1] ** -0.5 + bias).contiguous()
        return scores.softmax().dropout(0.3) @ v

    results = []
    for attend in by_hand, lambda: q.scaled_dot_product_attention(k, v, bias, 0.3):
        Tensor.manual_seed(1)
        with Tensor.train(), collect_events() as events:
            y = attend()
            results.append([y, *y.square().sum().gradient(*given), Tensor.rand(3)])
            Tensor.realize(*results[-1])
    for expected, found in zip(*results, strict=True):
        assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-5)
    kernels = [each.kernel for each in events if isinstance(each, Built)]
    assert not any(isinstance(each, Contraction) for each in kernels)
    assert any(isinstance(each, AttentionBackward) for each in kernels)


def test_a_mask_hides_no_nan_of_a_query_that_attends():
    q, k = Tensor([[np.nan] * 2] * 2), Tensor.ones(3, 2)
    result = q.scaled_dot_product_attention(k, k, Tensor([[0, 0, 0], [0, 1, 0]]))
    assert_array_equal(result.numpy(), [[0, 0], [np.nan, np.nan]])


def test_attention_over_a_symbolic_length():
    x = Tensor(np.random.default_rng(0).standard_normal((2, 9, 4)).astype(np.float32))

    def attend(length):
        seen = x[:, :length]
        return seen.scaled_dot_product_attention(seen[:1], seen[1:], None, 0, True, True).sum(1)

    for length in (1, 6):
        got = attend(Variable("length", 1, 9).bind(length))
        assert_allclose(got.numpy(), attend(length).numpy(), 1e-5, 1e-6)


LABELS = np.array([[0, 4, 2], [2, 1, 2]])
LOSSES = {
    "binary": (
        lambda x, y, **kw: x.sigmoid().binary_crossentropy(y.sigmoid(), **kw),
        lambda x, y, **kw: functional.binary_cross_entropy(x.sigmoid(), y.sigmoid(), **kw),
        [(3, 5), (3, 5)],
    ),
    "binary logits": (
        lambda x, y, **kw: x.binary_crossentropy_logits(y, pos_weight=y[0].detach(), **kw),
        lambda x, y, **kw: functional.binary_cross_entropy_with_logits(
            x, y, pos_weight=y[0].detach(), **kw
        ),
        [(3, 5), (3, 5)],
    ),
    "sparse": (
        lambda x, y, **kw: x.sparse_categorical_crossentropy(y, 2, 0.2, **kw),
        lambda x, y, **kw: functional.cross_entropy(
            x.mT, y, ignore_index=2, label_smoothing=0.2, **kw
        ),
        [(2, 3, 5), LABELS],
    ),
    "classes": (Tensor.cross_entropy, functional.cross_entropy, [(2, 5, 3), LABELS]),
    "one sample": (Tensor.cross_entropy, functional.cross_entropy, [(5,), 3]),
    "probabilities": (
        lambda x, y, **kw: x.cross_entropy(y.softmax(1), label_smoothing=0.1, **kw),
        lambda x, y, **kw: functional.cross_entropy(x, y.softmax(1), label_smoothing=0.1, **kw),
        [(3, 5), (3, 5)],
    ),
    "nll": (
        lambda x, y, w, **kw: x.nll_loss(y, w.detach().abs(), 1, **kw),
        lambda x, y, w, **kw: functional.nll_loss(x, y, w.detach().abs(), ignore_index=1, **kw),
        [(2, 5, 3), LABELS, (5,)],
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_losses(compare, name, reduction):
    ours, theirs, inputs = LOSSES[name]
    compare(
        lambda *a: ours(*a, reduction=reduction),
        lambda *a: theirs(*a, reduction=reduction),
        *inputs,
    )


def test_losses_stay_finite_at_certainty():
    p, logits = Tensor([0.0, 1.0, 0.0, 1.0]), Tensor([[0.0, -np.inf]])
    loss = p.binary_crossentropy(Tensor([0, 1, 1, 0]), "none")
    assert np.isfinite(loss.sum().gradient(p)[0].numpy()).all()
    assert_array_equal(loss.numpy(), [0, 0, 100, 100])
    loss = logits.cross_entropy(Tensor([0]), "sum")
    assert loss.gradient(logits)[0].tolist() == [[0, 0]]
    assert loss.item() == 0
