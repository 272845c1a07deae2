"""Schedules, groups, clipping, averages, mixed precision and checkpoints, against PyTorch."""

import json

import numpy as np
import pytest
import torch

from loomgrad import Tensor, TinyJit, autocast, dtypes, linalg, nn
from loomgrad.extend import FileFormatError, JitWarning
from loomgrad.nn.optim import SGD, AdamW, GradScaler, lr_scheduler, swa_utils


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def close(ours, theirs, tolerance=1e-5):
    theirs = theirs.detach().float().numpy() if isinstance(theirs, torch.Tensor) else theirs
    np.testing.assert_allclose(ours.numpy(), theirs, rtol=tolerance, atol=tolerance)


SCHEDULES = {
    "lambda": lambda s, o: s.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: 0.5 if n < 4 else 2]),
    "sequence": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, 4, 0.01)], [3]
    ),
    "cycle": lambda s, o: s.OneCycleLR(o, [0.2, 0.1], total_steps=10),
    "phases": lambda s, o: s.OneCycleLR(
        o, 0.2, epochs=2, steps_per_epoch=5, anneal_strategy="linear", three_phase=True
    ),
}


@pytest.mark.parametrize(
    ("name", "is_inside"),
    [("lambda", True), ("sequence", False), ("cycle", True), ("phases", False)],
)
def test_schedules_groups_and_clipping_follow_pytorch_in_one_recording(name, is_inside):
    def make(library, schedules, weights):
        groups = [{"params": weights[:1]}, {"params": weights[1], "lr": 0.05, "weight_decay": 0}]
        kind = library.SGD if name == "phases" else library.AdamW
        optimizer = kind(groups, 0.1, weight_decay=0.1)
        return optimizer, SCHEDULES[name](schedules, optimizer)

    values = [normal(3), normal(3, seed=1)]
    ours, theirs = list(map(Tensor, values)), [torch.tensor(x).requires_grad_() for x in values]
    optimizer, schedule = make(nn.optim, lr_scheduler, ours)
    peer, peer_schedule = make(torch.optim, torch.optim.lr_scheduler, theirs)

    @TinyJit
    @Tensor.train()
    def step():
        optimizer.zero_grad()
        ((ours[0] * ours[1] - 1) ** 2).sum().backward()
        norm = nn.utils.clip_grad_norm_(ours, 1.5)
        optimizer.step()
        if is_inside:
            schedule.step()
        return norm

    recordings = set()
    for number in range(9):
        norm = step()
        if not is_inside:
            schedule.step()
        peer.zero_grad()
        ((theirs[0] * theirs[1] - 1) ** 2).sum().backward()
        close(norm, torch.nn.utils.clip_grad_norm_(theirs, 1.5), 1e-4)
        peer.step()
        peer_schedule.step()
        assert schedule.get_last_lr() == pytest.approx(peer_schedule.get_last_lr(), rel=1e-9)
        assert optimizer.param_groups[1]["lr"] == pytest.approx(peer.param_groups[1]["lr"])
        recordings |= {step._latest} if number else set()
    assert len(recordings) == 1 and None not in recordings
    close(Tensor.stack(ours), torch.stack(theirs), 1e-4)


def test_a_recorded_step_follows_another_scheduler_and_sees_its_rate():
    optimizer = SGD([Tensor([1.0])], 1.0)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda n: n)

    @TinyJit
    def step():
        schedule.step()
        return optimizer.lr * 1

    assert [step().item() for _ in range(4)] == [1, 2, 3, 4]
    schedule = lr_scheduler.LambdaLR(optimizer, lambda n: 10 * n)
    assert [step().item() for _ in range(3)] == [10, 20, 30]
    twin = lr_scheduler.LambdaLR(SGD([Tensor([1.0])], 7.0), lambda n: 10 * n)
    twin.load_state_dict(json.loads(json.dumps(schedule.state_dict())))
    assert twin.optimizer.lr.item() == 30

    @TinyJit
    def reading():
        schedule.step()
        return Tensor([schedule.get_last_lr()[0]])

    with pytest.warns(JitWarning):
        assert [reading().item() for _ in range(8)] == list(range(40, 120, 10))


def test_groups_may_be_empty_frozen_or_idle_but_share_no_tensor():
    a, b, frozen = Tensor([1.0]), Tensor([1.0]), Tensor([1.0], requires_grad=False)
    optimizer = SGD([{"params": x} for x in ([a], [], [frozen], [b])], lr=0.5)
    optimizer.param_groups[2]["lr"] = 0.25
    for loss in (lambda: a, lambda: a + frozen.requires_grad_()):
        with Tensor.train():
            optimizer.zero_grad()
            loss().sum().backward()
            optimizer.step()
    assert (a.item(), b.item(), frozen.item()) == (0, 1, 0.75)
    with pytest.raises(ValueError, match="group 1 has a tensor of an earlier"):
        SGD([{"params": [a]}, {"params": [a[None]]}])
    with pytest.raises(TypeError, match="decay"):
        SGD([{"params": [a], "decay": 1}])


@pytest.mark.parametrize("order", [1, float("inf")])
def test_clipping_by_other_norms(order):
    ours, theirs = Tensor([0.0] * 5), torch.zeros(5)
    ours.grad, theirs.grad = Tensor(normal(5)), torch.tensor(normal(5))
    norm = nn.utils.clip_grad_norm_(ours, 0.1, order)
    close(norm, torch.nn.utils.clip_grad_norm_(theirs, 0.1, order))
    close(ours.grad, theirs.grad)
    ours.grad = Tensor([np.nan] * 5)
    nn.utils.clip_grad_norm_(ours, 0.1, order, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="infinite or NaN"):
        ours.grad.numpy()


def test_an_average_of_narrow_weights_is_kept_wide_under_the_jit():
    model = {"w": Tensor([0.0], dtype="bfloat16"), "count": Tensor([0], requires_grad=False)}
    averaged = swa_utils.AveragedModel(model, avg_fn=swa_utils.get_ema_avg_fn(0.999))
    update, expected = TinyJit(lambda: averaged.update_parameters(model)), 1.0
    for value in range(1, 6):
        model["w"].assign(value), model["count"].assign(value)
        update()
        expected += (value - expected) * 0.001
    assert averaged.module["w"].item() == pytest.approx(expected, rel=1e-6)
    assert (averaged.module["count"].item(), averaged.n_averaged.item()) == (5, 5)


def test_a_layer_stays_in_evaluation_mode_and_keeps_its_names():
    model = [nn.BatchNorm(1), nn.BatchNorm(1)]
    names, model[0] = list(nn.state.get_state_dict(model)), nn.Eval(model[0])
    step = TinyJit(Tensor.train()(lambda x: x.sequential(model)))
    for _ in range(3):
        step(Tensor([[1.0], [3.0]]))
    assert [each.num_batches_tracked.item() for each in model] == [0, 3]
    assert list(nn.state.get_state_dict(model)) == names
    model[0].eps = 3.0
    assert model[0](Tensor([[4.0]])).item() == 2


@pytest.mark.parametrize(
    "options", [{"batch_first": True}, {"kdim": 3, "add_bias_kv": True, "add_zero_attn": True}]
)
def test_multihead_attention(options):
    torch.manual_seed(0)
    theirs, ours = (each.MultiheadAttention(4, 2, **options) for each in (torch.nn, nn))
    assert nn.state.get_state_dict(ours).keys() == theirs.state_dict().keys()
    nn.state.load_state_dict(ours, {k: Tensor(x) for k, x in theirs.state_dict().items()})
    inputs = [normal(3, 3, width, seed=width) for width in (4, options.get("kdim", 4), 4)]
    padding, causal = np.arange(3) > np.array([[2], [1], [0]]), np.triu(np.ones((3, 3), bool), 1)
    if "kdim" in options:
        masks = {"key_padding_mask": padding * np.float32(-2), "attn_mask": normal(6, 3, 3)}
        hint = {}
    else:
        masks, hint = {"key_padding_mask": padding, "attn_mask": causal}, {"is_causal": True}
    peers = [torch.tensor(each).requires_grad_() for each in inputs]
    wanted = theirs(*peers, **{name: torch.tensor(each) for name, each in masks.items()})
    if hint:
        del masks["attn_mask"]
    given = list(map(Tensor, inputs))
    found = ours(*given, **{name: Tensor(each) for name, each in masks.items()}, **hint)
    (gradient,) = found[0].square().sum().gradient(given[1])
    wanted[0].square().sum().backward()
    for each, peer in zip([*found, gradient], [*wanted, peers[1].grad], strict=True):
        close(each, peer)


