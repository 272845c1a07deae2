"""Indices, labels and weights that have no right answer are errors, however late they are found."""

import pickle
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional

from loomgrad import Device, GlobalCounters, Tensor, TinyJit, Variable, nn
from loomgrad.tensor.storage import checks

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


def on_device(values, dtype="int32"):
    """Integers that the host does not know, so that only a kernel can check them."""
    return (Tensor(values, dtype=dtype) * 1).realize()


def written(index):
    table = Tensor(TABLE)
    table[index] = 1.0
    return table


USES = {
    "getitem": lambda index: Tensor(TABLE)[index],
    "second axis": lambda index: Tensor(TABLE.T)[:, index],
    "setitem": written,
    "gather": lambda index: Tensor(TABLE).gather(0, index.reshape(-1, 1).expand(-1, 3)),
    "scatter": lambda index: Tensor(TABLE[:, 0]).scatter(0, index, 1.0),
    "scatter_reduce": lambda index: Tensor(TABLE[:, 0]).scatter_reduce(0, index, 1.0, "mean"),
    "embedding": lambda index: nn.Embedding(4, 3)(index),
    "gradient": lambda index: (table := Tensor(TABLE))[index].sum().gradient(table)[0],
}
LABEL_USES = {
    "one_hot": lambda labels: labels.one_hot(4),
    "cross_entropy": lambda labels: Tensor.ones(2, 4).cross_entropy(labels),
    "sparse": lambda labels: Tensor.ones(2, 4).sparse_categorical_crossentropy(labels),
    "nll_loss": lambda labels: Tensor.ones(2, 4).nll_loss(labels),
}


