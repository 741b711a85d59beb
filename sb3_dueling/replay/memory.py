"""The memory limits of this process: those of the machine, its control groups (containers, Slurm) and ``ulimit -v``."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

PROC = Path("/proc/self")
# For each version of control groups: the file with the limit, and the key in memory.stat for what cannot be reclaimed.
_CGROUP_FILES = {"cgroup": ("memory.limit_in_bytes", "total_rss"), "cgroup2": ("memory.max", "anon")}


class Limit(NamedTuple):
    name: str
    size: int
    used: int


def check_available(resident_bytes: float, virtual_bytes: float, buffer_size: int) -> None:
    """Raise ``MemoryError`` unless the process can write ``resident_bytes`` more, and allocate ``virtual_bytes`` more."""
    process = psutil.Process().memory_info()
    process_bytes = process.rss - getattr(process, "shared", 0)
    machine = Limit("this machine's memory", psutil.virtual_memory().total, process_bytes)
    requirements = [(resident_bytes, limit) for limit in (machine, *_get_cgroup_limits(process_bytes))]
    requirements += [(virtual_bytes, limit) for limit in (machine._replace(used=0), *_get_address_space_limits(process.vms))]
    exceeded = [(required, limit) for required, limit in requirements if required > max(limit.size - limit.used, 0)]
    if exceeded:
        required, limit = min(exceeded, key=lambda requirement: requirement[1].size - requirement[1].used)
        raise MemoryError(
            f"The replay buffer needs {required / 1e9:,.2f} GB more (`buffer_size={buffer_size}`), and {limit.name} is "
            f"{limit.size / 1e9:,.2f} GB, with {limit.used / 1e9:,.2f} GB in use. Lower `buffer_size`, make the observations "
            "smaller, or set `compress_frames=True` (images) or `optimize_memory_usage=True` (large vectors)."
        )


def _get_address_space_limits(used: int) -> Iterator[Limit]:
    if sys.platform == "linux":  # other systems have no such limit, or do not enforce it
        import resource

        if (size := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield Limit("the limit on the address space (ulimit -v)", size, used)


def _get_cgroup_limits(process_bytes: int) -> Iterator[Limit]:
    for directory, version in _find_cgroups(PROC):
        limit_file, key = _CGROUP_FILES[version]
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or the value "max"
            size = int((directory / limit_file).read_text())
            used = process_bytes
            if size < 2**60:  # version 1 represents no limit by a value near 2**63
                with suppress(OSError, KeyError):  # the group's other processes count too, such as env workers
                    used = int(dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))[key])
                yield Limit(f"the limit of its container or job ({directory / limit_file})", size, used)


@cache
def _find_cgroups(proc: Path) -> list[tuple[Path, str]]:
    """The directory and version of each control group that the process is in, and of their parents."""
    try:
        memberships, mounts = ((proc / name).read_text(errors="replace").splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    paths = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    groups = []
    for line in mounts:
        mount_fields, _, filesystem_fields = (part.split() for part in line.partition(" - "))
        if (version := filesystem_fields[0]) in paths and (
            version == "cgroup2" or "memory" in filesystem_fields[-1].split(",")
        ):
            root, directory = (field.replace(r"\040", " ").replace(r"\134", "\\") for field in mount_fields[3:5])
            # In a container, what is mounted is the container's own group.
            relative_path = paths[version].relative_to(root) if paths[version].is_relative_to(root) else PurePosixPath()
            groups += [(Path(directory, parent), version) for parent in (relative_path, *relative_path.parents)]
    return groups
