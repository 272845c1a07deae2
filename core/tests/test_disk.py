"""Tensors in files."""

import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from loomgrad import GlobalCounters, Tensor, TinyJit, dtypes
from loomgrad.extend import FileFormatError, JitError

VALUES = np.arange(24, dtype=np.int32).reshape(4, 6)


@pytest.fixture
def path(tmp_path):
    VALUES.tofile(path := tmp_path / "values.bin")
    return path


@pytest.fixture
def stored(path):
    return Tensor(path).bitcast(dtypes.int32).reshape(4, 6)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[1:3, ::-2],
        lambda t: t[2, 3],
        lambda t: t.T.reshape(3, 8)[1:],
        lambda t: t[:1].expand(2, 3, 6),
        lambda t: t.unfold(1, 3, 2),
        lambda t: t[:0],
        lambda t: t.T.bitcast("int16"),
        lambda t: t[1:].bitcast("uint8")[:, 2:6].bitcast("uint32"),
        lambda t: t.flip(0).contiguous().detach().realize(),
    ],
)
def test_views_match_those_in_memory_and_run_no_kernel(stored, view):
    want = view(Tensor(VALUES)).numpy()
    GlobalCounters.reset()
    assert view(stored).device == stored.device
    assert_array_equal(view(stored).numpy(), want, strict=True)
    assert_array_equal(view(stored).to("CPU").numpy(), want, strict=True)
    assert GlobalCounters.kernel_count == 0


def test_a_path_gives_bytes(path):
    tensor = Tensor(path)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((96,), dtypes.uint8, f"DISK:{path}")
    assert (Tensor(path, "CPU", "int32") + 1).tolist() == list(range(1, 25))
    (empty := path.with_name("empty")).touch()
    assert Tensor(empty).tolist() == []
    with pytest.raises(FileNotFoundError, match="absent"):
        Tensor(path.with_name("absent"))


@pytest.mark.parametrize(
    "compute",
    [
        lambda t: t + 1,
        lambda t: t.sum(),
        lambda t: t.cast("float32"),
        lambda t: Tensor(VALUES) * t,
        lambda t: t[[0, 1]],
        lambda t: t + np.ones(6, np.int32),
    ],
)
def test_computing_is_refused_and_leaves_the_file(stored, path, compute):
    with pytest.raises(RuntimeError, match=r"\.to\(device\)"):
        compute(stored)
    assert path.read_bytes() == VALUES.tobytes()


def test_writes_reach_the_file_but_not_earlier_copies(stored, path):
    moved, read, want = stored.to("CPU"), stored.numpy(), VALUES.copy()
    stored[0] = want[0] = -1
    stored[1, 1:].assign(stored[1, :-1])
    want[1, 1:] = VALUES[1, :-1]
    stored.T.reshape(-1)[2:4] = Tensor([50, 60]) + 1
    want[2:, 0] = [51, 61]
    assert path.read_bytes() == want.tobytes()
    assert moved.tolist() == read.tolist() == VALUES.tolist()


def test_empty_makes_or_lengthens_a_file_and_never_shortens_it(path):
    assert Tensor.empty(2, device=f"disk:{path}", dtype="int32").tolist() == [0, 1]
    assert path.stat().st_size == 96
    assert Tensor.empty(25, device=f"disk:{path}", dtype="int32")[-2:].tolist() == [23, 0]
    Tensor.empty(2, device=f"disk:{path}.new").assign([1.5, 2.5])
    assert np.fromfile(f"{path}.new", np.float32).tolist() == [1.5, 2.5]


def test_moving_to_disk(tmp_path):
    path = tmp_path / "moved"
    moved = (Tensor(VALUES).T * 2).to(f"DISK:{path}").realize()
    assert path.read_bytes() == (VALUES.T * 2).tobytes()
    assert pickle.loads(pickle.dumps(moved[1])).tolist() == [2, 14, 26, 38]
    assert Tensor([3], f"DISK:{path}2").item() == 3


def test_a_file_that_shrinks_is_an_error(stored, path):
    os.truncate(path, 8)
    with pytest.raises(FileFormatError, match=r"values\.bin has shrunk"):
        stored.numpy()


def test_a_recording_cannot_read_a_file(stored):
    load = TinyJit(lambda row: row.to("CPU") + 1)
    load(stored[0])
    with pytest.raises(JitError, match="DISK"):
        load(stored[1])


def test_a_new_file_has_its_room_taken_so_that_a_full_disk_is_an_error_at_once(tmp_path):
    path = tmp_path / "grown.bin"
    path.write_bytes(b"ab")
    tensor = Tensor.empty(1 << 20, dtype="uint8", device=f"DISK:{path}")
    assert tensor[:3].tolist() == [97, 98, 0]
    assert path.stat().st_blocks * 512 >= path.stat().st_size == 1 << 20
