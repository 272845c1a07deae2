import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close

from loomgrad import GlobalCounters
from loomgrad.extend import Scheduled, collect_events
from loomgrad_torch import FallbackWarning


def check(program, tolerance=1e-5):
    """Runs `program(device)` on both, and compares what it gives."""
    results = []
    for device in ("loom", "cpu"):
        torch.manual_seed(0)
        results.append(program(device))
    assert_close(*results, check_device=False, rtol=tolerance, atol=tolerance)


def test_operations_are_lazy_and_fuse():
    x = torch.randn(64, 64).to("loom")
    torch.loom.synchronize()
    GlobalCounters.reset()
    y = ((x @ x.T) * 0.5 + 1).relu()
    assert GlobalCounters.kernel_count == 0
    assert (type(y), y.device, y.cpu().shape) == (torch.Tensor, torch.device("loom:0"), (64, 64))
    assert GlobalCounters.kernel_count == 1


def test_views_see_writes_and_earlier_results_do_not():
    def program(device):
        x = torch.arange(24.0, device=device).view(2, 3, 4)
        row, before = x[1, :, 1::2], x * 1
        x.transpose(0, 2)[1:3].mul_(10)
        row.T[0] += x[0, :, 0]
        x.diagonal(0, 1, 2).zero_()
        x.view(-1)[5:17].view(3, 4)[:, ::3] = -1
        x.flatten().unfold(0, 2, 5).neg_()
        x[x > 100] = 7
        x[torch.tensor([0, 1]), torch.tensor([2, 0])] = before[0, :2]
        return x, row, before, x.as_strided((3, 3), (2, 5), 1), x.view(torch.int16)[..., 1:]

    check(program)


def test_strides_and_aliases_are_pytorchs():
    x = torch.randn(2, 3, 4, 5).to("loom", memory_format=torch.channels_last)
    assert (x + 1).stride() == x.stride() == (60, 1, 15, 3)
    assert x[1]._base is x and x[0].data_ptr() == x.data_ptr() != x.clone().data_ptr()
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        x.view(-1)
    with pytest.raises(RuntimeError, match="more than one element"):
        x[:1].expand(2, 3, 4, 5).add_(1)


def test_out_and_resize():
    def program(device):
        x, out = torch.arange(6.0, device=device), torch.empty(0, device=device)
        torch.add(x, 1, out=out)
        torch.max(x.view(2, 3), 1, out=(out[:2], places := x.new_empty(0, dtype=torch.int64)))
        return out, places, x.clone().resize_(8)[:6], x.clone().resize_(2, 2)

    check(program)


def test_promotion_and_errors_are_pytorchs():
    ints = torch.arange(3, device="loom")
    halves, third = ints.half(), torch.tensor(1 / 3, dtype=torch.float64)
    found = ints / 2, ints.sum(), ints.argmax(), halves * third, ints.int() + ints, ints.byte() - 1
    names = "float32 int64 int64 float16 int64 uint8".split()
    assert [each.dtype for each in found] == [getattr(torch, name) for name in names]
    assert found[-1].tolist() == [255, 0, 1]
    with pytest.raises(RuntimeError, match="same device"):
        ints + torch.arange(3)
    with pytest.raises(RuntimeError, match="can't be cast"):
        ints.mul_(0.5)
    with pytest.raises(RuntimeError, match=r"shape|size|broadcast"):
        ints + ints[:2]
    with pytest.raises(IndexError, match="out of range"):
        ints[ints * 2].tolist()
    with pytest.raises(RuntimeError, match="out of range"):
        ints.gather(0, ints - 1).tolist()
    assert ints[ints - 1].tolist() == [2, 0, 1]


