"""The limits that Linux's control groups put on this process, as in a container or a Slurm job.

The machine's own figures ignore them. Imports no torch.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")

# In versions 2 and 1: the files of the limit and of the use, and the prefix of counts that include subgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# A file is absent in the other version, and holds "max" where there is no limit.
_NO_LIMIT = (OSError, ValueError)


def memory_left() -> float:
    """Bytes until the tightest limit. Cached files count as free, since the kernel drops them first."""
    left = math.inf
    for group in _groups("memory"):
        for limit, used, prefix in _MEMORY_FILES:
            with suppress(*_NO_LIMIT):
                room = int((group / limit).read_text()) - int((group / used).read_text())
                left = min(left, max(0, room + _cached_files(group, prefix)))
    return left


def fit_threads() -> None:
    """Call before torch is imported. It starts a thread for each core, and beyond the quota they stall."""
    allowed = _cores_allowed()
    if allowed < (psutil.cpu_count(logical=False) or 0) and allowed < len(psutil.Process().cpu_affinity()):
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, int(allowed))))


def _cores_allowed() -> float:
    """The tightest quota of processor time, in cores."""
    cores = math.inf
    for group in _groups("cpu"):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with suppress(*_NO_LIMIT):
                quota, period = (int(word) for name in files for word in (group / name).read_text().split())
                if quota > 0:
                    cores = min(cores, quota / period)
    return cores


def _cached_files(group: Path, prefix: str) -> int:
    """Not the whole cache, which includes shared memory and files that exist only in memory."""
    counts = dict(line.split() for line in _lines(group / "memory.stat"))
    return sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all that it can see above it."""
    # Version 2 has one hierarchy, which names no controller.
    memberships = (line.split(":", 2) for line in _lines(_PROCESS / "cgroup"))
    own = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _lines(_PROCESS / "mountinfo"):
        _, _, _, root, folder, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            path = own.get("" if kind == "cgroup2" else controller)
            if path and path.is_relative_to(root):
                below = path.relative_to(root)
                yield from (Path(folder, part) for part in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text(errors="surrogateescape").split("\n")[:-1]
    return []
