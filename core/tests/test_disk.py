"""Tensors in files."""

import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from loomgrad import Device, GlobalCounters, Tensor, TinyJit, dtypes
from loomgrad.extend import FileFormatError, JitError
from loomgrad.tensor.storage.host_data import view_on_host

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


def test_a_bitcast_of_repeated_elements_cannot_be_written(stored):
    with pytest.raises(RuntimeError, match="overlap"):
        stored[:1].expand(2, 6).bitcast("uint32").assign([[1], [2]])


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


def _random_view(tensor, chance):
    for _ in range(4):
        axis, step = chance.randrange(tensor.ndim), chance.choice([1, 1, 2, -1, -3])
        part = (slice(None),) * axis + (slice(tensor.shape[axis] // 4, None, step),)
        width = int(np.gcd(tensor.numel(), chance.choice([1, 2, 6, 20])))
        tensor = chance.choice(
            [tensor.transpose(axis, -1), tensor[part], tensor.reshape(-1, width)]
        )
    return tensor


def test_any_view_is_read_and_written_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("loomgrad.tensor.storage.file_arrays._SMALLEST_PIECE", 16)
    monkeypatch.setattr("loomgrad.tensor.storage.file_arrays._LARGEST_PIECE", 200)
    positions = np.arange(720, dtype=np.int32)
    disk = Tensor(positions, f"DISK:{tmp_path}/values").reshape(6, 10, 12)
    for seed in range(150):
        view = _random_view(disk.assign(positions.reshape(disk.shape)), random.Random(seed))
        picked = view_on_host(positions, view._impl.region)
        assert_array_equal(view.numpy(), picked, strict=True)
        view.assign(-picked)
        want = np.where(np.isin(positions, picked), -positions, positions)
        assert_array_equal(np.fromfile(tmp_path / "values", np.int32), want)


@pytest.mark.parametrize("is_host", [True, False])
def test_a_large_tensor_moves_without_a_copy_on_the_host(tmp_path, monkeypatch, is_host):
    values = np.arange(1_000_003, dtype=np.int32)
    tensor = Tensor(values, f"DISK:{tmp_path}/values")[3:]
    if not is_host:
        monkeypatch.setattr(Device["CPU"].allocator, "export", lambda _: None)
    tracemalloc.start()
    try:
        moved, peak = tensor.to("CPU"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * values.nbytes
    assert_array_equal(moved.numpy(), values[3:])
