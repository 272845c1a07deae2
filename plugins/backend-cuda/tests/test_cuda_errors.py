"""What users are told, with stand-ins for the driver's calls."""

import importlib.metadata
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

import loomgrad_cuda
from loomgrad.backend import Call, DeviceError, Signature
from loomgrad.runtime.device import OpenDevice
from loomgrad_cuda import driver, graph
from loomgrad_cuda.allocator import CUDAAllocator
from loomgrad_cuda.function import Packer

OK = cu.CUresult.CUDA_SUCCESS


class StandIn:
    """A driver with one GPU. A test replaces the calls that should go differently."""

    capability = 9, 0

    def __init__(self):
        answers = {
            "cuDriverGetVersion": 13000,
            "cuDeviceGetCount": 1,
            "cuDeviceGet": 0,
            "cuDeviceGetName": b"Stand-in\0   ",
            "cuDeviceTotalMem": 8 << 30,
            "cuGetErrorString": b"the driver's words",
        }
        others = "cuInit cuDevicePrimaryCtxRetain cuCtxPushCurrent cuCtxPopCurrent cuStreamCreate"
        for name, answer in (answers | dict.fromkeys(others.split())).items():
            setattr(self, name, lambda *_, answer=answer: (OK, answer))
        self.cuDeviceGetAttribute = self._attribute
        self.CUresult, self.CUstream_flags = cu.CUresult, cu.CUstream_flags
        self.CUdevice_attribute = cu.CUdevice_attribute

    def _attribute(self, attribute, _):
        major, minor = self.capability
        values = {"MAJOR": major, "MINOR": minor, "COUNT": 7, "OPTIN": 99 << 10}
        return OK, values[attribute.name.rpartition("_")[2]]


