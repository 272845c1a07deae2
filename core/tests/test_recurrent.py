"""`nn.LSTM` and `nn.GRU` against PyTorch's."""

import numpy as np
import pytest
import torch

from loomgrad import Tensor, TinyJit, nn
from loomgrad.extend import Scheduled, collect_events


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def twins(name, *args, **options):
    torch.manual_seed(0)
    ours, theirs = getattr(nn, name)(*args, **options), getattr(torch.nn, name)(*args, **options)
    weights = {key: Tensor(value.numpy()) for key, value in theirs.state_dict().items()}
    assert list(nn.state.get_state_dict(ours)) == list(weights)
    nn.state.load_state_dict(ours, weights, verbose=False)
    return ours, theirs


def flat(result):
    output, state = result
    return [output, *state] if isinstance(state, tuple) else [output, state]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "options", "shape", "states"),
    [
        ("LSTM", {}, (6, 2, 3), ()),
        ("LSTM", {"bias": False}, (4, 1, 3), [(1, 1, 5)] * 2),
        ("LSTM", {"num_layers": 2, "proj_size": 2, "batch_first": True}, (4, 3), [(2, 2), (2, 5)]),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "dropout": 1.0}, (1, 2, 3), ()),
        (
            "GRU",
            {"num_layers": 2, "bidirectional": True, "batch_first": True},
            (2, 4, 3),
            [(4, 2, 5)],
        ),
        ("GRU", {"bias": False}, (4, 3), ()),
    ],
    ids=str,
)
def test_against_pytorch(name, options, shape, states):
    ours, theirs = twins(name, 3, 5, **options)
    arrays = [normal(*each, seed=seed) for seed, each in enumerate([shape, *states])]

    def run(layer, inputs):
        x, *state = inputs
        results = flat(layer(x, (state[0] if name == "GRU" else tuple(state)) if state else None))
        return results, sum(each.sin().sum() for each in results)

    inputs = [Tensor(each) for each in arrays]
    with Tensor.train():
        actual, loss = run(ours, inputs)
    actual += loss.gradient(*inputs, *nn.state.get_parameters(ours))
    Tensor.realize(*actual)
    inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
    expected, loss = run(theirs, inputs)
    expected += torch.autograd.grad(loss, [*inputs, *theirs.parameters()])
    for value, wanted in zip(actual, expected, strict=True):
        assert value.shape == wanted.shape
        np.testing.assert_allclose(value.numpy(), wanted.detach().numpy(), rtol=1e-4, atol=1e-5)


def test_training_under_the_jit():
    ours, theirs = twins("LSTM", 8, 16)
    optimizer = nn.optim.SGD(nn.state.get_parameters(ours), 2.0)
    reference = torch.optim.SGD(theirs.parameters(), 2.0)

    def step(layer, optimizer, x):
        optimizer.zero_grad()
        loss = ((layer(x)[0] - 0.5) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    jitted = TinyJit(Tensor.train()(lambda x: step(ours, optimizer, x)))
    for seed in range(4):
        x = normal(30, 20, 8, seed=seed)
        expected = step(theirs, reference, torch.tensor(x)).item()
        assert jitted(Tensor(x)).item() == pytest.approx(expected, rel=1e-4)
    assert jitted.jit_cache


@pytest.mark.parametrize("wrap", [TinyJit, lambda f: f], ids=["recorded", "plain"])
def test_new_lengths_and_batches_compile_nothing(wrap):
    ours, theirs = twins("LSTM", 6, 8, batch_first=True)

    @wrap
    def slope(x):
        output, (h, _) = ours(x)
        return (output.mean() + h.sum()).gradient(ours.weight_hh_l0)[0]

    for turn, shape in enumerate([(3, 10), (5, 13), (7, 11), (4, 12), (9, 25), (2, 2), (17, 9)]):
        output, (h, _) = theirs(torch.tensor(x := normal(*shape, 6)))
        (expected,) = torch.autograd.grad(output.mean() + h.sum(), theirs.weight_hh_l0)
        with collect_events() as events:
            np.testing.assert_allclose(slope(Tensor(x)).numpy(), expected, rtol=1e-4, atol=1e-5)
        assert turn < 3 or not any(isinstance(event, Scheduled) for event in events)


def test_dropout_is_between_layers_and_only_in_training():
    gru, x = nn.GRU(3, 4, num_layers=2, dropout=0.5), Tensor(normal(6, 2, 3))
    plain, plain_state = (each.numpy() for each in gru(x))
    with Tensor.train():
        output, state = (each.numpy() for each in gru(x))
    np.testing.assert_array_equal(gru(x)[0].numpy(), plain)
    np.testing.assert_allclose(state[0], plain_state[0], rtol=1e-5)
    assert output.all()
    assert not np.allclose(output, plain)


def test_initial_weights():
    weights = nn.state.get_parameters(nn.LSTM(30, 100, dtype="float16"))
    assert {each.dtype.name for each in weights} == {"float16"}
    assert all(0.09 < each.abs().max().item() < 0.1001 for each in weights)


def test_bad_arguments():
    for options in {"num_layers": 0}, {"dropout": 2}, {"proj_size": 4}:
        with pytest.raises(ValueError, match=next(iter(options))):
            nn.LSTM(3, 4, **options)
    lstm, x, state = nn.LSTM(3, 4), Tensor.ones(5, 2, 3), Tensor.ones(1, 2, 4)
    with pytest.raises(ValueError, match="the last of size 3"):
        lstm(x.T.transpose(1, 2))
    with pytest.raises(ValueError, match=r"must have shapes \[\(1, 2, 4\), \(1, 2, 4\)\]"):
        lstm(x, (state, state[:, :1]))
    with pytest.raises(TypeError, match="is a pair"):
        lstm(x, state)
