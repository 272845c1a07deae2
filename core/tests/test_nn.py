"""Layers and optimizers, against PyTorch or their formulas."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from loomgrad import Tensor, TinyJit, dtypes, nn
from loomgrad.nn import optim


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def close(ours, theirs):
    assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


def twins(name, *args, torch_name=None, torch_options=None, **options):
    """Our layer and PyTorch's, with the same random weights."""
    ours = getattr(nn, name)(*args, **options)
    theirs = getattr(torch.nn, torch_name or name)(*args, **options, **torch_options or {})
    for seed, each in enumerate(theirs.parameters()):
        each.data = torch.tensor(normal(*each.shape, seed=seed + 1))
    weights = {key: Tensor(each.numpy()) for key, each in theirs.state_dict().items()}
    nn.state.load_state_dict(ours, weights)
    for key, _ in theirs.named_parameters():
        getattr(ours, key).requires_grad = True
    return ours, theirs


def check_gradients(ours, theirs, got, want):
    close(got, want)
    seed = normal(*want.shape, seed=9)
    got.backward(Tensor(seed))
    want.backward(torch.tensor(seed))
    for key, each in theirs.named_parameters():
        close(getattr(ours, key).grad, each.grad)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "args", "options", "shape"),
    [
        ("Linear", (3, 2), {}, (2, 5, 3)),
        ("Linear", (3, 2), {"bias": False}, (3,)),
        ("Conv1d", (2, 4, 3), {"stride": 2, "padding": 1, "groups": 2}, (2, 2, 7)),
        ("Conv2d", (2, 3, (2, 3)), {"padding": "same", "dilation": (1, 2)}, (1, 2, 4, 5)),
        ("ConvTranspose1d", (2, 4, 3), {"stride": 2, "output_padding": 1, "groups": 2}, (1, 2, 4)),
        ("ConvTranspose2d", (2, 3, 3), {"stride": 2, "padding": 1}, (1, 2, 3, 3)),
        ("LayerNorm", ((3, 4),), {}, (2, 3, 4)),
        ("LayerNorm", (4,), {"elementwise_affine": False}, (2, 4)),
        ("GroupNorm", (2, 4), {}, (2, 4, 3)),
        ("InstanceNorm", (3,), {"affine": True, "torch_name": "InstanceNorm2d"}, (2, 3, 2, 2)),
        ("RMSNorm", (4,), {"eps": 0.1}, (3, 4)),
        ("BatchNorm", (3,), {"torch_name": "BatchNorm1d"}, (4, 3)),
        ("BatchNorm2d", (2,), {"momentum": 0.3}, (3, 2, 2, 2)),
        ("BatchNorm3d", (2,), {"affine": False}, (1, 2, 2, 2, 2)),
    ],
)
def test_layers(name, args, options, shape):
    ours, theirs = twins(name, *args, **options)
    x, y = Tensor(normal(*shape), requires_grad=True), torch.tensor(normal(*shape)).requires_grad_()
    with Tensor.train():
        check_gradients(ours, theirs, ours(x), theirs(y))
    close(x.grad, y.grad)
    for key, each in theirs.named_buffers():
        close(getattr(ours, key).reshape(each.shape), each)
    close(ours(x), theirs.eval()(y))


def test_batchnorm_without_statistics_and_layernorm2d():
    x = normal(2, 3, 2, 2)
    norm = nn.BatchNorm(3, track_running_stats=False)
    assert norm.running_mean is None
    close(
        norm(Tensor(x)), torch.nn.functional.batch_norm(torch.tensor(x), None, None, training=True)
    )
    by_channel = torch.nn.functional.layer_norm(torch.tensor(x).transpose(1, 3), (3,))
    close(nn.LayerNorm2d(3)(Tensor(x)), by_channel.transpose(1, 3))


def test_embedding():
    ours, theirs = twins("Embedding", 5, 3)
    indices = [[0, 4], [4, 2]]
    check_gradients(ours, theirs, ours(Tensor(indices)), theirs(torch.tensor(indices)))


def test_lstm_cell():
    ours, theirs = twins("LSTMCell", 3, 2)
    x, y = Tensor(normal(4, 3)), torch.tensor(normal(4, 3))
    check_gradients(ours, theirs, ours(x, ours(x))[0], theirs(y, theirs(y))[0])


