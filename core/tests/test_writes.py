"""Writes and aliasing give what eager execution in program order gives."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from loomgrad import GlobalCounters, Tensor, TinyJit, dtypes

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
VIEWS = {
    "whole": (lambda t: t,) * 2,
    "slice": (lambda t: t[1:3, ::2],) * 2,
    "row": (lambda t: t[2],) * 2,
    "reshape": (lambda t: t.reshape(3, 8)[1],) * 2,
    "permute": (lambda t: t.T[1:],) * 2,
    "flip": (lambda t: t.flip(1)[:2], lambda a: a[:2, ::-1]),
    "detach": (lambda t: t.detach(), lambda a: a),
    "expand by one": (lambda t: t.expand(1, 4, 6), lambda a: a[None]),
    "unfold": (lambda t: t.unfold(1, 2, 3), lambda a: a.reshape(4, 2, 3)[..., :2]),
}


@pytest.mark.parametrize("computed", [True, False])
@pytest.mark.parametrize("name", VIEWS)
def test_views_alias_their_base(name, computed):
    of_tensor, of_array = VIEWS[name]
    want = GRID.copy()
    base = Tensor(GRID) if computed else Tensor(GRID - 1) + 1
    view, before = of_tensor(base), base * 1
    view.assign(view * 2)
    of_array(want)[...] *= 2
    assert_array_equal(base.numpy(), want)
    base += 1
    assert_array_equal(view.numpy(), of_array(want + 1))
    assert_array_equal(before.numpy(), GRID)


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t.clone(),
        lambda t: t.contiguous(),
        lambda t: t.cast(t.dtype),
        lambda t: t.to(t.device),
        lambda t: t.pad(((0, 0), (0, 0))),
        lambda t: t[[0, 1, 2, 3]],
    ],
)
def test_copies_are_independent(make):
    base = Tensor(GRID)
    copy = make(base)
    base[0] = -1
    copy[1] = -2
    assert base.numpy()[:2, 0].tolist() == [-1, 6]
    assert copy.numpy()[:2, 0].tolist() == [0, -2]


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[:, :], np.s_[::-1, ::-1]),
        (np.s_[:, :], np.s_[1]),
        (np.s_[:, ::2], np.s_[:, 2:5]),
    ],
)
def test_the_value_may_read_the_target(target, source):
    tensor, want = Tensor(GRID), GRID.copy()
    tensor[target] = tensor[source]
    want[target] = GRID[source]
    assert_array_equal(tensor.numpy(), want)


def test_two_tensors_swap():
    a, b = Tensor([1, 2]), Tensor([3, 4])
    old = a.clone()
    a[:1], b[:1] = b[:1], old[:1]
    Tensor.realize(a, b)
    assert (a.tolist(), b.tolist()) == ([3, 2], [1, 4])


def test_equal_expressions_have_their_own_storage():
    a, b = Tensor.zeros(3), Tensor.zeros(3)
    Tensor.realize(a, b)
    a[0] = 1
    assert (a.tolist(), b.tolist()) == ([1, 0, 0], [0, 0, 0])


def test_a_write_is_done_once():
    tensor = Tensor([0, 0])
    tensor[1:] += 1
    assert [(tensor * 1).tolist() for _ in range(3)] == [[0, 1]] * 3


def test_a_partial_write_touches_only_its_part():
    cache = Tensor.zeros(1000, 64).realize()
    GlobalCounters.reset()
    used = GlobalCounters.mem_used
    cache[3].assign(1.0).realize()
    assert GlobalCounters.global_mem == 64 * 4
    assert GlobalCounters.mem_used <= used


@pytest.mark.parametrize("view", [lambda t: t.expand(2, 4, 6), lambda t: t.unfold(1, 3, 1)])
def test_overlapping_elements_cannot_be_written(view):
    with pytest.raises(RuntimeError, match="overlap"):
        view(Tensor(GRID)).assign(0.0)


def test_bad_writes_are_named_and_change_nothing():
    tensor = Tensor([1, 2])
    with pytest.raises(AssertionError, match="float32 to a int32"):
        tensor.assign(Tensor([1.5, 2.5]))
    with pytest.raises(AssertionError, match="CPU:1"):
        tensor.assign(Tensor([1, 2], "CPU:1"))
    with pytest.raises(ValueError, match=r"\(3,\)"):
        tensor.assign(Tensor([1, 2, 3]))
    with pytest.raises(OverflowError):
        tensor.assign(2**40)
    assert tensor.tolist() == [1, 2]


def test_replace_repoints_only_the_object():
    tensor = Tensor([1, 2])
    view = tensor[:1]
    tensor.replace(Tensor([5, 6]))
    assert (tensor.tolist(), view.tolist()) == ([5, 6], [1])


@pytest.mark.parametrize("flag", [None, True, False])
def test_moving_a_tensor_keeps_its_flag(flag):
    assert Tensor([1.0], requires_grad=flag).to_("CPU:1").requires_grad is flag


@pytest.mark.parametrize(
    "array", [GRID.T, GRID[::-1, ::2], GRID.astype(">f4"), np.broadcast_to(GRID[0], (2, 6))]
)
def test_an_array_is_a_snapshot_whatever_its_layout(array):
    assert_array_equal(Tensor(array).numpy(), array)


def test_neither_the_source_array_nor_a_read_one_is_shared():
    array = GRID.copy()
    tensor = Tensor(array)
    array[0] = tensor.numpy()[1] = -1
    assert_array_equal(tensor.numpy(), GRID)


def test_python_ints_are_kept_or_refused():
    assert Tensor([2**63 + 1], dtype=dtypes.uint64).tolist() == [2**63 + 1]
    for values in (2**31, [1, 2**31], [[-(2**70)]]):
        with pytest.raises(OverflowError):
            Tensor(values)


def _add_shifted(target, source):
    target[1:] += source[:-1]
    return target * 2


@pytest.mark.parametrize("seed", range(12))
def test_random_sequences_of_writes(seed):
    choose = random.Random(seed)
    arrays = [np.arange(4, dtype=np.int32) * scale for scale in (1, 3, 7)]
    tensors = [Tensor(array) for array in arrays]
    jitted = TinyJit(_add_shifted)
    for _ in range(30):
        i, j, k = (choose.randrange(len(arrays)) for _ in range(3))
        action = choose.randrange(7)
        if action == 0:
            tensors[i], arrays[i] = tensors[j] + tensors[k], arrays[j] + arrays[k]
        elif action == 1:
            tensors[i], arrays[i] = tensors[j][::-1], arrays[j][::-1]
        elif action == 2:
            tensors[i][:2], arrays[i][:2] = tensors[j][2:], arrays[j][2:].copy()
        elif action == 3:
            tensors[i] += tensors[j]
            arrays[i] += arrays[j]
        elif action == 4:
            tensors[k], arrays[k] = (
                jitted(tensors[i], tensors[j]),
                _add_shifted(arrays[i], arrays[j]),
            )
        elif action == 5:
            tensors[i].realize(tensors[j])
        else:
            assert_array_equal(tensors[i].numpy(), arrays[i])
    assert [each.tolist() for each in tensors] == [each.tolist() for each in arrays]


@pytest.mark.parametrize(
    "index", [int, lambda row: Tensor([row]), lambda row: Tensor.arange(4) == row]
)
def test_threads_that_write_different_rows_lose_nothing(index):
    table, interval = Tensor.zeros(4, 40).contiguous().realize(), sys.getswitchinterval()

    def fill(row):
        for column in range(40):
            table[index(row), column : column + 1] = 1.0
            table.realize()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fill, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert table.sum().item() == 160
