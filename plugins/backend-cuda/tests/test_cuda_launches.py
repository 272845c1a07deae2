"""What the driver is given at symbolic sizes, with a mock in its place."""

import ctypes
import struct
from types import SimpleNamespace
from unittest import mock

import pytest
from cuda.bindings import driver as cu

from loomgrad.backend import Call, Signature, UOp, ceil_div, dtypes, scratch
from loomgrad_cuda import graph, tensor_maps
from loomgrad_cuda.function import Packer
from loomgrad_cuda.hopper.extras import Extras, TensorMap

ROWS, RATE = UOp.variable("rows", 2, 4096), UOp.variable("rate", -1, 1, dtypes.float32)
MEMORY = scratch(dtypes.bfloat16, 4096 * 64)
MAP = TensorMap(MEMORY, 32, (64, ROWS), (128,), (64, 64), (1, 1))
TILES = ceil_div(ROWS, 128)
GEMM = Signature("gemm", (MEMORY,), (ROWS,), frozenset(), 32, 1, 0, Extras((TILES,), (MAP,)), TILES)
UPDATE = Signature("update", (MEMORY,), (RATE,), frozenset())


@pytest.fixture
def encodings(monkeypatch):
    """A mock's map holds its address and its rows. Lists the rows of those encoded in full."""
    encoded = []

    def encode(dtype, rank, address, sizes, *_):
        encoded.append(int(sizes[1]))
        ctypes.memmove(
            (made := cu.CUtensorMap()).getPtr(), struct.pack("<2Q", address, encoded[-1]), 16
        )
        return cu.CUresult.CUDA_SUCCESS, made

    def replace_address(made, address):
        assert made.getPtr() % 64 == 0
        ctypes.c_uint64.from_address(made.getPtr()).value = address
        return (cu.CUresult.CUDA_SUCCESS,)

    monkeypatch.setattr(tensor_maps.cu, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(tensor_maps.cu, "cuTensorMapReplaceAddress", replace_address)
    return encoded


def test_maps_follow_sizes_and_addresses_and_are_encoded_once_for_a_size(encodings):
    packer = Packer(mock.MagicMock(), GEMM)
    for address, rows in [(1024, 300), (2048, 300), (2048, 7), (1024, 300), (4096, 7)]:
        packed, tiles = packer.pack([address], [rows]), -(-rows // 128)
        assert struct.unpack_from("<5Q", packed) == (address, rows, tiles, address + 32, rows)
        assert (len(packed), packer.groups) == (packer.nbytes, tiles)
    assert encodings == [300, 7]


@pytest.mark.usefixtures("encodings")
def test_a_graph_patches_only_the_nodes_whose_arguments_changed(monkeypatch):
    patches, bindings, context = [], mock.MagicMock(), mock.MagicMock()
    bindings.CUDA_KERNEL_NODE_PARAMS = SimpleNamespace
    bindings.cuGraphExecKernelNodeSetParams = lambda _, __, x: patches.append((x.func, x.gridDimX))
    monkeypatch.setattr(graph, "cu", bindings)
    monkeypatch.setattr(graph, "check", lambda result: result)
    gemm, update = (
        SimpleNamespace(signature=each, handle=each.name, packer=Packer(context, each))
        for each in (GEMM, UPDATE)
    )
    calls = [Call(gemm, (0,), (0,)), Call(gemm, (1,), (1,)), Call(update, (1,), (2,))]
    replayed = graph.CUDAGraph(context, calls)

    def patched(buffers, *scalars):
        patches.clear()
        replayed.replay(buffers, dict(enumerate(scalars)))
        return sorted(patches)

    assert patched({0: 1024, 1: 2048}, 300, 7, 0.0) == []
    assert patched({}, 300, 7, 0.0) == []
    assert patched({}, 600, 7, 0.0) == [("gemm", 5)]
    assert patched({}, 600, 7, -0.0) == [("update", 1)]
    assert patched({1: 4096}, 600, 7, -0.0) == [("gemm", 1), ("update", 1)]