def test_initial_weights_follow_the_random_stream():
    Tensor.manual_seed(1)
    layer = nn.ConvTranspose1d(2, 3, 8)
    Tensor.manual_seed(1)
    _, bias, weight = (Tensor.rand(count).numpy() * 0.5 - 0.25 for count in (48, 3, 48))
    assert_allclose(layer.weight.numpy(), weight.reshape(2, 3, 8), atol=1e-7)
    assert_allclose(layer.bias.numpy(), bias, atol=1e-7)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 1, groups=2), ValueError, "2 groups"),
        (lambda: nn.Conv2d(1, 1, 3, stride=2, padding="same"), ValueError, "stride"),
        (lambda: nn.BatchNorm(3)(Tensor.ones(2, 4)), AssertionError, r"\(2, 4\)"),
        (lambda: nn.LayerNorm(3)(Tensor.ones(2, 1)), AssertionError, r"\(2, 1\)"),
        (lambda: nn.Embedding(2, 2)(Tensor([0.0])), TypeError, "float32"),
        (lambda: optim.SGD([Tensor([1.0], requires_grad=False)]), ValueError, "frozen"),
        (lambda: optim.SGD([Tensor([1.0])], lr=-1), ValueError, "lr"),
        (lambda: optim.SGD([Tensor([1.0])]).step(), RuntimeError, "training"),
        (Tensor.train()(lambda: optim.SGD([Tensor([1.0])]).step()), RuntimeError, "backward"),
    ],
)
def test_misuse_is_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def descend(make, steps=4):
    """Minimises the sum of squares, so that the gradient is twice the weights."""
    weight = Tensor(normal(2, 3))
    optimizer = make([weight])

    @TinyJit
    @Tensor.train()
    def step():
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    for _ in range(steps):
        step()
    return weight


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"eps": 0.1}),
        ("AdamW", {"weight_decay": 0.2}),
    ],
)
def test_optimizers_match_pytorch(name, options):
    weight = torch.tensor(normal(2, 3), requires_grad=True)
    theirs = getattr(torch.optim, name)([weight], lr=0.1, **options)
    for _ in range(4):
        weight.grad = 2 * weight.detach()
        theirs.step()
    close(descend(lambda params: getattr(optim, name)(params, lr=0.1, **options)), weight)


def test_lars():
    w, velocity, norm = normal(2, 3).astype(np.float64), 0, np.linalg.norm
    for _ in range(4):
        trust = 0.5 * norm(w) / (norm(2 * w) + 0.1 * norm(w))
        velocity = 0.9 * velocity + 0.2 * trust * (2 * w + 0.1 * w)
        w = w - velocity
    got = descend(lambda params: optim.LARS(params, 0.2, weight_decay=0.1, tcoef=0.5))
    assert_allclose(got.numpy(), w, rtol=1e-4)


def test_lamb():
    w, m, v = normal(2, 3).astype(np.float64), 0, 0
    for t in range(1, 5):
        m, v = 0.9 * m + 0.1 * 2 * w, 0.999 * v + 0.001 * 4 * w * w
        change = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.1 * w
        w = w - 0.1 * np.linalg.norm(w) / np.linalg.norm(change) * change
    got = descend(lambda params: optim.LAMB(params, 0.1, weight_decay=0.1))
    assert_allclose(got.numpy(), w, rtol=1e-4)


def test_muon():
    w, velocity = normal(2, 3).astype(np.float64), 0
    for _ in range(4):
        velocity = 0.95 * velocity + 2 * w
        x = 2 * w + 0.95 * velocity
        x /= np.linalg.norm(x) + 1e-7
        for _ in range(2):
            gram = x @ x.T
            x = 3.4445 * x - 4.775 * gram @ x + 2.0315 * gram @ gram @ x
        w = w * (1 - 0.02 * 0.5) - 0.02 * x
    got = descend(lambda params: optim.Muon(params, weight_decay=0.5, ns_steps=2))
    assert_allclose(got.numpy(), w, rtol=1e-4)


def test_groups_and_unusual_parameters():
    scalar, half, elsewhere = Tensor(1.0), Tensor([1.0], dtype="half"), Tensor([1.0], "CPU:1")
    unused, frozen, count = Tensor([1.0]), Tensor([1.0], requires_grad=False), Tensor([1])
    group = optim.OptimizerGroup(
        optim.Adam([scalar, scalar, half, unused, frozen, count], lr=0.5),
        optim.SGD([elsewhere], lr=0.25, momentum=0.5, device="CPU"),
    )
    with Tensor.train():
        (scalar + half * frozen + elsewhere.to("CPU")).sum().backward()
        group.step()
    got = [each.item() for each in (scalar, half, elsewhere, unused, frozen)]
    assert got == pytest.approx([0.5, 0.5, 0.75, 1, 1], abs=1e-5)
    assert (half.dtype, group[0].m[1].dtype, group[1].b[0].device) == (
        dtypes.half,
        dtypes.float,
        "CPU",
    )
    assert (len(group.params), len(group.buffers)) == (4, 2)