def test_autograd_notices_a_write_to_what_it_saved():
    y = torch.ones(3, device="loom", requires_grad=True).exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_second_derivatives():
    def program(device):
        x = torch.randn(5).to(device).requires_grad_()
        (slope,) = torch.autograd.grad((x.sin() * x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    check(program)


def network():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 4))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
def test_training_matches_and_compiles_nothing_after_a_few_steps(name):
    def program(device):
        model, losses = network(), []
        optimizer = getattr(torch.optim, name)(model.parameters(), 1e-3)
        x, y = torch.randn(8, 3, 8, 8).to(device), torch.randint(4, (8,)).to(device)
        model.to(device)  # after the optimizer was made, as a GPU allows
        for step in range(7):
            with collect_events() as events:
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                losses.append(loss.item())
            assert step < 5 or not any(isinstance(each, Scheduled) for each in events)
        return losses, model.state_dict()

    check(program, 2e-4)


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    for device in ("loom", "cpu"):
        assert model.to(device)[1].weight is model[0].weight
        assert model[0].weight.device.type == device


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "restore", [saved_and_loaded, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_keep_values_and_the_device(restore):
    x = torch.arange(12.0, device="loom").view(3, 4) * 2
    state = {"x": x, "column": x[:, 1], "flags": x > 5, "halves": x.bfloat16(), "none": x[:0]}
    assert_close(found := restore(state), state)
    found["x"].zero_()
    assert x.sum().item() == 132


def test_a_checkpoint_keeps_views_and_moves_between_devices():
    x = torch.arange(6.0, device="loom")
    whole, part = saved_and_loaded([x, x[2:4]], map_location="cpu")
    assert (whole.add_(1).device.type, part.tolist()) == ("cpu", [3, 4])
    model, other = network().to("loom"), network().to("loom")
    other.load_state_dict(saved_and_loaded(model.cpu().state_dict(), map_location="loom"))
    assert_close(other.state_dict(), model.state_dict(), check_device=False)


def test_printing():
    x = torch.tensor([[1.5, -2.0]], device="loom")
    assert repr(x) == "tensor([[ 1.5000, -2.0000]], device='loom:0')"
    assert f"{x.sum():.1f} {x.long()}" == "-0.5 tensor([[ 1, -2]], device='loom:0')"


def test_seeds_states_and_generators():
    def draw(**options):
        return torch.randn(50, device="loom", **options).tolist()

    torch.manual_seed(3)
    first, state, second = draw(), torch.loom.get_rng_state(), draw()
    torch.manual_seed(3)
    assert draw() == first != second
    own = [draw(generator=torch.Generator().manual_seed(1)) for _ in range(2)]
    assert own[0] == own[1] and draw() == second
    torch.loom.set_rng_state(state)
    assert draw() == second


def test_checkpointing_draws_the_same_mask_again():
    x = torch.ones(200, device="loom", requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x * x), x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_what_is_lacked_runs_on_the_cpu_and_is_named_once(monkeypatch):
    x = torch.randn(3, 3)
    with pytest.raises(NotImplementedError, match=r"lacks aten\.linalg_matrix_exp"):
        torch.linalg.matrix_exp(x.to("loom"))
    monkeypatch.delenv("LOOM_TORCH_FALLBACK")
    monkeypatch.setattr("loomgrad_aten.errors._named", set())
    with pytest.warns(FallbackWarning) as caught:
        found = [torch.linalg.matrix_exp(x.to("loom")) for _ in range(2)]
    assert len(caught) == 1 and found[1].device.type == "loom"
    assert_close(found[1].cpu(), torch.linalg.matrix_exp(x))
    with warnings.catch_warnings(action="ignore"):
        check(lambda device: (torch.fft.rfft(x.to(device)).conj().sin() * 1j).imag + 1)


def test_complex_arithmetic_and_transforms_stay_on_the_device():
    x = torch.randn(2, 6)

    def filtered(device):
        z = torch.fft.rfft(x.to(device))
        return torch.fft.irfft(torch.add(z.conj() / (z - 2j), z.abs(), alpha=2)) + z.angle().sum()

    check(filtered)


def test_a_program_that_never_reads_keeps_a_short_graph(monkeypatch):
    monkeypatch.setattr("loomgrad_torch.storage._MOST_PENDING", 50)
    x = torch.zeros(4, device="loom")
    GlobalCounters.reset()
    for _ in range(200):
        x = x + 1
    assert GlobalCounters.kernel_count >= 3
    assert x.tolist() == [200] * 4


def test_compile_takes_a_model_on_the_device():
    check(
        lambda device: torch.compile(nn.Linear(4, 4).to(device), backend="loomgrad")(
            torch.ones(4, device=device)
        )
    )


def test_an_error_in_a_backward_pass_reaches_the_caller():
    def refuse(_):
        raise KeyError("from a hook")

    for _ in range(100):  # past the point where Python specialises the guard's code
        y = torch.ones(3, device="loom", requires_grad=True) * 2
        y.register_hook(refuse)
        with pytest.raises(KeyError, match="from a hook"):
            y.sum().backward()
