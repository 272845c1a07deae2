"""A file that changes after it was opened gives its old values or an error."""

import io
import os
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_array_equal

from loomgrad import Tensor
from loomgrad.extend import FileFormatError
from loomgrad.nn import state

COUNT = 1 << 18


def safetensors_file(values):
    return safetensors.numpy.save({"w": values})


def checkpoint(values, **options):
    torch.save({"w": torch.tensor(values)}, file := io.BytesIO(), **options)
    return file.getvalue()


def tar(values):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("w")
        member.size = values.nbytes
        archive.addfile(member, io.BytesIO(values.tobytes()))
    return file.getvalue()


def stored_zip(values):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("w", values.tobytes())
    return file.getvalue()


def gguf(values):
    header = b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"w", 1, values.size, 0, 0)
    return header.ljust(64, b"\0") + values.tobytes()


FORMATS = {
    "path": (np.ndarray.tobytes, lambda path: {"w": Tensor(path)}),
    "safetensors": (safetensors_file, state.safe_load),
    "torch": (checkpoint, state.torch_load),
    "old torch": (lambda x: checkpoint(x, _use_new_zipfile_serialization=False), state.torch_load),
    "tar": (tar, state.tar_extract),
    "zip": (stored_zip, state.zip_extract),
    "gguf": (gguf, lambda path: state.gguf_load(path)[1]),
}


def overwrite(path, data):
    with path.open("r+b") as file:
        file.write(data)


def overwrite_keeping_times(path, data):
    before = path.stat()
    overwrite(path, data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, data):
    (new := path.with_name("new")).write_bytes(data)
    new.replace(path)


def opened(path, kind="safetensors", count=COUNT):
    """A file's tensor of ones, and the bytes of a like file of twos."""
    encode, load = FORMATS[kind]
    path.write_bytes(encode(np.ones(count, np.float32)))
    return load(path)["w"].bitcast("float32"), encode(np.full(count, 2, np.float32))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "change", [overwrite, overwrite_keeping_times, lambda path, _: os.truncate(path, 99)]
)
def test_a_change_in_place_is_an_error(tmp_path, kind, change):
    tensor, other = opened(path := tmp_path / "weights", kind)
    change(path, other)
    for read in (tensor.numpy, tensor[5::999].numpy, lambda: tensor.to("CPU"), tensor.clone):
        with pytest.raises(FileFormatError, match=r"weights has .* since it was opened"):
            read()


@pytest.mark.parametrize(
    "change",
    [
        replace,
        lambda path, _: path.unlink(),
        lambda path, _: path.rename(path.with_name("moved")),
        lambda path, _: path.chmod(0o400),
        lambda path, _: path.with_name("link").hardlink_to(path),
    ],
)
def test_the_old_values_outlive_a_change_of_name_or_mode(tmp_path, change):
    tensor, other = opened(path := tmp_path / "weights")
    change(path, other)
    assert_array_equal(tensor.to("CPU").numpy(), 1)


def test_a_small_file_keeps_its_old_values(tmp_path):
    tensor, other = opened(path := tmp_path / "weights", count=3)
    overwrite(path, other)
    assert tensor.tolist() == [1, 1, 1]


@pytest.mark.parametrize("change", [overwrite, lambda path, _: os.truncate(path, 99)])
@pytest.mark.parametrize("when", ["parsing", "moving"])
def test_a_change_during_a_read_is_an_error(tmp_path, monkeypatch, change, when):
    tensor, other = opened(path := tmp_path / "weights")
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: change(path, other) or read(*args))
    with pytest.raises(FileFormatError, match="since it was opened"):
        state.safe_load(path) if when == "parsing" else tensor.to("CPU")


def test_tensors_on_one_file_see_each_others_writes_and_a_loaded_one_refuses(tmp_path):
    loaded, _ = opened(path := tmp_path / "weights")
    first, second = Tensor(path), Tensor(path)
    first[-1] = 7
    longer = Tensor.empty(len(first) + 1, dtype="uint8", device=f"DISK:{path}")
    longer[-3] = 8
    assert first[-2:].tolist() == second[-2:].tolist() == [8, 7]
    with pytest.raises(FileFormatError, match="has changed"):
        loaded.numpy()


def test_a_write_does_not_hide_a_change_by_others(tmp_path):
    tensor, other = opened(path := tmp_path / "weights", "path")
    overwrite(path, other)
    tensor[0] = 5
    with pytest.raises(FileFormatError, match="has changed"):
        tensor.numpy()
    os.truncate(path, 8)
    with pytest.raises(FileFormatError, match="has shrunk"):
        tensor[-1] = 5
    assert np.fromfile(path, np.float32).tolist() == [5, 2]


def test_processes_can_fill_the_columns_of_one_file(tmp_path, run_fresh):
    run_fresh(f"""
        import os
        from loomgrad import Tensor
        table = Tensor.empty(50000, 2, dtype="int32", device="DISK:{tmp_path}/table")
        child = os.fork()
        for value in range(20):
            table[:, int(not child)] = value + 100 * (not child)
        os.waitpid(child, 0) if child else os._exit(0)
    """)
    assert_array_equal(np.fromfile(tmp_path / "table", np.int32), [19, 119] * 50000)
