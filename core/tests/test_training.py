"""Optimizers, ties, loading and running statistics, where a slip would go unnoticed."""

import copy
import gc
import pickle
import signal

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, dtypes, nn
from loomgrad.extend import FileFormatError
from loomgrad.nn.state import get_parameters, get_state_dict, load_state_dict

WRAPS = pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["plain", "jit"])
STARTS = [[1.0, -2.0], [0.5, 3.0], [-1.5, 0.25]]
OPTIMIZERS = {
    "adamw": lambda optim, params: optim.AdamW(params, lr=0.1),
    "momentum": lambda optim, params: optim.SGD(params, lr=0.02, momentum=0.9),
}


def stepper(optimizer, loss):
    @Tensor.train()
    def step(*arguments):
        optimizer.zero_grad()
        loss(*arguments).backward()
        optimizer.step()

    return step


def product(weights):
    return (weights[0] * weights[1] * weights[2]).square().sum()


@WRAPS
def test_adam_corrects_each_parameter_for_its_own_steps(wrap):
    def run(weights, optim, wrap):
        optimizer = optim.Adam(weights, lr=0.1)
        step = wrap(stepper(optimizer, lambda used: sum(weights[at].square().sum() for at in used)))
        for used in [(0, 1)] * 5 + [(0, 2)] * 5 + [(0, 1), (0, 1, 2)] * 4:
            step(used)
        return [each.tolist() for each in weights]

    theirs = [torch.tensor(each, requires_grad=True) for each in STARTS]
    expected = run(theirs, torch.optim, lambda step: step)
    assert_allclose(run(list(map(Tensor, STARTS)), nn.optim, wrap), expected, atol=1e-4)


def schedule(weights, step, steps):
    """The last tensor thaws first, then the first; then the middle one freezes."""
    for number in steps:
        for each, is_trained in zip(weights, (number >= 7, number < 10, number >= 4), strict=True):
            each.requires_grad = is_trained
        step()
    return [each.tolist() for each in weights]


def thawing(name, frozen=(0, 2)):
    weights = [Tensor(each, requires_grad=at not in frozen) for at, each in enumerate(STARTS)]
    optimizer = OPTIMIZERS[name](nn.optim, weights)
    return weights, optimizer, stepper(optimizer, lambda: product(weights))


def thawed_in_pytorch(name):
    weights = [torch.tensor(each, requires_grad=True) for each in STARTS]
    step = stepper(OPTIMIZERS[name](torch.optim, weights), lambda: product(weights))
    return schedule(weights, step, range(13))


@WRAPS
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("ignore::loomgrad.errors.JitWarning")
def test_unfreezing_takes_effect_at_the_next_step(name, wrap):
    weights, _, step = thawing(name)
    assert_allclose(schedule(weights, wrap(step), range(13)), thawed_in_pytorch(name), atol=1e-4)


def test_is_param_unfreezes_in_a_group():
    weights, optimizer, _ = thawing("momentum")
    group = nn.optim.OptimizerGroup(optimizer)
    weights[0].is_param = True
    stepper(group, lambda: weights[0].sum())()
    assert (weights[0].tolist(), len(group.params)) == (pytest.approx([0.98, -2.02]), 2)


