"""How much of the host's memory this process may use."""

from pathlib import Path

import psutil

from runner_strategies import DeviceMemory

MODEST_KV_BYTES = 2 << 30
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory(ranks: int = 1) -> DeviceMemory:
    """An equal share for each of the `ranks` on this machine."""
    machine = psutil.virtual_memory()
    limits = [Path(path).read_text().strip() for path in CONTAINER_LIMITS if Path(path).exists()]
    total = min([machine.total, *(int(limit) for limit in limits if limit.isdigit())])
    total //= ranks
    free = min(machine.available // ranks, total - psutil.Process().memory_info().rss)
    return DeviceMemory(total, free, modest_kv=min(MODEST_KV_BYTES, total // 8))
