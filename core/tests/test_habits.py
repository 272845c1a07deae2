"""What programs expect of a tensor from Python, NumPy, PyTorch and tinygrad."""

import numpy as np
import pytest
import torch
from loomgrad.uop.ops import KernelInfo, UOp, resolve

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, dtypes, helpers


def test_numbers_and_text():
    x = Tensor([2.75])
    assert (float(x), int(x), f"{x:6.1f}", f"{x.sum()}") == (2.75, 2, "   2.8", "2.75")
    assert f"{x}" == repr(x)
    with pytest.raises(AssertionError, match="exactly one element"):
        float(Tensor([1.0, 2.0]))


@pytest.mark.parametrize(
    "function",
    [np.sum, np.max, np.std, np.exp, np.size, np.argsort, np.linalg.norm, np.transpose],
)
def test_numpy_functions(function):
    array = np.array([[1.0, 5.0], [4.0, 2.0]], np.float32)
    np.testing.assert_array_equal(function(Tensor(array)), function(array))


def test_arrays_beside_tensors():
    array = np.array([[1.0, 5.0], [4.0, 2.0]], np.float32)
    x = Tensor(array.T)
    assert (x @ array).tolist() == (array.T @ array).tolist()
    (gradient,) = (array @ x).sum().gradient(x)
    assert gradient.tolist() == [[5, 5], [7, 7]]
    assert np.mean(a=x, axis=0, keepdims=True).tolist() == [[3, 3]]
    with pytest.raises(TypeError, match="cannot write to a tensor"):
        np.copyto(x, array)


@pytest.mark.parametrize("dtype", ["bfloat16", "int64", "bool"])
def test_a_tensor_of_pytorch_is_copied(dtype):
    theirs = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T
    expected, ours = theirs.tolist(), Tensor(theirs.requires_grad_(dtype == "bfloat16"))
    theirs.detach().zero_()
    assert (ours.tolist(), ours.dtype) == (expected, getattr(dtypes, dtype))
    assert Tensor(theirs[:0]).shape == (0, 2) and Tensor(theirs[0, 0]).shape == ()
    assert Tensor(None).shape == (0,) and Tensor(ours, dtype="int8").tolist() == expected


def test_a_setting_of_the_program_is_guarded(monkeypatch):
    monkeypatch.setenv("GAIN", "3")
    gain = helpers.ContextVar("GAIN", 1)
    scaled = TinyJit(lambda x: x * gain.value if gain > 2 else x)
    for _ in range(3):
        assert scaled(Tensor([1])).item() == 3
    with Context(GAIN=5, WINO=1, FUSE_OPTIM=1, RANGEIFY=1, TRANSCENDENTAL=2):
        assert scaled(Tensor([1])).item() == 5 and helpers.WINO
    with pytest.raises(ValueError, match="GAIN='much'"):
        Context(GAIN="much")
    with pytest.raises(ValueError, match="loomgrad's own"):
        helpers.ContextVar("DEBUG", 0)


def test_a_recording_frees_its_intermediates():
    f, x = TinyJit(lambda x: (x + 1).contiguous().sum()), Tensor(np.ones(4096, np.float32))
    f(x)
    assert f.captured is None
    assert [f(x).item() for _ in range(4)] == [8192] * 4
    used = GlobalCounters.mem_used
    f.captured.free_intermediates()
    assert used - GlobalCounters.mem_used >= 4 * 4096
    assert [f(x).item() for _ in range(3)] == [8192] * 3


def test_functions_of_nodes():
    def kernel(out, x):
        i = UOp.range(2, 0)
        value = x[i].sin() + x[i].exp2() * x[i].log2() + x[i].sqrt()
        return out[i].store(value).end(i).sink(arg=KernelInfo(name="functions"))

    x = np.array([0.5, 3.0], np.float32)
    found = Tensor.empty(2).custom_kernel(Tensor(x), fxn=kernel)[0].numpy()
    np.testing.assert_allclose(found, np.sin(x) + 2**x * np.log2(x) + x**0.5, rtol=1e-5)
    assert not resolve(Variable("n", 1, 4) > 4) and resolve(Variable("n", 1, 4) > 2)


def test_clearing_the_disk_cache_keeps_downloads(tmp_path):
    for folder in ("kernels-v1", "downloads"):
        (tmp_path / folder).mkdir()
    with Context(CACHE_DIR=tmp_path):
        helpers.diskcache_clear()
    assert [each.name for each in tmp_path.iterdir()] == ["downloads"]
