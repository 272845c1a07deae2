"""Damaged caches, full disks, killed processes and memory that runs out."""

import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import pytest

from loomgrad import Context, Device, Tensor, dtypes
from loomgrad.extend import Compiled, OutOfMemoryError, clear_caches, collect_events
from loomgrad.nn.state import safe_load, safe_save
from loomgrad.runtime import buffer, disk_cache

needs_limits = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")

COMPUTE = """
from loomgrad import Tensor
x = Tensor([1, 2, 3])
print((x * 2).tolist(), (x + 2).tolist())
"""
ANSWER = "[2, 4, 6] [3, 4, 5]\n"
FULL_DISK = """
import resource, sys
sys.dont_write_bytecode = True  # Python would leave its own cache cut off
resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
"""


def found_in(cache):
    """Runs COMPUTE as a new process would, and says which of its kernels were on disk."""
    clear_caches()
    with Context(CACHE_DIR=cache, CACHELEVEL=1), collect_events() as events:
        x = Tensor([1, 2, 3])
        assert [(x * 2).tolist(), (x + 2).tolist()] == [[2, 4, 6], [3, 4, 5]]
    return [event.cached for event in events if isinstance(event, Compiled)]


def entries_in(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def test_eight_processes_share_a_cold_cache(run_fresh, tmp_path):
    cache, arrivals = tmp_path / "cache", tmp_path / "arrivals"
    arrivals.mkdir()
    together = f"""
import os, time, loomgrad
loomgrad.Device["CPU"].compiler
os.mkdir(os.path.join({str(arrivals)!r}, str(os.getpid())))
while len(os.listdir({str(arrivals)!r})) < 8:
    time.sleep(0.002)
"""
    with ThreadPoolExecutor(8) as threads:
        runs = threads.map(
            lambda _: run_fresh(together + COMPUTE, LOOM_CACHE_DIR=str(cache)), range(8)
        )
        assert {(done.stdout, done.stderr) for done in runs} == {(ANSWER, "")}
    assert len(entries_in(cache)) == 6  # for each, a schedule, its kernel's source and its binary
    assert found_in(cache) == [True, True]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda own, other: b"", id="empty"),
        pytest.param(lambda own, other: own[: len(own) // 2], id="cut off"),
        pytest.param(lambda own, other: own[:100] + bytes([own[100] ^ 1]) + own[101:], id="a bit"),
        pytest.param(lambda own, other: other, id="another kernel's"),
    ],
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    assert found_in(tmp_path) == [False, False]
    entries = entries_in(tmp_path)
    contents = [path.read_bytes() for path in entries]
    for path, own, other in zip(entries, contents, reversed(contents), strict=True):
        path.write_bytes(damage(own, other))
    assert found_in(tmp_path) == [False, False]
    assert found_in(tmp_path) == [True, True]


@pytest.mark.parametrize("part", ["processor", "compiler", "backend"])
def test_entries_from_elsewhere_are_not_used(tmp_path, monkeypatch, part):
    device = Device["CPU"]
    ours = {
        "processor": device.target.arch.split(" ")[1],
        "compiler": f"llvmlite {version('llvmlite')}",
        "backend": f"loomgrad-backend-cpu {version('loomgrad-backend-cpu')}",
    }[part]
    with monkeypatch.context() as patch:
        patch.setattr(device, "toolchain", device.toolchain.replace(ours, "another"))
        assert found_in(tmp_path) == [False, False]
    assert found_in(tmp_path) == [False, False]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop a test that runs as root
    assert found_in(tmp_path / "file" / "cache") == [False, False]


@needs_limits
def test_a_full_cache_is_done_without(run_fresh, tmp_path):
    done = run_fresh(FULL_DISK.format(100) + COMPUTE, LOOM_CACHE_DIR=str(tmp_path))
    assert (done.stdout, done.stderr) == (ANSWER, "")
    assert found_in(tmp_path) == [False, False]


def test_the_disk_cache_keeps_to_its_bound_and_keeps_what_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES_IN_A_FOLDER", 35_000)
    with Context(CACHE_DIR=tmp_path, CACHELEVEL=1):
        for number in range(1500):
            disk_cache.put("toolchain", str(number), bytes(10_000))
            assert disk_cache.get("toolchain", "0")
        assert disk_cache.get("toolchain", "1499")
    assert sum(path.stat().st_size for path in entries_in(tmp_path)) <= 256 * 35_000


@needs_limits
@pytest.mark.parametrize("killed", [True, False])
def test_a_checkpoint_that_stops_halfway_leaves_the_last_one(run_fresh, tmp_path, killed):
    path = tmp_path / "weights.safetensors"
    safe_save({"w": Tensor([1, 2])}, path)
    save = f"""
import signal, numpy, loomgrad
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
loomgrad.nn.state.safe_save({{"w": loomgrad.Tensor(numpy.ones(1 << 18))}}, {str(path)!r})
"""
    done = run_fresh(FULL_DISK.format(1 << 20) + save, check=False)
    if killed:
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert f"OSError: cannot save {path}" in done.stderr
        assert list(tmp_path.iterdir()) == [path]
    assert safe_load(path)["w"].tolist() == [1, 2]


@pytest.mark.parametrize("count", [1 << 48, 1 << 61])
def test_an_impossible_allocation_harms_nothing(count):
    weight = Tensor([1, 2]).realize()
    weight[0] = 5
    huge = Tensor.ones(count, dtype=dtypes.int32).contiguous()
    with pytest.raises(OutOfMemoryError, match=f"CPU is out of memory: .* {4 * count:,} bytes"):
        Tensor.realize(weight, huge)
    assert weight.tolist() == [5, 2]


@needs_limits
def test_memory_that_runs_out_can_be_used_again(run_fresh):
    done = run_fresh(
        """
        import os, resource
        from loomgrad import Tensor

        def filled(megabytes):
            return Tensor.ones(megabytes << 18).contiguous().realize()

        filled(1)
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[0]) * os.sysconf("SC_PAGE_SIZE") + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        kept = filled(60)
        try:
            filled(70)
        except MemoryError as error:
            print(error)
        del kept  # the pool has it now, in a size that does not fit
        print(filled(70)[-1].item())
        """,
        LOOM_THREADS="1",
    )
    assert done.stdout.startswith("device CPU is out of memory: cannot allocate")
    assert done.stdout.endswith("\n1.0\n")


def test_the_pool_holds_little_more_than_was_ever_in_use(monkeypatch):
    monkeypatch.setattr(buffer, "_ALWAYS_CACHED", 0)
    gc.collect()
    sizes = range(10_000, 1_000_000, 10_000)
    for size in sizes:
        Tensor(np.zeros(size, np.uint8), "CPU:63").realize()
        assert buffer.pool_of("CPU:63")._held <= 2.2 * size + 10_000
