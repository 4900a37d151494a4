"""The CPU time and memory that control groups leave this process, under version 1 or 2."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path, PurePosixPath


def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """In cores: the least that its own group, or any above it, allows."""
    return min(map(_quota, _groups(process, "cpu")), default=inf)


def memory_limit(process: Path = Path("/proc/self")) -> float:
    """In bytes, likewise."""
    names = "memory.max", "memory.limit_in_bytes"
    files = (group / name for group in _groups(process, "memory") for name in names)
    limits = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return min((int(limit) for limit in limits if limit != "max"), default=inf)


def _groups(process: Path, wanted: str) -> Iterator[Path]:
    try:
        memberships = (process / "cgroup").read_text().splitlines()
        mounts = (process / "mountinfo").read_text(errors="replace").splitlines()
    except FileNotFoundError:  # a kernel may be built without control groups
        return
    # Version 2 has one hierarchy, which lists no controllers.
    own = {
        controller: PurePosixPath(group)
        for _, controllers, group in (line.split(":", 2) for line in memberships)
        for controller in controllers.split(",")
    }
    for line in mounts:
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        is_version_1 = kind == "cgroup" and wanted in options.split(",")
        if group := own.get(wanted) if is_version_1 else kind == "cgroup2" and own.get(""):
            # A container mounts only its own part of the hierarchy.
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, one) for one in (below, *below.parents))


def _quota(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return inf if quota in ("max", "-1") else int(quota) / int(period)
    return inf
