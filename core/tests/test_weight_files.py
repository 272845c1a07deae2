"""State dicts, safetensors files, PyTorch checkpoints and archives."""

import io
import os
import pickle
import tarfile
import zipfile
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

from loomgrad import Tensor, dtypes, nn
from loomgrad.extend import FileFormatError
from loomgrad.nn import state

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)
TORCH_DTYPES = {
    getattr(torch, {"fp8e4m3": "float8_e4m3fn"}.get(d.name, d.name.replace("fp8", "float8_"))): d
    for d in dtypes.all
}


def same(ours, theirs):
    assert (ours.dtype, ours.shape) == (TORCH_DTYPES[theirs.dtype], theirs.shape)
    assert ours.tolist() == theirs.tolist()


def test_keys_are_dotted_paths():
    class Slotted:
        __slots__ = ("inner", "unset")

    a, b = Tensor([1]), Tensor([2], requires_grad=False)
    model = SimpleNamespace(pair=namedtuple("Pair", "x y")(a, None), table={3: [(), b]}, lib=np)
    model.slotted, model.itself = Slotted(), model
    model.slotted.inner = a
    assert list(state.get_state_dict(model, "m.")) == ["m.pair.x", "m.table.3.1", "m.slotted.inner"]


def test_loading_keeps_the_device_and_flag_and_takes_the_dtype():
    model = {"w": Tensor.zeros(2, device="CPU:1", requires_grad=True), "count": Tensor([0])}
    given = {"w": Tensor([1, 2], dtype="half"), "count": Tensor(7), "extra": Tensor([0])}
    source = given["w"]
    state.load_state_dict(model, given, consume=True)
    weight = model["w"]
    assert (weight.device, weight.dtype, weight.requires_grad) == ("CPU:1", dtypes.half, True)
    weight += 1
    assert (weight.tolist(), source.tolist(), model["count"].tolist()) == ([2, 3], [1, 2], [7])
    assert list(given) == ["extra"]


def test_a_failed_load_changes_nothing():
    model = {"a": Tensor([1]), "b": Tensor([2])}
    with pytest.raises(KeyError, match="b"):
        state.load_state_dict(model, {"a": Tensor([5])})
    with pytest.raises(ValueError, match=r"b has shape \(1,\)"):
        state.load_state_dict(model, {"a": Tensor([5]), "b": Tensor([1, 2])})
    assert model["a"].item() == 1
    state.load_state_dict(model, {"a": Tensor([5])}, strict=False)
    assert (model["a"].item(), model["b"].item()) == (5, 2)


def test_training_resumes_from_a_file(tmp_path):
    def start(seed):
        Tensor.manual_seed(seed)
        layer = nn.Linear(4, 2)
        return {"layer": layer, "optimizer": nn.optim.Adam(state.get_parameters(layer), 0.1)}

    @Tensor.train()
    def step(layer, optimizer):
        optimizer.zero_grad()
        layer(Tensor(VALUES)).square().mean().backward()
        optimizer.step()
        return layer.weight.numpy()

    first, second = start(0), start(1)
    step(**first)
    state.safe_save(state.get_state_dict(first), tmp_path / "run")
    state.load_state_dict(second, state.safe_load(tmp_path / "run"))
    for _ in range(2):
        assert_array_equal(step(**second), step(**first))


def test_safetensors_both_ways_with_pytorch(tmp_path):
    theirs = {ours.name: torch.tensor(VALUES).to(kind) for kind, ours in TORCH_DTYPES.items()}
    theirs |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    safetensors.torch.save_file(theirs, tmp_path / "a")
    loaded = state.safe_load(tmp_path / "a")
    state.safe_save({name: each.to("CPU") for name, each in loaded.items()}, tmp_path / "b")
    back = safetensors.torch.load_file(tmp_path / "b")
    assert loaded.keys() == back.keys() == theirs.keys()
    for name, tensor in theirs.items():
        same(loaded[name], tensor)
        same(loaded[name], back[name])


def test_metadata_and_tensor_sources(tmp_path):
    path = tmp_path / "w"
    state.safe_save({"w": Tensor(VALUES).T + 1}, str(path), {"note": "hi", "epoch": 3})
    file, start, header = state.safe_load_metadata(path)
    assert header["__metadata__"] == {"note": "hi", "epoch": "3"}
    assert file[start:].bitcast("float32").tolist() == (VALUES.T + 1).ravel().tolist()
    (padded := tmp_path / "padded").write_bytes(b"abc" + path.read_bytes())
    for source in (Tensor(path), Tensor(padded)[3:], Tensor(path.read_bytes())):
        loaded = state.safe_load(source)["w"]
        assert (loaded.device, loaded.tolist()) == (source.device, (VALUES.T + 1).tolist())


