"""Kernel text and runtime code, run on the host. Nothing here is a result from a GPU."""

import subprocess
import sys
import textwrap

import pytest

import loomgrad_amd
from loomgrad.backend import DeviceError
from loomgrad_amd.target import target_for
from loomgrad_conformance.runner import assert_conforms

_PROLOGUE = """
import gc, os, numpy as np, pytest
from loomgrad import Device, Tensor, TinyJit, Variable
from loomgrad.extend import DeviceError, clear_caches, simulate
from loomgrad.plugin import host
"""
_SIMULATE = """
simulate("AMD")
stand_in = host.backend("AMD").get_plugin("simulator").stand_in
def live(kind): return sum(each == kind for each, _ in stand_in.objects.values())
"""


def run(script, simulated=True):
    """In a process of its own, since hip-python loads one library for good."""
    script = _PROLOGUE + _SIMULATE * simulated + textwrap.dedent(script)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_the_quick_suite_passes_with_waves_of_64(clang):
    assert_conforms("AMD:2", simulate=True, quick=True)


@pytest.mark.parametrize("device", ["AMD", "AMD:1"])
def test_the_matrix_units_of_waves_of_32(clang, device):
    report = assert_conforms(device, simulate=True, patterns=["/instruction", "subgroup_exchange"])
    assert len(report.having("passed")) == 3


def test_gfx90a_keeps_float16_subnormals_on_its_matrix_units(clang):
    run("""
        from loomgrad.extend import Built, collect_events
        rng = np.random.default_rng(0)
        a = (rng.integers(-9, 9, (64, 48)) * 2.0**-24).astype(np.float16)
        b = rng.integers(-9, 9, (48, 80)).astype(np.float16)
        with collect_events() as events:
            product = Tensor(a, "AMD:3").matmul(Tensor(b, "AMD:3"), dtype="float32").numpy()
        assert np.array_equal(product, a.astype(np.float32) @ b.astype(np.float32))
        (built,) = (each for each in events if isinstance(each, Built))
        assert "mfma_widened_float16(" in built.sources[0].text
    """)


def test_graphs_take_new_buffers_and_scalars_and_are_released(clang):
    run("""
        @TinyJit
        def step(x, n):
            y = (x + n).contiguous()
            for _ in range(3):
                y = (y + y.flip(0) * 2).contiguous()
            return (y * y.flip(0)).realize()
        results, graphs = [], []
        for n in range(7):
            y = (x := np.arange(9, dtype=np.int32) * n) + n
            for _ in range(3):
                y = y + y[::-1] * 2
            results.append(step(Tensor(x, device="AMD:1"), Variable("n", 0, 9).bind(n)))
            assert results[-1].tolist() == (y * y[::-1]).tolist()
            graphs.append([at for at, (kind, _) in stand_in.objects.items() if kind == "graph"])
        assert graphs[-3] == graphs[-1] and live("executable graph") == 1
        del step, results
        clear_caches()
        gc.collect()
        assert live("executable graph") == live("graph") == 0
        from rocm.bindings import hip
        assert hip.hipGetDevice()[1] == 0
    """)


def test_gpus_copy_to_each_other_and_temporaries_share_an_arena(clang):
    run("""
        y = Tensor(x := np.arange(1 << 16, dtype=np.int32), device="AMD")
        for device in ("AMD", "AMD:2", "AMD:2", "AMD", "AMD"):
            for _ in range(2):
                y, x = (y.to(device) + y.to(device).flip(0) * 2).contiguous(), x + x[::-1] * 2
        assert np.array_equal(y.numpy(), x)
        assert stand_in._read_by[0] and stand_in._read_by[2] and not live("event")
        assert max(len(block.inside) for _, block in stand_in.memory.values()) > x.nbytes
    """)


