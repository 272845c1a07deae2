"""How many threads the pool has, and how they wait. The control groups are mocked."""

import math

import pytest

from loomgrad import Context
from loomgrad_cpu import target
from loomgrad_cpu.compiler import LLVMCompiler
from loomgrad_cpu.pool import pool_ir
from loomgrad_cpu.quota import cpu_quota

V2 = "30 25 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "31 25 0:27 {root} {folder} rw,nosuid - cgroup cgroup rw,cpu,cpuacct"


def v1_files(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "mount", "root", "files", "cores"),
    [
        ("0::/", V2, "/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", V2, "/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", V2, "/", {"a/cpu.max": "100000 50000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b", V2, "/", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "50000 100000"}, 0.5),
        ("0::/a", V2, "/", {"a/cgroup.procs": "", "b/cpu.max": "100000 100000"}, math.inf),
        ("3:cpu,cpuacct:/pod/x\n2:cpuset:/\n0::/", V1, "/pod/x", v1_files("300000"), 3),
        ("3:cpu,cpuacct:/", V1, "/", v1_files("-1"), math.inf),
        ("3:cpu,cpuacct:/elsewhere", V1, "/pod", v1_files("100000"), math.inf),
        ("nonsense", V2, "/", {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_group_and_its_ancestors(
    tmp_path, groups, mount, root, files, cores
):
    folder = tmp_path / "control groups"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    line = mount.format(root=root, folder=str(folder).replace(" ", "\\040"))
    (tmp_path / "mountinfo").write_text(f"25 1 8:1 / / rw - ext4 /dev/sda1 rw\n{line}\n")
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    assert cpu_quota(tmp_path) == cores
    assert cpu_quota(tmp_path / "another system") == math.inf


@pytest.mark.parametrize(
    ("asked", "quota", "threads"),
    [(0, 2.5, 2), (0, 0.5, 1), (0, 99, 16), (0, math.inf, 16), (5, 2, 5)],
)
def test_threads_keep_within_the_quota(monkeypatch, asked, quota, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(target, "cpu_quota", lambda: quota)
    with Context(THREADS=asked):
        assert target.thread_count.__wrapped__() == threads


@pytest.mark.parametrize(
    ("triple", "hint", "count"),
    [
        ("aarch64-linux-gnu", "isb", 3),
        ("arm64-apple-darwin", "isb", 3),
        ("x86_64-linux-gnu", "pause", 2),
    ],
)
def test_threads_pause_while_they_wait_and_arm_refetches_code(triple, hint, count):
    processor = target.Processor(triple, "generic", "+sse2" * (hint == "pause"))
    assert LLVMCompiler(processor).assembly(pool_ir(processor)).split().count(hint) >= count