@pytest.fixture
def stand_in(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(loomgrad_cuda.ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr("os.register_at_fork", lambda **_: None)
    monkeypatch.setattr("loomgrad_cuda.driver.cu", stand_in)
    monkeypatch.setattr("loomgrad_cuda.allocator.cu", stand_in)
    monkeypatch.setattr(driver, "_devices", driver._devices.__wrapped__)
    monkeypatch.setattr(driver, "context_of", driver.Context)
    return stand_in


def test_a_working_driver_gives_the_target(stand_in):
    device = OpenDevice("CUDA")
    assert (device.info.description, device.info.priority) == ("Stand-in, sm_90, 8 GiB", 100)
    target = device.target
    assert (target.arch, target.cores, target.local_bytes) == ("sm_90a", 7, 99 << 10)


def test_no_driver_is_found_out_without_the_bindings():
    script = """if True:
        import sys, loomgrad, loomgrad_cuda
        loomgrad_cuda._DRIVER = "libabsent.so"
        try:
            loomgrad.Device["CUDA"]
        except RuntimeError as error:
            print(error, "cuda.bindings" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "there is no NVIDIA driver (libabsent.so cannot be loaded) False\n"


@pytest.fixture
def install(stand_in, monkeypatch):
    """Mocks the versions. As in the bindings, an NVRTC that is loaded comes before the newest."""

    def mock_versions(driver_version, bindings, has_nvrtc_12):
        def files(package):
            if not has_nvrtc_12:
                raise importlib.metadata.PackageNotFoundError(package)
            return [SimpleNamespace(name="libnvrtc.so.12", locate=lambda: "wheel/nvrtc")]

        loaded = []
        stand_in.cuDriverGetVersion = lambda: (OK, driver_version)
        monkeypatch.setattr("cuda.bindings.__version__", bindings)
        monkeypatch.setattr(importlib.metadata, "files", files)
        monkeypatch.setattr(loomgrad_cuda.ctypes, "CDLL", loaded.append)
        monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 13 - ("wheel/nvrtc" in loaded), 0))
        return loaded

    return mock_versions


@pytest.mark.parametrize(
    ("versions", "cause"),
    [
        ((12020, "12.9.4", True), r"12\.2, but 12\.3"),
        ((12040, "13.0.3", True), r"12\.4, but CUDA 13.*cuda-bindings 13\.0\.3.*\[cu12\]"),
        ((12080, "12.9.4", False), r"12\.8, but CUDA 13.*NVRTC 13.*\[cu12\]"),
    ],
)
def test_an_old_driver(install, versions, cause):
    install(*versions)
    with pytest.raises(DeviceError, match=f"too old: it has CUDA {cause}"):
        OpenDevice("CUDA")


@pytest.mark.parametrize(("version", "needs_nvrtc_12"), [(12040, True), (13000, False)])
def test_the_bindings_of_cuda_12_serve_either_driver(install, version, needs_nvrtc_12):
    loaded = install(version, "12.9.4", True)
    assert OpenDevice("CUDA").target.arch == "sm_90a"
    assert ("wheel/nvrtc" in loaded) == needs_nvrtc_12


@pytest.mark.parametrize("major", [12, 13])
def test_graph_edges_keep_their_data_with_either_bindings(monkeypatch, major):
    edges, bindings = [], mock.MagicMock()

    def with_data(graph, sources, targets, data, count):
        edges.extend(data)

    if major == 12:
        bindings.cuGraphAddDependencies = lambda graph, sources, targets, count: None
        bindings.cuGraphAddDependencies_v2 = with_data
    else:
        bindings.cuGraphAddDependencies = with_data
        del bindings.cuGraphAddDependencies_v2
    monkeypatch.setattr(graph, "cu", bindings)
    monkeypatch.setattr(graph, "check", lambda result: result)
    signature = Signature("f", (), (), frozenset())
    function = SimpleNamespace(signature=signature, handle=0, packer=Packer(None, signature))
    graph.CUDAGraph(mock.MagicMock(), [Call(function, (), ())] * 3).replay({}, {})
    assert edges == [bindings.CUgraphEdgeData()] * 2


def test_events_order_our_stream_with_another(stand_in):
    calls = []
    stand_in.CUevent_flags = cu.CUevent_flags
    stand_in.cuStreamCreate = lambda _: (OK, "ours")
    stand_in.cuEventCreate = lambda _: (OK, "event")
    stand_in.cuEventRecord = lambda _, stream: calls.append(f"record on {stream}") or (OK,)
    stand_in.cuStreamWaitEvent = lambda stream, *_: calls.append(f"{stream} waits") or (OK,)
    stand_in.cuEventDestroy = lambda _: calls.append("destroy") or (OK,)
    with OpenDevice("CUDA").runtime.on_stream(7):
        assert calls == ["record on 7", "ours waits", "destroy"]
    assert calls[3:] == ["record on ours", "7 waits", "destroy"]


def test_a_driver_with_no_gpu(stand_in):
    stand_in.cuInit = lambda _: (cu.CUresult.CUDA_ERROR_NO_DEVICE,)
    with pytest.raises(DeviceError, match=r"the driver's words \(CUDA_ERROR_NO_DEVICE\)"):
        OpenDevice("CUDA")


def test_an_old_gpu_is_never_the_default(stand_in):
    stand_in.capability = 6, 1
    assert driver.devices()[0].priority is None
    with pytest.raises(DeviceError, match=r"compute capability 6\.1"):
        OpenDevice("CUDA")


def test_a_bad_index(stand_in):
    with pytest.raises(DeviceError, match="no device CUDA:1"):
        OpenDevice("CUDA:1")


def test_exhaustion_is_a_memory_error(stand_in):
    stand_in.cuMemAlloc = lambda _: (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    for nbytes in (1 << 40, 1 << 70):
        with pytest.raises(MemoryError):
            CUDAAllocator(driver.Context(0)).allocate(nbytes)


def test_use_after_fork(stand_in, monkeypatch):
    hooks = {}
    monkeypatch.setattr("os.register_at_fork", hooks.update)
    monkeypatch.setattr(driver.fork_guard, "is_forked", False)  # so that it is put back
    device = OpenDevice("CUDA")
    hooks["after_in_child"]()
    for use in (device.synchronize, lambda: OpenDevice("CUDA")):
        with pytest.raises(DeviceError, match=r"forked.*'spawn'"):
            use()