@pytest.mark.parametrize("saved_at", [3, 6, 9])
@pytest.mark.parametrize("resumed", ["as at the start", "all unfrozen", "later in the same run"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_with_unfreezing_resumes(name, resumed, saved_at, tmp_path):
    weights, optimizer, step = thawing(name)
    schedule(weights, step, range(saved_at))
    nn.state.safe_save(get_state_dict({"optimizer": optimizer}), tmp_path / "state")
    if resumed == "later in the same run":
        schedule(weights, step, range(saved_at, 12))
    else:
        weights, optimizer, step = thawing(name, () if resumed == "all unfrozen" else (0, 2))
    stored = nn.state.safe_load(tmp_path / "state")
    if resumed == "all unfrozen" and saved_at < 4:  # nothing says which tensors were the frozen
        with pytest.raises(KeyError, match="lacks"):
            load_state_dict({"optimizer": optimizer}, stored)
        return
    load_state_dict({"optimizer": optimizer}, stored)
    got = schedule(weights, step, range(saved_at, 13))
    assert_allclose(got, thawed_in_pytorch(name), atol=1e-4)


def test_a_later_format_of_optimizer_state_is_refused():
    optimizer = nn.optim.SGD([Tensor([1.0])])
    with pytest.raises(FileFormatError, match="format 3"):
        load_state_dict(optimizer, get_state_dict(optimizer) | {"version": Tensor([3])})


@WRAPS
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("make", [nn.optim.SGD, nn.optim.Adam])
def test_small_updates_of_narrow_weights_add_up(make, dtype, wrap):
    weight = Tensor([1.0, -300.0], dtype=dtype)
    step = wrap(stepper(make([weight], lr=2.0**-13), weight.sum))
    for _ in range(64):
        step()
    assert weight.tolist() == [1 - 2.0**-7, -300]


def test_a_narrow_weight_that_is_set_forgets_its_remainder_and_one_that_is_saved_does_not():
    def new():
        weight = Tensor([1000.0, 1000.0], dtype="bfloat16")
        return weight, (optimizer := nn.optim.SGD([weight], lr=1.5)), stepper(optimizer, weight.sum)

    (weight, optimizer, step), (other, resumed, other_step) = new(), new()
    step()
    weight[0] = 0
    load_state_dict(resumed, get_state_dict(optimizer))
    step(), other_step()
    assert weight.tolist() == other.tolist() == [-1.5, 996]


TIES = {
    "identity": lambda w: [w, w],
    "view": lambda w: [w, w.T],
    "view first": lambda w: [w.T.reshape(2, 2), w],
    "two views": lambda w: [w.T, w.reshape(2, 2)],
    "overlapping rows": lambda w: [w[:1], w[:1, :1]],
    "replaced": lambda w: [w, Tensor.zeros(2, 2).replace(w)],
}


@WRAPS
@pytest.mark.parametrize("listed", [get_parameters, list])
@pytest.mark.parametrize("tie", TIES)
def test_tied_weights_are_stepped_once(tie, listed, wrap):
    weight = Tensor([[1.0, 2.0], [3.0, 4.0]])
    tied = TIES[tie](weight)
    optimizer = nn.optim.Adam(listed(tied), lr=0.125)
    step = wrap(stepper(optimizer, lambda: tied[0].sum() + tied[1].sum()))
    for _ in range(4):
        step()
    assert (weight[0].tolist(), len(optimizer.params)) == (pytest.approx([0.5, 1.5], abs=1e-4), 1)
    assert all(each.grad is None or each.grad.max().item() <= 2 for each in tied)


@pytest.mark.parametrize(
    "move",
    [
        lambda p: p.to_("CPU:1"),
        lambda p: p.shard_(("CPU:1", "CPU:2"), 0),
        lambda p: p.replace(p.half()),
    ],
)
def test_a_tied_view_moves_with_the_weight_that_is_listed(move):
    weight = Tensor([[1.0, 2.0], [3.0, 4.0]])
    head, before = weight.T, weight[0]
    for parameter in get_parameters([weight, head]):
        move(parameter)
    weight *= 2
    assert ((head @ weight).tolist(), head.dtype) == ([[40, 56], [56, 80]], weight.dtype)
    assert before.tolist() == [1, 2]


def test_a_refused_load_leaves_the_optimizer_as_it_was():
    weights, optimizer, step = thawing("adamw")
    schedule(weights, step, range(9))
    with pytest.raises(ValueError, match="shape"):
        load_state_dict(optimizer, get_state_dict(thawing("adamw")[1]) | {"lr": Tensor([1, 2])})
    assert_allclose(schedule(weights, step, range(9, 13)), thawed_in_pytorch("adamw"), atol=1e-4)


def test_two_losses_may_share_a_term_across_a_step():
    a, b = Tensor([2.0]), Tensor([3.0], requires_grad=True)
    optimizer = nn.optim.SGD([a])
    shared = (a * b).sum()
    stepper(optimizer, lambda: shared + 1)()
    assert (-shared).gradient(b)[0].item() == -2


def test_a_jitted_method_does_not_pull_in_the_object_that_has_the_model():
    class Agent:
        def __init__(self):
            self.policy, self.target = nn.Linear(1, 1), nn.Linear(1, 1)
            self.policy.run = TinyJit(self.__init__)

    assert list(get_state_dict(Agent().policy)) == ["weight", "bias"]


def test_views_that_are_weights_of_their_own_stay_listed():
    table = Tensor.ones(4, 2).contiguous()
    assert len(get_parameters([table[:2], table[2:]])) == 2
    rows = table.requires_grad_(False)[:2].requires_grad_()
    assert len(get_parameters([table, rows])) == 2


def test_a_checkpoint_of_format_1_with_a_tied_view_resumes():
    def new():
        return nn.optim.Adam([Tensor.ones(2, 3), Tensor.ones(4)])

    stored = get_state_dict(new())
    for group in ("params", "m", "v"):
        stored[f"{group}.2"], stored[f"{group}.1"] = Tensor([7.0] * 4), Tensor.ones(3, 2)
    load_state_dict(resumed := new(), stored)
    assert resumed.m[1].tolist() == resumed.params[1].tolist() == [7] * 4


@pytest.mark.parametrize("realize", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loading_keeps_views_and_ties(dtype, realize):
    weight = Tensor.zeros(2, 3)
    model, outside, before = {"w": weight, "head": weight.T}, weight[1], weight + 1
    total = TinyJit(lambda: outside.sum())
    total(), total()
    load_state_dict(model, {"w": Tensor([[1, 2, 3], [4, 5, 6]], dtype=dtype)}, realize=realize)
    assert (total().item(), total().dtype.name, before.sum().item()) == (15, dtype, 6)
    outside *= 2
    assert model["head"].tolist() == [[1, 8], [2, 10], [3, 12]]


def test_loading_parts_of_a_fused_weight_and_swapping_two():
    fused = Tensor([0.0, 0.0, 0.5])
    load_state_dict({"q": fused[:1], "k": fused[1:2]}, {"q": Tensor([1]), "k": Tensor([2])})
    assert fused.tolist() == [1, 2, 0.5]
    a, b = Tensor([1.0]), Tensor([2.0])
    load_state_dict([a, b], {"0": b, "1": a})
    assert (a.item(), b.item()) == (2, 1)


def test_a_loaded_weight_shares_nothing_with_its_source():
    source, model = {"w": Tensor([1.0])}, {"w": Tensor([0.0])}
    load_state_dict(model, source)
    source["w"][0] = 5
    assert model["w"].item() == 1


@pytest.mark.parametrize(
    "twin_of", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_weight_keeps_its_dtype_while_an_optimizer_holds_it(twin_of):
    weight, optimizer = twin_of(((w := Tensor([0.0])), nn.optim.SGD([w])))
    load_state_dict([weight], stored := {"0": Tensor([3.0], dtype="half")})
    assert (weight.dtype, weight.item()) == (dtypes.float32, 3)
    del optimizer
    load_state_dict([weight], stored)
    assert weight.dtype is dtypes.half


def test_loading_inside_a_recording_happens_again():
    online, target = {"w": Tensor([0.0])}, {"w": Tensor([0.0])}
    follow = TinyJit(lambda: load_state_dict(target, online, verbose=False))
    for n in range(4):
        online["w"].assign(n)
        follow()
        assert target["w"].item() == n


def test_names_are_found_through_a_jit_and_never_collide():
    layer = nn.Linear(1, 1)
    model = {"a": TinyJit(layer), "b": TinyJit(nn.Linear(1, 1, False).__call__)}
    assert list(get_state_dict(model)) == ["a.weight", "a.bias", "b.weight"]
    clashing = {"x.y": Tensor(1.0), "x": {"y": Tensor(2.0)}}
    assert len(get_parameters(clashing)) == 2
    with pytest.raises(ValueError, match=r"'x\.y'"):
        get_state_dict(clashing)


@pytest.mark.parametrize("how", ["default", "loaded", "cast"])
def test_running_statistics_are_at_least_float32(how):
    with Context(DEFAULT_FLOAT="BFLOAT16" if how == "default" else "FLOAT"):
        norm = nn.BatchNorm(1, momentum=2.0**-10)
    narrow = {
        name: each.bfloat16() for name, each in get_state_dict(norm).items() if each.dtype.is_float
    }
    if how == "loaded":
        load_state_dict(norm, narrow, strict=False)
    for name, value in narrow.items() if how == "cast" else ():
        getattr(norm, name).replace(value)
    x = Tensor.zeros(2, 1, dtype="bfloat16")
    with Tensor.train():
        for _ in range(4):
            norm(x).realize()
    assert norm.running_var.item() == pytest.approx((1 - 2.0**-10) ** 4)
    assert norm(x).dtype is dtypes.bfloat16


@pytest.mark.parametrize("shape", [(0, 2), (3, 2, 0)])
def test_an_empty_batch_leaves_the_statistics_alone(shape):
    norm = nn.BatchNorm(2)
    with Tensor.train():
        result = norm(Tensor.zeros(*shape))
    assert result.sum().gradient(norm.weight)[0].tolist() == [0, 0]
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0, 0], [1, 1])


def test_one_ctrl_c_leaves_a_groups_step_whole():
    class Interrupted(nn.optim.SGD):
        def schedule_step(self):
            signal.raise_signal(signal.SIGINT)
            return super().schedule_step()

    a, b = Tensor([0.0]), Tensor([0.0])
    group = nn.optim.OptimizerGroup(nn.optim.SGD([a], lr=1), Interrupted([b], lr=1))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            stepper(group, lambda: (a + b).sum())()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert a.item() == b.item() == -1


@pytest.mark.parametrize(
    "keep, part", [(lambda loss: loss, 0), (lambda loss: loss / 2, 0), (Tensor.detach, 1)]
)
def test_a_kept_loss_does_not_hold_its_batch(keep, part):
    layer, kept = nn.Linear(256, 1), []
    optimizer = nn.optim.SGD(get_parameters(layer))

    def loss():
        first = layer(Tensor(np.ones((256, 256), np.float32))).square().mean()
        total = first + layer.weight.abs().sum()
        kept.append(keep([total, first][part]))
        return total

    gc.collect()
    before, step = GlobalCounters.mem_used, stepper(optimizer, loss)
    for _ in range(8):
        step()
    assert GlobalCounters.mem_used - before < 2 * 256 * 256 * 4