def test_autocast_narrows_products_and_is_part_of_a_recording():
    x, w = Tensor(normal(2, 2, 8)), Tensor(normal(8, 8, seed=1), requires_grad=True)
    with autocast("float16"):
        products = [
            x.linear(w, w[0]),
            Tensor.einsum("abi,ij->abj", x, w),
            x.conv2d(w[:3, :2, None], w[0, :3]),
            x.scaled_dot_product_attention(x, x),
        ]
        assert {each.dtype for each in products} == {dtypes.float16}
        assert (x.double() @ w).dtype is dtypes.float64 and (x * x).dtype is dtypes.float32
        assert products[0][0].cross_entropy(Tensor([0, 1])).dtype is dtypes.float32
        assert linalg.lstsq(w, w)[0].dtype is dtypes.float32
        with autocast(enabled=False):
            assert (x @ w).dtype is dtypes.float32
    product = TinyJit(lambda x: x @ w)
    peer = torch.tensor(w.numpy(), requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        (wanted := torch.tensor(x.numpy()) @ peer).float().square().sum().backward()
    for _ in range(3):
        assert product(x).dtype is dtypes.float32
        with autocast(dtypes.bfloat16):
            close(product(x), wanted, 1e-6)
    with autocast("bfloat16"):
        (x @ w).float().square().sum().backward()
    assert w.grad.dtype is dtypes.float32
    close(w.grad, peer.grad, 1e-6)


def test_a_scaler_skips_the_steps_that_pytorch_skips():
    ours, theirs = Tensor(normal(4, 2)), torch.tensor(normal(4, 2), requires_grad=True)
    optimizer, peer = AdamW([ours], 0.1), torch.optim.AdamW([theirs], 0.1)
    options = {"init_scale": 2.0**17, "growth_interval": 2}
    scaler, peer_scaler = GradScaler(**options), torch.amp.GradScaler("cpu", **options)

    @TinyJit
    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        with autocast("float16"):
            scaler.scale((x @ ours).float().square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([ours], 1.0)
        scaler.step(optimizer)
        scaler.update()

    scales = []
    for number in range(12):
        step(Tensor(x := normal(3, 4, seed=number)))
        peer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            peer_scaler.scale((torch.tensor(x) @ theirs).float().square().mean()).backward()
        peer_scaler.unscale_(peer)
        torch.nn.utils.clip_grad_norm_([theirs], 1.0)
        peer_scaler.step(peer)
        peer_scaler.update()
        scales.append(scaler.get_scale())
        assert scales[-1] == peer_scaler.get_scale()
        close(ours, theirs, 1e-4)
    assert {-1, 0, 1} == set(np.sign(np.diff(scales)))


class Run:
    def __init__(self, width=3):
        self.model = nn.Linear(3, width)
        self.optimizer = AdamW(nn.state.get_parameters(self.model))
        self.schedule = lr_scheduler.OneCycleLR(self.optimizer, 0.1, 10)

    @Tensor.train()
    def steps(self, first, last):
        for number in range(first, last):
            self.model(Tensor.ones(2, 3).dropout()).square().sum().backward()
            if number % 2:
                self.optimizer.step(), self.schedule.step(), self.optimizer.zero_grad()
        return self.model.weight.tolist()


def test_a_checkpoint_with_a_damaged_random_state_changes_nothing(tmp_path):
    record, model = '{"version": 1, "random": {}, "notes": {}}', {"w": Tensor([1.0])}
    nn.state.safe_save({"w": Tensor([2.0])}, tmp_path / "run", {"loomgrad.run": record})
    with pytest.raises(FileFormatError, match="no valid 'random'"):
        nn.state.load_checkpoint(tmp_path / "run", model)
    assert model["w"].item() == 1


def test_a_run_resumes_bit_for_bit_even_between_accumulated_batches(tmp_path, monkeypatch):
    path, run = tmp_path / "run.safetensors", Run()
    assert nn.state.load_checkpoint(path, run, missing_ok=True) == {}
    run.steps(0, 5)
    nn.state.save_checkpoint(path, run, batch=5)
    expected = run.steps(5, 8)

    def crash(arrays, partial, metadata):
        partial.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr("safetensors.numpy.save_file", crash)
    with pytest.raises(KeyboardInterrupt):
        nn.state.save_checkpoint(path, run, batch=8)
    resumed, other = Run(), Run(width=4)
    with pytest.raises(FileFormatError, match=r"model.weight is float32\[3, 3\] in"):
        nn.state.load_checkpoint(path, other)
    assert other.schedule.last_epoch == 0
    assert resumed.steps(nn.state.load_checkpoint(path, resumed)["batch"], 8) == expected
