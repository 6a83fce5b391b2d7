"""How much of the host's memory this process may use."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from runner_strategies import DeviceMemory

MODEST_KV_BYTES = 2 << 30
MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By a hierarchy's controller: its files for the limit and the use, and the statistics of memory that can be reclaimed.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def _cgroups() -> Iterator[tuple[Path, str]]:
    """This process's cgroups, and all those above them. A container may show only the upper ones."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if "" not in (kinds := controllers.split(",")) and "memory" not in kinds:
            continue
        own, controller = Path(path.lstrip("/")), "memory" if controllers else ""
        yield from ((CGROUPS / controller / level, controller) for level in (own, *own.parents))


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and what is left of it. Other processes in the group count."""
    for folder, controller in _cgroups():
        limit_file, use_file, reclaimable = CGROUP_FILES[controller]
        if (limit := "".join(_words(folder / limit_file))).isdigit():
            words = _words(folder / "memory.stat")
            cached = sum(int(size) for name, size in zip(words[::2], words[1::2], strict=True) if name in reclaimable)
            yield int(limit), int(limit) - sum(map(int, _words(folder / use_file))) + cached


def _address_space_left(process: psutil.Process) -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. Ranks do not share these limits."""
    used = process.memory_info()
    for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield limit - taken


def host_memory(ranks: int = 1) -> DeviceMemory:
    """This rank's memory: an equal share for each of the `ranks` on this machine."""
    machine, process = psutil.virtual_memory(), psutil.Process()
    limits = [(machine.total, machine.available), *_cgroup_limits()]
    total, free = (min(sizes) // ranks for sizes in zip(*limits, strict=True))
    free = min(free, total - process.memory_info().rss, *_address_space_left(process))
    return DeviceMemory(total, max(free, 0), modest_kv=min(MODEST_KV_BYTES, total // 8))
