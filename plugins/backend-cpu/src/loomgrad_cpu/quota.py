"""The CPU quota that Linux's control groups put on this process, as in a container."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """How many cores' worth of time the process may use; infinity if there is no limit."""
    try:
        return min(map(_quota_in, _cgroup_folders(process)), default=math.inf)
    except (OSError, ValueError):  # not Linux, or a sandbox with an unusual /proc
        return math.inf


def _cgroup_folders(process: Path) -> Iterator[Path]:
    """The folders of the process's cgroups and of their ancestors, whose limits apply too."""
    groups = {}
    for line in (process / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if (group := groups.get(filesystem.partition(" ")[0])) is not None:
            root, folder = map(_unescape, mount.split()[3:5])
            if group.is_relative_to(root):
                within = group.relative_to(root)
                yield from (Path(folder, each) for each in (within, *within.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _quota_in(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1
        try:
            quota, period = " ".join((folder / name).read_text() for name in names).split()
        except OSError:
            continue
        return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf
