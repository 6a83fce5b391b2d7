"""How much of the host's memory this process may use."""

from pathlib import Path

import psutil

from runner_strategies import DeviceMemory

MODEST_KV_BYTES = 2 << 30
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> DeviceMemory:
    machine = psutil.virtual_memory()
    limits = [Path(path).read_text().strip() for path in CONTAINER_LIMITS if Path(path).exists()]
    total = min([machine.total, *(int(limit) for limit in limits if limit.isdigit())])
    free = min(machine.available, total - psutil.Process().memory_info().rss)
    return DeviceMemory(total, free, modest_kv=min(MODEST_KV_BYTES, total // 8))
