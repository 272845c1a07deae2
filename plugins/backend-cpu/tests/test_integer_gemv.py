"""One vector times quantised weights, in integers, is as accurate as in float32."""

import gguf
import numpy as np
import pytest

from loomgrad import Device, Tensor
from loomgrad.extend import Built, clear_caches, collect_events
from loomgrad.formats.ggml import Packed, format_of
from loomgrad_cpu.target import Processor

pytestmark = pytest.mark.skipif(
    not Processor.of(Device["CPU"].target).has("avx2"), reason="it is a kernel for AVX2"
)
SMALL_BLOCKS, K_QUANTS = "Q4_0 Q4_1 Q5_0 Q5_1".split(), "Q2_K Q3_K Q4_K Q5_K Q6_K".split()


def weights(name, *shape, seed=0):
    """Random codes and scales, and their values in float64."""
    kind = gguf.GGMLQuantizationType[name]
    form, random = format_of(kind), np.random.default_rng(seed)
    size = *shape[:-1], shape[-1] // form.block_elements * form.block_bytes
    data = random.integers(256, size=size, dtype=np.uint8)
    data[..., 1::2] ^= ((data[..., 1::2] & 0x7C) == 0x7C) * np.uint8(0x40)  # every half is finite
    return Packed(Tensor(data).realize(), form), gguf.dequantize(data, kind).astype(np.float64)


def computed(result, template="cpu integer gemv"):
    clear_caches()
    with collect_events() as events:
        values = result.numpy()
    assert template in [each.template for each in events if isinstance(each, Built)]
    return values


def assert_accurate(found, x, matrix):
    """To a few roundings of the sum's terms."""
    error = np.abs(found - (matrix * x).sum(-1))
    assert (error <= 5e-7 * np.abs(matrix * x).sum(-1)).all()


@pytest.mark.parametrize(
    ("name", "length"),
    [(name, 576) for name in SMALL_BLOCKS]
    + [(name, 768) for name in K_QUANTS]
    + [("Q4_0", 64), ("Q5_1", 192), ("Q5_0", 256), ("Q4_K", 256), ("Q4_0", 1 << 16)],
)
def test_each_format(name, length):
    packed, matrix = weights(name, 45, length)
    x = np.random.default_rng(1).standard_normal(length, np.float32)
    assert_accurate(computed(packed.decode() @ Tensor(x)), x, matrix)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K"])
def test_activations_of_any_size(name):
    packed, matrix = weights(name, 40, 512)
    plain = np.random.default_rng(1).standard_normal(512, np.float32)
    by_group = plain * np.float32(10) ** (np.arange(512, dtype=np.float32) // 32 * 3 - 40)
    extremes = np.copysign(np.nextafter(np.float32(2), 0), plain)
    for x in (
        plain * 1e-33,
        plain * 1e-14,
        plain * 1e22,
        plain * 1e27,
        by_group,
        extremes,
        0 * plain,
    ):
        assert_accurate(computed(packed.decode() @ Tensor(x)), x, matrix)


@pytest.mark.parametrize("outlier", [1e4, -1e9])
@pytest.mark.parametrize(("name", "length"), [("Q4_0", 128), ("Q6_K", 768)])
def test_an_outlier_costs_nothing_where_its_weight_is_zero(name, length, outlier):
    packed, matrix = weights(name, 256, length)
    x = np.random.default_rng(1).standard_normal(length, np.float32)
    x[32:64], x[5] = 0, outlier
    unmoved = matrix[:, 5] == 0
    assert unmoved.any()
    assert_accurate(computed(packed.decode() @ Tensor(x))[unmoved], x, matrix[unmoved])


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_infinities_are_where_a_direct_sum_has_them(special):
    packed, matrix = weights("Q4_0", 64, 128)
    x = np.ones(128, np.float32)
    x[77] = special
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(computed(packed.decode() @ Tensor(x)), (matrix * x).sum(-1))


def test_two_formats_in_one_kernel():
    (first, a), (second, b) = weights("Q4_K", 50, 512), weights("Q6_K", 50, 512, seed=1)
    x = np.random.default_rng(1).standard_normal(512, np.float32)
    found = computed(first.decode() @ Tensor(x).relu() - second.decode() @ Tensor(x))
    assert_accurate(found, np.hstack([np.maximum(x, 0), x]), np.hstack([a, -b]))


def test_each_chosen_expert_has_a_vector_of_its_own():
    (packed, matrices), chosen = weights("Q4_K", 5, 48, 512), [3, 0, 3]
    x = np.random.default_rng(1).standard_normal((3, 1, 512), np.float32)
    picked = Packed(packed.data[Tensor(chosen)], packed.format).decode()
    assert_accurate(computed(Tensor(x) @ picked.transpose(1, 2))[:, 0], x, matrices[chosen])


@pytest.mark.parametrize(("name", "length"), [("Q4_0", 160), ("Q5_0", 352), ("IQ4_NL", 512)])
def test_what_does_not_fit_is_multiplied_in_floats(name, length):
    packed, matrix = weights(name, 40, length)
    x = np.random.default_rng(1).standard_normal(length, np.float32)
    assert_accurate(computed(packed.decode() @ Tensor(x), "cpu gemv"), x, matrix)


def test_a_kernel_with_64_bit_values():
    (packed, matrices), chosen = weights("Q4_0", 3, 40, 512), [2, 0]
    x = np.random.default_rng(1).standard_normal(512, np.float32)
    picked = Packed(packed.data[Tensor(chosen, dtype="int64")], packed.format).decode()
    assert_accurate(computed((picked @ Tensor(x)).double()), x, matrices[chosen])


@pytest.mark.parametrize(
    ("shape", "padding"),
    [((1, 1), (0, 0)), ((2, 32), (2, 0)), ((4, 16), (0, 16))],
    ids=["one for a row", "padded groups", "padded halves"],
)
def test_codes_that_fill_a_register_with_one_value(shape, padding):
    random, padding = np.random.default_rng(0), [(0, 0), *[(each, 0) for each in padding]]
    data = random.integers(256, size=(40, *shape), dtype=np.uint8)
    scales, x = (random.standard_normal(size, np.float32) for size in ((40, 4, 1), (4, 32)))
    weight = (Tensor(data).pad(padding).int() & 15).float() * Tensor(scales)
    matrix = np.broadcast_to((np.pad(data, padding) & 15) * scales.astype(np.float64), (40, 4, 32))
    found = computed((weight * Tensor(x)).sum((1, 2)))
    assert_accurate(found, x.ravel(), matrix.reshape(40, -1))


@pytest.mark.parametrize("spacing", [2, 32, 512])
@pytest.mark.parametrize("others", [slice(None), slice(32)])
def test_large_activations_whose_weights_are_zero_spoil_nothing(spacing, others):
    random = np.random.default_rng(0)
    codes, x = random.integers(-8, 8, (40, 16, 32), np.int8), np.zeros(512, np.float32)
    x[others] = random.standard_normal(512)[others]
    codes.reshape(40, -1)[:, ::spacing], x[::spacing] = 0, 1e7
    scales = random.random((40, 16, 1), np.float32)
    weight = (((Tensor(codes + 8).int() & 15) - 8) * Tensor(scales)).flatten(1)
    assert_accurate(computed(weight @ Tensor(x)), x, (codes * scales.astype("d")).reshape(40, -1))
