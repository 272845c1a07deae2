"""Complex tensors, against NumPy's values and PyTorch's gradients."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from loomgrad import Tensor, TinyJit, dtypes, nn, scan
from loomgrad.nn.state import load_state_dict, safe_load, safe_save, torch_load


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, 2), "f").view("F")[..., 0]


def test_creation_keeps_shapes_and_precision():
    assert (z := Tensor([[1, 2j]])).dtype is dtypes.complex64
    assert (z.shape, z.nbytes(), len(z), isinstance(z, Tensor)) == ((1, 2), 16, 1, True)
    assert repr(z).endswith("complex64 on CPU:\n[[1.+0.j, 0.+2.j]]>".replace("CPU", z.device))
    assert Tensor(np.array([0.1j])).item() == (Tensor([1.0], dtype="double") * 0.1j).item() == 0.1j
    assert Tensor(2, dtype="complex64").item() == Tensor(np.complex64(2)).item() == 2 + 0j
    assert (z.ones_like() + Tensor.full((2,), 1j) + Tensor([1, 2])).tolist() == [[2 + 1j, 3 + 1j]]
    draws = Tensor.randn(4000, dtype="complex64").numpy()
    assert_allclose([draws.real.var(), draws.imag.var()], 0.5, atol=0.05)


EXPRESSIONS = {
    "arithmetic": lambda z, w, x: (2j - z) * w / (w + x) + x * z - 1 / z + z / x,
    "functions": lambda z, w, x: z.exp() + w.log() * z.conj() + z.sqrt(),
    "powers": lambda z, w, x: z**3 + w**-2 + z**w + 2**z,
    "parts": lambda z, w, x: z.abs() * w.angle() + z.real * w.imag + x.angle(),
    "reductions": lambda z, w, x: z.sum(-1, True) + z.prod(1, True) * w.mean() + z.cumsum(-1) * x,
    "products": lambda z, w, x: z @ z.conj().T + (z @ w) * (w @ w) * x[0],
    "movement": lambda z, w, x: z.T.flip((0,))[[0, 2, 2], 1:].unfold(0, 2, 1) * w.roll(1)[1:],
}  # fmt: skip


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each, marks=[] if each in ("arithmetic", "parts") else pytest.mark.extended)
        for each in EXPRESSIONS
    ],
)
def test_values_and_gradients(name):
    arrays = normal(2, 3), normal(3, seed=1), normal(3, seed=2).real.copy()
    ours = [Tensor(each, requires_grad=True) for each in arrays]
    theirs = [torch.tensor(each, requires_grad=True) for each in arrays]
    got, expected = EXPRESSIONS[name](*ours), EXPRESSIONS[name](*theirs)
    seed = normal(*got.shape, seed=3)
    for result, kind in ((got, Tensor), (expected, torch.tensor)):
        (result * kind(seed)).real.sum().backward()
    pairs = [(a.grad, b.grad) for a, b in zip(ours, theirs, strict=True) if b.grad is not None]
    got.realize(*[a for a, _ in pairs])
    for a, b in [(got, expected), *pairs]:
        assert_allclose(a.numpy(), b.detach().resolve_conj(), rtol=1e-4, atol=1e-5, strict=True)


def test_edges_of_the_range():
    z = np.complex64([3e30 + 4e30j, 3e-30 + 4e-30j, -4, 0])
    assert_allclose(Tensor(z).abs().numpy(), np.abs(z), rtol=1e-6)
    assert_allclose((Tensor(z[:3]) / Tensor(z[:3] * 1j)).numpy(), -1j, rtol=1e-6)
    assert_allclose(Tensor(z).sqrt().numpy(), np.sqrt(z), rtol=1e-6)
    assert (Tensor([0j, 0j]) ** Tensor([0.0, 0.5])).tolist() == [1, 0]


def test_joining_selecting_and_writing():
    z, x = Tensor([1j, 2 + 2j]), Tensor([5.0, 6.0])
    assert x.cat(z).tolist() == [5, 6, 1j, 2 + 2j]
    assert (x > 5).where(z, 3j).pad((1, 0), value=1j).tolist() == [1j, 3j, 2 + 2j]
    assert (z == 1j).tolist() == (x != z + 4 - 2j).tolist() == [True, False]
    assert Tensor.einsum("i,i", z, z).item() == -1 + 8j
    assert (x @ z).item() == complex(Tensor(z) @ x) == 12 + 17j
    view, earlier = z[1:], z * 1
    z[0], z.imag[1] = 7, -1
    z *= 1j
    z[z.abs() > 5] = x[0]
    assert (z.tolist(), view.tolist(), earlier.tolist()) == ([5, 1 + 2j], [1 + 2j], [1j, 2 + 2j])


@pytest.mark.parametrize(
    "call",
    [
        *[lambda z, x: z.max(), lambda z, x: z.var(), lambda z, x: z.float(), lambda z, x: z < 1],
        *[lambda z, x: x // z, lambda z, x: x.maximum(1j), lambda z, x: x.lerp(z, 0.5)],
        *[
            lambda z, x: x.assign(1j),
            lambda z, x: x.__setitem__(0, z[0]),
            lambda z, x: x.replace(z),
        ],
        *[lambda z, x: Tensor([1j], dtype="float32"), lambda z, x: Tensor.arange(2, dtype=z.dtype)],
        *[lambda z, x: x.sum(dtype=z.dtype), lambda z, x: nn.optim.SGD([z, x])],
    ],
)
def test_what_has_no_meaning_is_refused(call):
    with pytest.raises(TypeError, match=r"complex|real"):
        call(Tensor([1j, 2]), Tensor([1.0, 2.0]))


def test_a_loss_must_be_real_and_gradients_add_up():
    z = Tensor([3 + 4j], requires_grad=True)
    with pytest.raises(RuntimeError, match="must be real"):
        z.sum().backward()
    for _ in range(2):
        z.abs().sum().backward()
    assert_allclose(z.grad.numpy(), [1.2 + 1.6j])
    assert (z * 1j).gradient(z, gradient=Tensor([1 + 0j]))[0].tolist() == [-1j]


def test_the_jit_tells_complex_numbers_from_pairs():
    square = TinyJit(lambda z: z * z)
    for seed, rows in enumerate([2, 2, 2, 2, 3, 5, 2]):
        z = normal(rows, seed=seed)
        pairs = z.view("f").reshape(rows, 2)
        for array in (pairs, pairs, z, z):
            assert_allclose(square(Tensor(array)).numpy(), array * array, rtol=1e-5, strict=True)


def test_state_under_the_jit_and_in_a_scan():
    state = {"h": Tensor([1 + 0j]), "total": Tensor([0j])}

    @TinyJit
    def turn():
        state["h"] = state["h"] * 1j
        state["total"] += state["h"].conj()

    for _ in range(5):
        turn()
    assert (state["h"].item(), state["total"].item()) == (1j, -1j)
    last, steps = scan(lambda h, x: (h * x, h * x), 1 + 0j, Tensor([1j, 1j, 2]))
    assert (last.item(), steps.tolist()) == (-2, [1j, -1, -2])


def test_files_and_pickles(tmp_path):
    z = Tensor(array := normal(2, 3))
    safe_save({"z": z}, tmp_path / "ours")
    torch.save({"z": torch.tensor(array.T.copy()).T}, tmp_path / "theirs")
    model = {"z": z.zeros_like()}
    load_state_dict(model, safe_load(tmp_path / "ours"))
    stored = Tensor(array, f"DISK:{tmp_path / 'raw'}"), torch_load(tmp_path / "theirs")["z"]
    for each in (model["z"], *stored, pickle.loads(pickle.dumps(z.T)).T, copy.deepcopy(z)):
        assert_array_equal(each.numpy(), array, strict=True)
