"""`loomgrad.fft`, against NumPy's values and PyTorch's gradients."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, checkpoint, fft, jvp, scan, vmap


def signal(name, *shape):
    real, imag = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    return real if name.startswith("rfft") else real + 1j * imag


def assert_near(got, expected):
    assert got.shape == expected.shape
    assert_allclose(got.numpy(), expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("rfft", (3, 7), {"n": 10, "norm": "ortho"}),
        ("irfft", (2, 6), {"n": 7}),
        ("ifft", (9, 2), {"n": 6, "dim": 0, "norm": "forward"}),
        ("irfftn", (2, 3, 4), {"dim": (2, 1)}),
    ],
)
def test_values_and_gradients(name, shape, options):
    x = signal(name, *shape)
    ours, theirs = Tensor(x), torch.tensor(x, requires_grad=True)
    got, expected = getattr(fft, name)(ours, **options), getattr(torch.fft, name)(theirs, **options)
    seed = signal("rfft" if name.startswith("irfft") else "fft", *got.shape)
    expected.backward(torch.tensor(seed))
    assert_near(got.gradient(ours, gradient=Tensor(seed))[0], theirs.grad.numpy())
    assert_near(got, expected.detach().numpy())


@pytest.mark.parametrize(
    ("name", "n"),
    [
        ("rfft", 4200),
        *[
            pytest.param(*x, marks=pytest.mark.extended)
            for x in [("irfft", 4200), ("fft", 70001), ("rfft", 74), ("irfft", 74), ("rfft", 93)]
        ],
    ],
)
def test_long_signals_and_large_primes(name, n):
    x = signal(name, n)
    before = GlobalCounters.global_ops
    assert_near(getattr(fft, name)(Tensor(x), n), getattr(np.fft, name)(x, n))
    assert GlobalCounters.global_ops - before < 60 * n * np.log2(n)


@pytest.mark.extended
@pytest.mark.parametrize(("name", "n"), [("rfft", 74), ("irfft", 72), ("rfft", 5), ("irfft", 5)])
def test_the_decomposition(name, n):
    x = signal(name, n, 2)
    with Context(NOOPT=1):
        assert_near(getattr(fft, name)(Tensor(x), n, 0), getattr(np.fft, name)(x, n, 0))


def test_a_part_of_the_result_is_not_mistaken_for_all_of_it():
    x = signal("fft", 2, 4)
    assert_near(fft.fft(Tensor(x)).real[:, :3] + 1, np.fft.fft(x).real[:, :3] + 1)


def test_replays_with_changing_batches_and_lengths():
    transform = TinyJit(lambda x: fft.rfft(x * 2))
    for shape in [(3, 4), (3, 4), (4, 4), (21, 4), (2, 4), (2, 6)]:
        x = signal("rfft", *shape)
        assert_near(transform(Tensor(x)), np.fft.rfft(x * 2))


def test_in_a_scan_and_on_shards():
    x = signal("fft", 2, 4)
    assert_near(scan(lambda _, row: (None, fft.fft(row)), None, Tensor(x))[1], np.fft.fft(x))
    assert_near(fft.fft2(Tensor(x).shard(("CPU:0", "CPU:1"), 0)), np.fft.fft2(x))


def test_under_function_transforms():
    x, step = signal("fft", 2, 4), signal("rfft", 2, 4) * np.complex64(1j)
    z = Tensor(x)
    assert_near(vmap(fft.fft)(z), np.fft.fft(x))
    assert_near(jvp(lambda z: fft.fft(z * z), [z], [Tensor(step)])[1], np.fft.fft(2 * x * step))
    spectrum = checkpoint(fft.fft)(z)
    assert_near(spectrum.gradient(z, gradient=spectrum)[0], 4 * x)


def test_stft():
    x, window = signal("rfft", 2, 40), np.hanning(5).astype(np.float32)
    expected = torch.stft(
        torch.tensor(x), 8, 3, 5, torch.tensor(window), normalized=True, return_complex=True
    )
    assert_near(fft.stft(Tensor(x), 8, 3, 5, Tensor(window), normalized=True), expected.numpy())


def test_frequencies():
    assert_near(fft.fftshift(fft.fftfreq(5, 0.1)), np.fft.fftshift(np.fft.fftfreq(5, 0.1)))
    assert_near(fft.rfftfreq(5), np.fft.rfftfreq(5))
    assert fft.ifftshift(Tensor([[1j, 2, 3]])).tolist() == [[2, 3, 1j]]


def test_bad_input():
    x = Tensor.ones(2, 3)
    for error, words, call in [
        (TypeError, "use fft", lambda: fft.rfft(x * 1j)),
        (ValueError, "at least one point", lambda: fft.irfft(x[:, :1])),
        (ValueError, "at least one point", lambda: fft.fft(x, -1)),
        (ValueError, "norm", lambda: fft.fft(x, norm="unit")),
        (AssertionError, "cannot transform", lambda: fft.fftn(x, (2,), (0, 1))),
        (AssertionError, "window", lambda: fft.stft(x, 4, window=x[0])),
    ]:
        with pytest.raises(error, match=words):
            call()
