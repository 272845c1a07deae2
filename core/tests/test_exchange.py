"""Sharing memory with other libraries; pickling, copying and printing."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from loomgrad import Device, GlobalCounters, Tensor, TinyJit, dtypes, nn, pickling
from loomgrad.extend import JitError

LAYOUTS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[1:, 1:],
    lambda a: a[::2, 1::3].T,
    lambda a: a[:, 3],
    lambda a: a.reshape(-1)[1:],
    lambda a: a[None, 2:3, 2:],
    lambda a: a[1, 2, ...],
]


def grid():
    return np.arange(148, dtype=np.float32).reshape(4, 37)


@pytest.mark.parametrize("layout", [*LAYOUTS, lambda a: a[::-1, ::-2], lambda a: a[:0]])
def test_importing_shares_both_ways(layout):
    array, want = grid(), grid()
    tensor = Tensor.from_dlpack(layout(array))
    assert_array_equal((tensor * 2).numpy(), layout(want) * 2)
    array += 1
    tensor *= 3
    want += 1
    layout(want)[...] *= 3
    assert_array_equal(array, want)
    assert_array_equal(tensor.numpy(), layout(want))


@pytest.mark.parametrize("consume", [np.from_dlpack, torch.from_dlpack])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_exporting_shares_both_ways(layout, consume):
    tensor, want = Tensor(grid() - 1) + 1, grid()
    before = tensor * 1
    shared = consume(layout(tensor))
    shared *= 3
    tensor += 1
    layout(want)[...] *= 3
    assert shared.tolist() == layout(want + 1).tolist()
    assert_array_equal(tensor.numpy(), want + 1)
    assert_array_equal(before.numpy(), grid())


@pytest.mark.parametrize("view", [lambda t: t.flip(0), lambda t: t.T.reshape(-1), lambda t: t[:0]])
def test_views_without_plain_strides_are_exported_as_copies(view):
    tensor = Tensor(grid())
    assert torch.from_dlpack(view(tensor)).tolist() == view(tensor).tolist()


def test_copy_is_obeyed():
    tensor = Tensor([1, 2])
    np.from_dlpack(tensor, copy=True)[0] = np.asarray(tensor)[0] = 5
    np.asarray(tensor, copy=False)[1] = 6
    assert tensor.tolist() == [1, 6]
    assert np.asarray(tensor, np.float64).dtype == np.float64
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(tensor.flip(0), copy=False)


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_every_dtype_crosses_to_pytorch_and_back(dtype):
    theirs = torch.from_dlpack(Tensor([0, 1, 2], dtype=dtype))
    back = Tensor.from_dlpack(theirs)
    assert back.dtype is dtype
    assert theirs.tolist() == back.tolist() == [0, 1, 1 if dtype is dtypes.bool else 2]


def test_read_only_and_broadcast_memory_is_never_written():
    array = np.frombuffer(b"\1\2", np.uint8)
    assert (Tensor.from_dlpack(array).assign(7).tolist(), array.tolist()) == ([7, 7], [1, 2])
    spread = Tensor.from_dlpack(torch.arange(2).expand(3, 2))
    assert spread.tolist() == [[0, 1]] * 3
    with pytest.raises(RuntimeError, match="overlap"):
        spread.assign(0)


def test_shared_memory_lives_as_long_as_either_side():
    array = grid()
    alive, tensor = weakref.ref(array), Tensor.from_dlpack(array)
    del array
    assert (alive() is not None, tensor[0, 1].item()) == (True, 1)
    del tensor
    assert alive() is None
    gc.collect()
    before = GlobalCounters.mem_used
    theirs = torch.from_dlpack(Tensor(grid()))
    assert GlobalCounters.mem_used == before + grid().nbytes
    del theirs
    assert GlobalCounters.mem_used == before


def test_shared_memory_through_the_jit():
    source, total = np.zeros(1, np.float32), Tensor([0.0])
    shared, seen = Tensor.from_blob(source.ctypes.data, (1,)), np.from_dlpack(total)
    add = TinyJit(lambda: total.assign(total + shared))
    for n in range(5):
        source[0] = n
        add()
        assert seen[0] == sum(range(n + 1))


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[1:], lambda t: t.reshape(3, 1).T])
@pytest.mark.parametrize("exported", [False, True])
def test_an_expression_does_not_see_a_later_write_from_outside(exported, view):
    array = np.from_dlpack(tensor := Tensor([1.0, 2, 3])) if exported else np.float32([1, 2, 3])
    tensor = tensor if exported else Tensor.from_dlpack(array)
    part, expected = view(tensor), view(array).copy()
    squares, copied = part * part, part.clone()
    array[:] = 0
    assert_array_equal(squares.sum().gradient(part)[0].numpy(), 2 * expected)
    assert_array_equal([squares.numpy(), copied.numpy()], [expected**2, expected])
    assert not part.numpy().any()


def test_two_imports_of_one_array_keep_program_order():
    def shift(array):
        Tensor.from_dlpack(array[1:]).assign(Tensor.from_dlpack(array[:-1]) * 1)

    shift(array := np.arange(999, dtype=np.float32))
    assert array[1:].tolist() == list(range(998))
    head, tail = Tensor.from_dlpack(array[:-1]), Tensor.from_dlpack(array[1:])
    step = TinyJit(lambda: tail.assign(head))
    step()
    with pytest.raises(JitError, match="another import"):
        step()


def test_the_device_is_done_with_borrowed_memory_before_a_call_returns(monkeypatch):
    waits, double = [], TinyJit(lambda x: x * 2)
    monkeypatch.setattr(Device["CPU"].runtime, "synchronize", lambda: waits.append(None))
    for _ in range(6):
        waits.clear()
        double(Tensor.from_dlpack(grid()))
        assert waits


def test_exporting_keeps_history():
    x = Tensor([3.0], requires_grad=True)
    square = x * x
    assert np.from_dlpack(square).item() == 9
    assert np.from_dlpack(x).item() == 3
    square.sum().backward()
    assert (x.grad.item(), square.grad.item()) == (6, 1)


def test_what_cannot_be_shared_says_so():
    with pytest.raises(TypeError, match="list"):
        Tensor.from_dlpack([1])
    with pytest.raises(BufferError, match="type 5"):
        Tensor.from_dlpack(np.zeros(1, np.complex64))
    with pytest.raises(BufferError, match="NULL"):
        np.from_dlpack(Tensor([1], "NULL"))
    with pytest.raises(ValueError, match="address"):
        Tensor.from_blob(0, (1,))


COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("duplicate", COPIERS)
def test_copies_keep_values_flags_gradients_and_aliases(duplicate):
    base = Tensor([1.0, 2.0], "CPU:1", requires_grad=True)
    (base * base).sum().backward()
    base[1] = 5
    twin, view, lazy = duplicate([base, base[:1], base.cast("bfloat16") * 2])
    view += 10
    assert (twin.tolist(), twin.grad.tolist(), base.tolist()) == ([11, 5], [2, 4], [1, 5])
    assert (twin.device, twin.requires_grad) == ("CPU:1", True)
    assert (lazy.tolist(), lazy.dtype) == ([2, 10], dtypes.bfloat16)


@pytest.mark.parametrize("duplicate", COPIERS)
def test_a_copied_model_trains_apart(duplicate):
    weight = Tensor([0.0])
    optimizer = nn.optim.SGD([weight], lr=0.25)
    nn.state.load_state_dict([weight], {"0": Tensor([8.0])})
    twin, twin_optimizer = duplicate((weight, optimizer))
    for want in (4, 2):
        with Tensor.train():
            twin_optimizer.zero_grad()
            (twin * twin).sum().backward()
            twin_optimizer.step()
        assert (twin.item(), weight.item()) == (want, 8)


def test_a_pickle_of_another_format_is_refused(monkeypatch):
    pickled = pickle.dumps(Tensor([1]))
    monkeypatch.setattr(pickling, "FORMAT_VERSION", 1)
    with pytest.raises(pickle.UnpicklingError, match="format 2"):
        pickle.loads(pickled)


def test_repr_computes_nothing():
    tensor = Tensor([[1.0, 2.0]], requires_grad=True)
    GlobalCounters.reset()
    assert repr(tensor[0, ::-1]) == "<Tensor (2,) float32 on CPU, requires_grad: [2., 1.]>"
    assert repr(tensor[0, 1].detach()) == "<Tensor () float32 on CPU: 2.>"
    assert repr(tensor.sum()).endswith("not computed>")
    assert len(repr(Tensor(np.zeros((500, 500))))) < 400
    assert GlobalCounters.kernel_count == 0


def test_data():
    assert Tensor([[1, 2]]).T.data().tolist() == [[1], [2]]
    assert Tensor([1.0], dtype="bfloat16").data().tolist() == [0x3F80]


def test_a_device_that_needs_alignment_still_shares_slices(monkeypatch):
    allocator = Device["CPU"].allocator
    adopt = allocator.adopt
    monkeypatch.setattr(allocator, "adopt", lambda at, size: None if at % 16 else adopt(at, size))
    theirs = torch.arange(8.0)
    Tensor.from_dlpack(theirs[3:7].reshape(2, 2)).assign(-1.0)
    assert theirs.tolist() == [0, 1, 2, -1, -1, -1, -1, 7]
