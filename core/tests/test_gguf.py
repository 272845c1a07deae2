"""GGUF files and GGML's formats, against the gguf library."""

import importlib

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from loomgrad import Tensor
from loomgrad.errors import FileFormatError
from loomgrad.nn.state import ggml_data_to_tensor, gguf_load

QUANTISED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
QUANTISED += ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"]
VALUES = np.random.default_rng(0).standard_normal((3, 64), np.float32)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *QUANTISED])
def test_any_bytes_decode_as_in_the_library(name):
    elements, nbytes = gguf.GGML_QUANT_SIZES[Kind[name]]
    data = np.random.default_rng(0).integers(256, size=(256, nbytes), dtype=np.uint8)
    data[:, 0] = np.arange(256)  # every exponent of MXFP4
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, Kind[name]).ravel()
    found = ggml_data_to_tensor(Tensor(data.ravel()), 256 * elements, Kind[name].value)
    np.testing.assert_array_equal(found.numpy(), expected)


def write(path, kind=Kind.Q8_0, data=None):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("words", ["né", "b"])
    writer.add_array("numbers", [1, 2, 3])
    writer.add_tensor("plain", VALUES.astype(np.float16))
    writer.add_tensor(
        "packed", gguf.quantize(VALUES, kind) if data is None else data, raw_dtype=kind
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("given", [str, Tensor, lambda path: Tensor(path.read_bytes())])
def test_load(tmp_path, given):
    metadata, tensors = gguf_load(given(write(tmp_path / "a.gguf")))
    assert metadata == {"general.architecture": "test", "words": ["né", "b"], "numbers": [1, 2, 3]}
    np.testing.assert_array_equal(tensors["plain"].numpy(), VALUES.astype(np.float16), strict=True)
    expected = gguf.dequantize(gguf.quantize(VALUES, Kind.Q8_0), Kind.Q8_0)
    np.testing.assert_array_equal(tensors["packed"].numpy(), expected, strict=True)


def test_a_file_cut_anywhere_is_named(tmp_path):
    whole = write(tmp_path / "whole.gguf").read_bytes().rstrip(b"\0")
    for size in range(1, len(whole), 7):
        (path := tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(FileFormatError, match=rf"{size}\.gguf.*cut off"):
            gguf_load(path)


def test_an_unknown_quantisation_is_named(tmp_path):
    path = write(tmp_path / "a.gguf", Kind.IQ1_S, np.zeros((2, 50), np.uint8))
    with pytest.raises(FileFormatError, match=r"packed of .*a\.gguf has type IQ1_S"):
        gguf_load(path)
    with pytest.raises(FileFormatError, match="has type 99"):
        ggml_data_to_tensor(Tensor(bytes(8)), 8, 99)


def test_too_few_bytes_are_refused():
    with pytest.raises(ValueError, match="does not hold 64 elements of Q8_0"):
        ggml_data_to_tensor(Tensor(bytes(34)), 64, Kind.Q8_0.value)


def test_the_newer_import_path():
    assert importlib.import_module("loomgrad.llm.gguf").gguf_load is gguf_load
