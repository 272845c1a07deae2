"""A loader gives a result or an error that names the file, whatever the file holds."""

import gzip
import io
import pickle
import signal
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from loomgrad import Context, Tensor, fetch
from loomgrad.extend import FileFormatError
from loomgrad.nn import datasets, state

WEIGHTS = {"w": torch.arange(6.0).reshape(2, 3), "n": torch.tensor(3)}


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return file.getvalue()


def tarred(files, **fields):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        if fields:
            member = tarfile.TarInfo("last")
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member)
    return file.getvalue()


def text(value):
    return struct.pack("<Q", len(value)) + value


def gguf(keys=(), tensors=(), counts=None, version=3):
    """`keys` are names with encoded values, and `tensors` are names, shapes, types and offsets."""
    data = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    data += b"".join(text(key) + value for key, value in keys)
    for name, shape, *rest in tensors:
        data += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, *rest)
    return data + bytes(-len(data) % 32) + np.arange(24, dtype=np.float32).tobytes()


NESTED = struct.pack("<IIQ" + "IQ2h" + "IQ", 9, 9, 2, 3, 2, -1, 2, 8, 1) + text("é".encode())
FILES = {"a": b"alpha" * 9, "é" * 60: b"beta"}
SAMPLES = {
    "safetensors": (state.safe_load, safetensors.torch.save(WEIGHTS, {"note": "hi"})),
    "torch": (state.torch_load, saved(WEIGHTS)),
    "old torch": (state.torch_load, saved(WEIGHTS, _use_new_zipfile_serialization=False)),
    "tar": (state.tar_extract, tarred(FILES)),
    "zip": (state.zip_extract, zipped(FILES)),
    "gguf": (state.gguf_load, gguf([(b"k", NESTED)], [(b"w", (3, 2), 0, 0), (b"q", (32,), 8, 32)])),
}


def refusals(load, path, variants):
    """How many are refused. The others give tensors that can be read."""
    count = 0
    for data in variants:
        path.unlink(missing_ok=True)  # tensors may still read the last one
        path.write_bytes(data)
        try:
            loaded = load(path)
        except FileFormatError as error:
            assert path.name in str(error)
            count += 1
        else:
            for tensor in state.get_parameters(loaded):
                assert not tensor.device.startswith("DISK") or tensor.numpy().shape == tensor.shape
    return count


@pytest.mark.parametrize("kind", SAMPLES)
def test_fuzzed_files(tmp_path, mutants, kind):
    load, data = SAMPLES[kind]
    assert refusals(load, path := tmp_path / "poids d'été", [data]) == 0
    assert refusals(load, path, mutants(data, 300)) > 50


def test_fuzzed_pickles_behind_a_right_checksum(tmp_path, mutants):
    with zipfile.ZipFile(io.BytesIO(SAMPLES["torch"][1])) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    name = "archive/data.pkl"
    variants = (zipped(files | {name: each}, 0) for each in mutants(files[name], 300))
    assert refusals(state.torch_load, tmp_path / "model.pt", variants) > 100


@pytest.mark.parametrize("data", [zipped(FILES), gzip.compress(tarred(FILES), mtime=0)], ids=[0, 1])
def test_fuzzed_downloads(tmp_path, mutants, data):
    with Context(CACHE_DIR=tmp_path / "cache"):
        path = tmp_path / "download"
        assert refusals(lambda path: fetch(path, extract=True), path, mutants(data, 40)) > 10


def test_fuzzed_idx_files(tmp_path, mutants, monkeypatch):
    images = struct.pack(">4I", 0x803, 2, 1, 3) + b"pixels"
    labels = struct.pack(">2I", 0x801, 2) + b"\1\2"
    (tmp_path / "labels").write_bytes(labels)
    monkeypatch.setattr(
        datasets, "fetch", lambda url, **_: tmp_path / ("images" if "images" in url else "labels")
    )
    assert refusals(lambda _: datasets.mnist(), tmp_path / "images", [images]) == 0
    assert refusals(lambda _: datasets.mnist(), tmp_path / "images", mutants(images, 100)) > 50
    (tmp_path / "images").write_bytes(struct.pack(">4I", 0x803, 3, 1, 2) + b"pixels")
    with pytest.raises(FileFormatError, match="3 train images, but 2 labels"):
        datasets.mnist()


def checkpoint(pickled):
    return zipped({"model/data.pkl": b"\x80\x02" + pickled + b"."})


def safetensors_file(header):
    return text(header.encode()) + bytes(4)