def test_a_run_is_ordered_with_another_librarys_stream(clang):
    run("""
        from rocm.bindings import hip
        from loomgrad import dtypes, ops
        from loomgrad.runtime import Buffer, compile
        x = ops.parameter(0, (3,), dtypes.float32, "AMD:1")
        square, runtime = compile(x * x, [x]), Device["AMD:1"].runtime
        buffer = Buffer.from_array("AMD:1", np.float32([1, 2, 3]))
        with runtime.context.current():
            ours, created = int(runtime.context.stream), int(hip.hipStreamCreate()[1])
        for theirs in (created, 0):
            stand_in.stream_waits.clear()
            before, host_waits = stand_in._commands[1], stand_in.host_waits
            (y,) = square.run([buffer], stream=theirs)
            assert stand_in.stream_waits == {(ours, theirs): before, (theirs, ours): before + 1}
            assert stand_in.host_waits == host_waits
            assert y.to_array((3,), np.dtype("float32")).tolist() == [1, 4, 9]

        stand_in.stream_waits.clear()
        with pytest.raises(KeyError), runtime.on_stream(created):
            raise KeyError
        assert (created, ours) in stand_in.stream_waits
        with pytest.raises(DeviceError, match="not the current device's"):
            square.run([buffer], stream=int(Device["AMD"].runtime.context.stream))
        assert not live("event") and hip.hipGetDevice()[1] == 0
    """)


def test_what_users_are_told(clang):
    run("""
        chips = [Device[f"AMD:{index}"].target for index in range(4)]
        assert [(each.arch[:7], each.subgroup_size, len(each.matrix_units)) for each in chips] == [
            ("gfx1100", 32, 2), ("gfx1201", 32, 2), ("gfx942:", 64, 3), ("gfx90a", 64, 3)
        ]
        with pytest.raises(DeviceError, match="no device AMD:4"):
            Device["AMD:4"]
        allocator = Device["AMD"].allocator
        for nbytes in (1 << 40, 1 << 70):
            with pytest.raises(MemoryError):
                allocator.allocate(nbytes)
        allocator.free(handle := allocator.allocate(8))
        with pytest.raises(DeviceError, match=r"not allocated \\(hipErrorInvalidValue\\)"):
            allocator.free(handle)
        from loomgrad.backend import Signature
        with pytest.raises(DeviceError, match="4,294,967,296 threads, but HIP allows"):
            Device["AMD"].runtime.load(b"", Signature("vast", (), (), frozenset(), 1 << 24, 256))
        if os.fork() == 0:
            with pytest.raises(DeviceError, match="forked.*'spawn'"):
                allocator.allocate(8)
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    """)


def test_missing_rocm_is_explained(clang):
    script = """
        import rocm.bindings.util.paths as paths
        paths.get_library_path = lambda name: b"libabsent.so"
        from loomgrad_amd import compiler, driver
        with pytest.raises(DeviceError, match="cannot load HIP: install ROCm.*libabsent"):
            driver.devices()
        with pytest.raises(DeviceError, match="cannot load hipRTC: install ROCm.*libabsent"):
            compiler.HIPRTCCompiler("gfx942")
        with pytest.raises(DeviceError, match="has not yet tried HIP"):
            simulate("AMD")
    """
    run(script, simulated=False)


def test_no_driver_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(loomgrad_amd, "_DRIVER", str(tmp_path / "kfd"))
    monkeypatch.setattr(loomgrad_amd, "_WSL_DRIVER", str(tmp_path / "dxg"))
    with pytest.raises(DeviceError, match="there is no AMD GPU driver"):
        loomgrad_amd.loomgrad_devices()


def test_a_mocked_wsl_driver_is_found(bindings, monkeypatch, tmp_path):
    (node := tmp_path / "dxg").touch()
    monkeypatch.setattr(loomgrad_amd, "_DRIVER", str(tmp_path / "kfd"))
    monkeypatch.setattr(loomgrad_amd, "_WSL_DRIVER", str(node))
    monkeypatch.setattr("os.environ", environment := {})
    monkeypatch.setattr("loomgrad_amd.driver.devices", lambda: [dict(environment)])
    assert loomgrad_amd.loomgrad_devices() == [{"HSA_ENABLE_DXG_DETECTION": "1"}]


def test_gfx950_has_the_units_of_gfx942():
    newer, older = (target_for(chip, 64, 8, 64 << 10) for chip in ("gfx950:xnack-", "gfx942"))
    assert newer.matrix_units == older.matrix_units != ()


@pytest.mark.parametrize(
    ("arch", "wave"),
    [("gfx1030", 32), ("gfx906", 64), ("gfx1170", 32), ("gfx1250", 32), ("gfx1100", 64)],
)
def test_other_chips_and_wave_widths_get_no_matrix_units(arch, wave):
    assert target_for(arch, wave, 8, 64 << 10).matrix_units == ()