@pytest.mark.parametrize("make", [Tensor, on_device])
@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range_is_an_error(use, make):
    for bad in (4, -5):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of size 4"):
            USES[use](make([0, bad])).numpy()
    results = []
    for index in ([-4, -1], [0, 3]):
        Tensor.manual_seed(0)
        results.append(USES[use](make(index)).tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("make", [Tensor, on_device])
@pytest.mark.parametrize("use", LABEL_USES)
def test_a_label_out_of_range_is_an_error(use, make):
    for bad in (4, -2):
        with pytest.raises(IndexError, match=f"label {bad} is out of range for 4 classes"):
            LABEL_USES[use](make([0, bad])).numpy()


@pytest.mark.parametrize(
    "dtype, bad, shown",
    [
        ("uint8", 255, "255"),
        ("int8", -128, "-128"),
        ("uint32", 2**32 - 1, "2147483646 or beyond"),
        ("int64", 2**32 + 1, "2147483646 or beyond"),
        ("int64", -(2**32), "-2147483648 or beyond"),
    ],
)
def test_no_width_wraps_an_index_into_range(dtype, bad, shown):
    with pytest.raises(IndexError, match=f"index {shown} is"):
        Tensor(TABLE)[on_device([bad], dtype)].numpy()


def test_an_empty_axis_has_no_valid_index():
    with pytest.raises(IndexError, match="index 0 is"):
        Tensor.ones(0, 2)[on_device([0])].numpy()


def test_a_symbolic_axis_ends_at_its_value():
    pick = TinyJit(lambda n, index: Tensor(TABLE)[:n][index].sum())
    length = Variable("length", 1, 4)
    assert [pick(length.bind(n), Tensor([-1, 1])).item() for n in (2, 3, 4)] == [24, 33, 42]
    with pytest.raises(IndexError, match="index 1 is out of range for its axis"):
        pick(length.bind(1), Tensor([-1, 1])).item()


def test_zeros_can_be_asked_for():
    index = Tensor([-1, 9, -9])
    assert Tensor([1, 2]).gather(0, index, strict=False).tolist() == [2, 0, 0]
    assert Tensor([1, 2]).scatter(0, index, 7, strict=False).tolist() == [1, 7]
    assert nn.Embedding(2, 1, strict=False)(index)[1:].tolist() == [[0], [0]]


def test_only_what_depends_on_the_index_fails_and_it_stays_failed():
    index = on_device([1, 7]) + 1
    bad, good = Tensor(TABLE)[index], index * 2
    Tensor.realize(bad, good)
    later = (bad + 1).realize()
    assert good.tolist() == [4, 16]
    for read in (later.numpy, bad.numpy, bad[0].tolist, bad.__dlpack__, lambda: pickle.dumps(bad)):
        with pytest.raises(IndexError):
            read()
    assert index.tolist() == [2, 8]
    assert repr(bad).endswith("failed>")


def test_a_written_tensor_fails_once_and_loses_nothing():
    table = Tensor(TABLE).realize()
    table[on_device([4, 100000])] = -1.0
    with pytest.raises(IndexError):
        table.numpy()
    assert table.tolist() == TABLE.tolist()


def test_the_error_goes_to_the_thread_that_reads_the_result():
    made = []
    worker = threading.Thread(target=lambda: made.append(Tensor(TABLE)[on_device([4])].realize()))
    worker.start(), worker.join()
    assert Tensor([1]).sum().item() == 1
    with pytest.raises(IndexError):
        made[0].numpy()


def test_a_sharded_index_is_checked():
    devices = ("CPU:1", "CPU:2")
    table = Tensor(TABLE).shard(devices)
    assert table[on_device([0, -1]).shard(devices, 0)].tolist() == TABLE[[0, -1]].tolist()
    with pytest.raises(IndexError):
        table[on_device([0, 4]).shard(devices, 0)].numpy()


def new_step():
    layer = nn.Linear(2, 3)
    optimizer = nn.optim.SGD([layer.weight, layer.bias], lr=0.1)

    @TinyJit
    @Tensor.train()
    def step(labels):
        optimizer.zero_grad()
        loss = layer(Tensor.ones(2, 2)).cross_entropy(labels).backward()
        optimizer.step()
        return loss

    for _ in range(3):
        step(Tensor([0, 1]))
    return layer, step


def test_a_replay_refuses_labels_from_the_host_before_it_writes():
    layer, step = new_step()
    before = layer.weight.tolist()
    with pytest.raises(IndexError, match="label 3"):
        step(Tensor([-100, 3]))
    assert layer.weight.tolist() == before


def test_training_goes_on_after_a_failed_replay():
    layer, step = new_step()
    failed, after = step(on_device([0, 3])), step(on_device([0, 2]))
    with pytest.raises(IndexError, match="label 3"):
        after.item()
    assert np.isfinite([step(on_device([0, 2])).item(), layer.bias.sum().item()]).all()
    with pytest.raises(IndexError):
        failed.item()


def test_a_failure_passes_through_another_recording():
    double = TinyJit(lambda x: x * 2)
    for _ in range(5):
        double(Tensor(TABLE)[on_device([1])].realize()).numpy()
    with pytest.raises(IndexError):
        double(Tensor(TABLE)[on_device([4])].realize()).numpy()


def test_a_captured_index_is_checked_at_each_replay():
    index = Tensor.arange(2)
    pick = TinyJit(lambda x: x[index])
    for _ in range(3):
        pick(Tensor(TABLE))
    index.assign(index + 3)
    with pytest.raises(IndexError):
        pick(Tensor(TABLE)).numpy()


def test_nothing_is_read_back_until_a_result_is(monkeypatch):
    (_, step), labels, reads = new_step(), on_device([0, 1]), []
    allocator = type(Device["CPU"].allocator)
    copy_out = allocator.copy_out
    monkeypatch.setattr(allocator, "copy_out", lambda *args: (reads.append(1), copy_out(*args)))
    losses = [step(labels) for _ in range(5)]
    assert not reads
    losses[-1].item()
    assert reads


def test_flags_that_nobody_reads_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(checks, "_LONGEST_CHAIN", 8)
    (layer, step), labels = new_step(), on_device([0, 1])
    step(on_device([0, 3]))
    before = GlobalCounters.mem_used
    for _ in range(100):
        step(labels)
    assert GlobalCounters.mem_used - before < 100
    with pytest.raises(IndexError):
        layer.weight.numpy()


def test_a_replay_spends_a_kernel_only_on_indices_that_the_host_does_not_know():
    pick, table = TinyJit(lambda table, index: table[index]), Tensor(TABLE)
    for make, kernels in [(Tensor, 1), (on_device, 2)] * 2:
        for _ in range(4):
            index = make([3, -1])
            GlobalCounters.reset()
            assert pick(table, index).tolist() == TABLE[[3, 3]].tolist()
        assert GlobalCounters.kernel_count == kernels
        with pytest.raises(IndexError, match="index 4"):
            pick(table, make([4, 0])).numpy()


def test_indices_that_the_host_knows_cost_no_kernel():
    table = Tensor(TABLE)
    for index in (Tensor([[1, -4]]).T, Tensor([0, 1, 3])[1:], Tensor.arange(4)):
        assert len(table[index].schedule()) == 1


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("targets", ["labels", "probabilities"])
def test_cross_entropy_with_weights_and_ignored_labels(targets, reduction, smoothing):
    random = np.random.default_rng(0)
    logits, weight = random.normal(size=(2, 3, 4)).astype("f"), np.float32([0.5, 2, 1])
    y = np.array([[0, -100, 2, 1], [-100, 1, 1, 0]])
    y = y if targets == "labels" else random.uniform(size=logits.shape).astype("f")
    ours, theirs = Tensor(logits), torch.tensor(logits, requires_grad=True)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    got = ours.cross_entropy(Tensor(y), weight=Tensor(weight), **options)
    expected = functional.cross_entropy(theirs, torch.tensor(y), torch.tensor(weight), **options)
    expected.sum().backward()
    np.testing.assert_allclose(got.sum().gradient(ours)[0].numpy(), theirs.grad, atol=1e-6)
    np.testing.assert_allclose(got.numpy(), expected.detach(), rtol=1e-5)


def test_a_label_between_two_classes_is_an_error():
    with pytest.raises(ValueError, match="whole"):
        Tensor.ones(2, 3).cross_entropy(Tensor([1.0, 1.5])).item()


def test_sparse_labels_of_minus_one_are_left_out():
    logits = Tensor([[0.0, 1.0], [3.0, 0.0]])
    both = logits.sparse_categorical_crossentropy(Tensor([0, -1]))
    assert both.item() == pytest.approx(logits[:1].cross_entropy(Tensor([0])).item())


@pytest.mark.parametrize("bad", [[0, 0, 0], [1, np.nan, 1], [1, np.inf, 0], [2, -1, 0], [-1, 0, 0]])
def test_drawing_from_invalid_weights_is_an_error(bad):
    with pytest.raises(ValueError, match="cannot draw from weights"):
        Tensor([[1.0, 0.0, 2.0], bad]).multinomial().tolist()


@pytest.mark.parametrize(
    "index",
    [
        (1, ..., [0, 2]),
        ([0, 1], 1, [0, 2]),
        (..., [0, 1], 1, [1, 2]),
        ([1], ..., [0, 2]),
        (1, None, [0]),
    ],
)
def test_an_integer_beside_an_index_tensor_only_removes_its_axis(index):
    array = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5)
    assert Tensor(array)[index].tolist() == torch.tensor(array)[index].tolist()