def claiming_4_gigabytes():
    data = bytearray(zipped({"a": b"a"}))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 0xFFFFFFF0)
    return data


class Calls:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def repeated_calls(function, argument):
    return saved([Calls(function, argument) for _ in range(3000)])


def overlapping_zip():
    data = bytearray(zipped({"a": bytes(9000), "b": b""}, 0))
    struct.pack_into("<II", data, data.rindex(b"PK\1\2") + 20, 9000, 9000)
    return data


EXPANDED = torch.zeros(1).expand(1 << 27)
ENTRY = '{"w": {"dtype": "F32", "shape": %s, "data_offsets": [0, 4]}}'
ABSURD = {
    "header too large": (state.safe_load, struct.pack("<Q", 1 << 62) + b"{}"),
    "overflow": (state.safe_load, safetensors_file(ENTRY % ([1 << 40] * 2))),
    "recursion limit": (state.safe_load, safetensors_file(ENTRY % ("[" * 99999))),
    "claims 4,294,967,295 objects": (state.torch_load, checkpoint(b"Nr\xff\xff\xff\xff")),
    "100 deep": (state.torch_load, checkpoint(b"})" + pickle.TUPLE1 * 10**6 + b"Ns")),
    "1,048,576 items": (state.torch_load, checkpoint(b"})" + b"2\x86" * 60 + b"Ns")),
    "claims the shape": (state.torch_load, saved(torch.zeros(1).expand(1 << 40))),
    "has no len": (state.torch_load, saved(Calls(torch.Size, EXPANDED))),
    "not iterable": (state.torch_load, saved(Calls(set, EXPANDED))),
    "items for each": (state.torch_load, repeated_calls(set, list(range(3000)))),
    "copies or hashes": (state.torch_load, saved([{key: 1} for key in [(0,) * 3000] * 3000])),
    "not a plain number": (state.torch_load, saved(Calls(np.dtype, [("a", "f4")]))),
    "over 8 times": (state.torch_load, checkpoint(b"N0" * 10**6 + b"N")),
    "data/0 is damaged": (state.torch_load, SAMPLES["torch"][1].replace(b"\0\0\xa0@", bytes(4))),
    "members claim": (state.zip_extract, overlapping_zip()),
    "limit is 65,536": (state.tar_extract, tarred(FILES, pax_headers={"note": "a" * 70000})),
    "bytes of tensors": (
        state.gguf_load,
        gguf(tensors=[(b"%d" % n, (24,), 0, 0) for n in range(9)]),
    ),
    "4 bytes for 2": (state.safe_load, safetensors_file(ENTRY % [2])),
    "whole numbers": (state.safe_load, safetensors_file(ENTRY % [-1, -1])),
    "starts at 4": (state.safe_load, safetensors_file((ENTRY % [1]).replace("0, 4", "4, 8"))),
    "'a' twice": (state.safe_load, safetensors_file('{"a": 1, "a": 2}')),
    "negated view": (state.torch_load, saved(torch.ones(2)._neg_view())),
    "1,100 times": (state.zip_extract, claiming_4_gigabytes()),
    "claims -1,024 bytes": (
        state.tar_extract,
        tarred(FILES, type=b"Z", pax_headers={"size": "-1024"}),
    ),
    "header at byte 1,024": (state.tar_extract, tarred(FILES).replace(b"PaxHeader", b"PaxHeadeR")),
    "1,099,511,627,776 tensors": (state.gguf_load, gguf(counts=(1 << 40, 0))),
    "1,099,511,627,776 keys": (state.gguf_load, gguf(counts=(0, 1 << 40))),
    "16,777,216": (state.gguf_load, gguf([(b"k", struct.pack("<IIQ", 9, 8, 1 << 40))])),
    "levels": (state.gguf_load, gguf([(b"k", b"\t\0\0\0" + struct.pack("<IQ", 9, 1) * 999)])),
    "9 axes": (state.gguf_load, gguf(tensors=[(b"w", (1,) * 9, 0, 0)])),
    "cut off": (state.gguf_load, gguf(tensors=[(b"w", (1,), 0, (1 << 64) - 32)])),
    "not aligned": (state.gguf_load, gguf(tensors=[(b"w", (1,), 0, 4)])),
    "whole blocks": (state.gguf_load, gguf(tensors=[(b"w", (16, 2), 8, 0)])),
    "'w' twice": (state.gguf_load, gguf(tensors=[(b"w", (1,), 0, 0)] * 2)),
    "version 1": (state.gguf_load, gguf(version=1)),
    "big-endian": (state.gguf_load, gguf(version=3 << 24)),
}