def test_saving_over_the_loaded_file(tmp_path):
    path = tmp_path / "w"
    state.safe_save({"w": Tensor(VALUES)}, path)
    path.chmod(0o640)
    old = state.safe_load(path)["w"]
    state.safe_save({"first": old[0]}, path)
    assert (old.tolist(), state.safe_load(path)["first"].tolist()) == (
        VALUES.tolist(),
        [0, 1, 2, 3],
    )
    assert (path.stat().st_mode & 0o777, os.listdir(tmp_path)) == (0o640, ["w"])


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(arrays, partial, metadata):
        partial.write_bytes(b"half")
        raise OSError("no space left")

    (path := tmp_path / "w").write_bytes(b"old")
    monkeypatch.setattr("safetensors.numpy.save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        state.safe_save({"w": Tensor(VALUES)}, path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["w"])


def test_loaded_tensors_cannot_change_the_file(tmp_path):
    state.safe_save({"w": Tensor(VALUES)}, path := tmp_path / "w")
    for source in (path, Tensor(path)):
        with pytest.raises(RuntimeError, match="only for reading"):
            state.safe_load(source)["w"].assign(0.0)
    assert_array_equal(state.safe_load(path)["w"].numpy(), VALUES)


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_checkpoints(tmp_path, zipped):
    base = torch.tensor(VALUES)
    tensors = {
        "strided": base.T[1:, ::2],
        "expanded": base[2].expand(2, 4),
        "parameter": torch.nn.Parameter(base * 2),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(2, 0),
        **{ours.name: base.to(kind) for kind, ours in TORCH_DTYPES.items()},
        **torch.nn.BatchNorm1d(2).state_dict(),
    }
    extras = {"epoch": 3, "best": np.float64(0.5), "seen": {1}, "size": base.shape, "raw": b"\xff"}
    torch.save({"model": tensors, **extras}, tmp_path / "c", _use_new_zipfile_serialization=zipped)
    loaded = state.torch_load(tmp_path / "c")
    for name, tensor in loaded.pop("model").items():
        assert tensor.device.startswith("DISK:")
        same(tensor.to("CPU"), tensors.pop(name))
    assert (loaded, tensors) == (extras, {})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_cannot_run_code(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"x": MakesAFolder()}, tmp_path / "c", _use_new_zipfile_serialization=zipped)
    (tmp_path / "bare").write_bytes(pickle.dumps(MakesAFolder()))
    for name in ("c", "bare"):
        with pytest.raises(FileFormatError, match="mkdir"):
            state.torch_load(tmp_path / name)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("offset", "strides"), [(0, (5, 1)), (1, (4, 1)), (0, (-4, 1)), (-1, (4, 1))]
)
def test_a_checkpoint_cannot_point_outside_its_storage(tmp_path, offset, strides):
    class Misplaced:
        def __reduce__(self):
            rebuild, (storage, _, shape, _, *rest) = torch.tensor(VALUES).__reduce_ex__(2)
            return rebuild, (storage, offset, shape, strides, *rest)

    torch.save({"w": Misplaced()}, tmp_path / "c")
    with pytest.raises(FileFormatError):
        state.torch_load(tmp_path / "c")


FILES = {"a.txt": b"alpha" * 500, "folder/b": bytes(range(256)), "empty": b""}


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        for name, data in FILES.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.mkdir("folder")
        for at, (name, data) in enumerate(FILES.items()):
            archive.writestr(name, data, zipfile.ZIP_STORED if at else zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize(
    ("write", "extract"), [(write_tar, state.tar_extract), (write_zip, state.zip_extract)]
)
def test_archives(tmp_path, write, extract):
    write(path := tmp_path / "archive")
    for source in (path, Tensor(path.read_bytes())):
        assert {name: bytes(each.data()) for name, each in extract(source).items()} == FILES


@pytest.mark.parametrize("keep", [0, 5, 200, -20])
@pytest.mark.parametrize(
    ("write", "load"),
    [
        (
            lambda path: state.safe_save({"w": Tensor(VALUES), "x": Tensor([1] * 99)}, path),
            "safe_load",
        ),
        (lambda path: torch.save(torch.ones(99), path), "torch_load"),
        (
            lambda path: torch.save(torch.ones(99), path, _use_new_zipfile_serialization=False),
            "torch_load",
        ),
        (lambda path: (write_tar(path), os.truncate(path, 3000)), "tar_extract"),
        (write_zip, "zip_extract"),
    ],
)
def test_a_cut_file_is_named_and_left_alone(tmp_path, write, load, keep):
    write(path := tmp_path / "cut.bin")
    path.write_bytes(data := path.read_bytes()[:keep])
    with pytest.raises(FileFormatError, match=r"cannot read .*cut\.bin as .+: \w"):
        getattr(state, load)(path)
    assert path.read_bytes() == data


def test_tensor_io():
    file = state.TensorIO(Tensor(b"one\ntwo\n"))
    assert (file.readlines(), file.tell(), file.read()) == ([b"one\n", b"two\n"], 8, b"")
    assert (file.seek(-3, os.SEEK_END), file.read(99)) == (5, b"wo\n")
    with pytest.raises(ValueError, match="uint8"):
        state.TensorIO(Tensor([1.0]))


def test_a_new_file_has_the_usual_mode_and_a_pipe_is_not_replaced(tmp_path):
    (plain := tmp_path / "plain").touch()
    state.safe_save({}, tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == plain.stat().st_mode
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        state.safe_save({}, pipe)
    assert pipe.is_fifo()