@pytest.mark.parametrize("cause", ABSURD)
def test_absurd_claims(tmp_path, cause):
    load, data = ABSURD[cause]
    (path := tmp_path / "odd").write_bytes(data)
    with pytest.raises(FileFormatError, match=f"odd as .*{cause}"):
        load(path)


def unpacked(path, how):
    if how == "zip_extract":
        return {name: bytes(each.data()) for name, each in state.zip_extract(path).items()}
    with Context(CACHE_DIR=path.parent / "cache"):
        return {each.name: each.read_bytes() for each in fetch(path, extract=True).iterdir()}


@pytest.mark.parametrize("how", ["zip_extract", "fetch"])
@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_a_zip_member_is_held_to_its_size_and_its_checksum(tmp_path, method, how):
    files = {"empty": b"", "zeros": bytes(1 << 23)}
    (path := tmp_path / "a.zip").write_bytes(data := zipped(files, method))
    assert unpacked(path, how) == files
    for field, value in (16, 1), (24, (1 << 23) + 1), (24, 10):  # its CRC-32, and its size
        wrong = bytearray(data)
        struct.pack_into("<I", wrong, data.rindex(b"PK\1\2") + field, value)
        path.write_bytes(wrong)
        tracemalloc.start()
        try:
            with pytest.raises(FileFormatError, match=r"a\.zip"):
                unpacked(path, how)
            assert value != 10 or tracemalloc.get_traced_memory()[1] < 1 << 22
        finally:
            tracemalloc.stop()


def test_a_fetched_tar_is_whole_or_refused(tmp_path):
    files = {"a": b"alpha", "model.pt": SAMPLES["torch"][1]}
    (path := tmp_path / "a.tar").write_bytes(data := tarred(files))
    assert unpacked(path, "fetch") == files
    for wrong, cause in [
        (data.replace(b"model.pt", b"modem.pt"), "header at byte 1,024"),
        (gzip.compress(data, 0).replace(b"alpha", b"aloha"), "CRC"),
    ]:
        path.write_bytes(wrong)
        with pytest.raises(FileFormatError, match=cause):
            unpacked(path, "fetch")


def test_a_checkpoint_without_checksums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(WEIGHTS)
    finally:
        torch.serialization.set_crc32_options(True)
    assert state.torch_load(Tensor(data))["w"].tolist() == WEIGHTS["w"].tolist()


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_git_lfs_pointer_is_named(tmp_path, lfs_pointer, kind):
    (path := tmp_path / "weights").write_bytes(lfs_pointer)
    with pytest.raises(FileFormatError, match=r"weights is a Git LFS pointer.*git lfs pull"):
        SAMPLES[kind][0](path)


def test_what_the_formats_allow():
    metadata, tensors = state.gguf_load(Tensor(SAMPLES["gguf"][1]))
    assert (metadata, tensors["w"].tolist()) == ({"k": [[-1, 2], ["é"]]}, [[0, 1, 2], [3, 4, 5]])
    linked = state.tar_extract(Tensor(tarred(FILES, type=tarfile.LNKTYPE, linkname="a")))
    assert bytes(linked["last"].data()) == FILES["a"]
    for protocol in (2, 4):
        plain = [b"", ((1, 2), ()), {3: [None]}]
        assert state.torch_load(Tensor(saved(plain, pickle_protocol=protocol))) == plain


def test_an_unpacked_zip_stays_inside_its_folder(tmp_path):
    (path := tmp_path / "a.zip").write_bytes(zipped({"../../up": b"1", f"{tmp_path}/root": b"2"}))
    with Context(CACHE_DIR=tmp_path / "cache"):
        folder = fetch(path, extract=True)
    written = [*tmp_path.rglob("up"), *tmp_path.rglob("root")]
    assert [each.is_relative_to(folder) for each in written] == [True, True]


def test_a_process_killed_while_saving_leaves_the_old_file(tmp_path, run_fresh):
    state.safe_save({"w": Tensor([1.0])}, path := tmp_path / "run")
    program = f"""
        import resource, signal
        from loomgrad import Tensor, nn
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # it kills at the write that passes the limit
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        tensors = {{"w": Tensor(bytes(1 << 22)).realize()}}
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, 1 << 21))
        nn.state.safe_save(tensors, {str(path)!r})
    """
    assert run_fresh(program, check=False).returncode == -signal.SIGXFSZ
    assert state.safe_load(path)["w"].tolist() == [1.0]
