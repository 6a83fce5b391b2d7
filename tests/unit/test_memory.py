import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from runner_backends.host import memory
from runner_core.memory import Needs, kv_bytes
from runner_strategies import DeviceMemory

NEEDS = Needs(weights=1000, graphs=10, activations=20, logits=30, plugin_scratch=40)


@pytest.mark.parametrize(
    ("free", "changes", "expected"),
    [
        (8000, {}, 500),  # the modest default
        (8000, {"all_requests": 300}, 300),  # no more than could ever be used
        (8000, {"one_request": 900}, 900),  # but room for the longest request
        (400, {}, 260),  # and never more than is free
        (8000, {"share": 0.5}, 3900),
        (2000, {"share": 0.5}, 1700),
        (8000, {"exact": 7777}, 7777),
    ],
)
def test_kv_size(free, changes, expected):
    options = {"one_request": 100, "all_requests": 5000, "exact": None, "share": None, **changes}
    assert kv_bytes(NEEDS, DeviceMemory(10_000, free, modest_kv=500), **options) == expected


def test_a_capped_share_is_said(caplog):
    options = {"one_request": 100, "all_requests": 5000, "exact": None, "share": 0.5}
    kv_bytes(NEEDS, DeviceMemory(10_000, 8000), **options)
    assert not caplog.text
    kv_bytes(NEEDS, DeviceMemory(10_000, 2000), **options)
    assert "--gpu-memory-utilization 0.5 is capped" in caplog.text


GIB = 1 << 30
VERSION_2 = {
    "outer/memory.max": 3 * GIB,
    "outer/memory.current": 3 * GIB,
    "outer/memory.stat": f"anon {2 * GIB}\ninactive_file {GIB // 2}\nactive_file {GIB // 4}",
    "outer/inner/memory.max": "max",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": 1 << 62,
    "memory/outer/inner/memory.limit_in_bytes": 3 * GIB,
    "memory/outer/inner/memory.usage_in_bytes": 5 * GIB // 2,
    "memory/outer/inner/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB // 4}",
}
CONTAINER = {"memory.max": 3 * GIB, "memory.current": 9 * GIB // 4}


@pytest.mark.parametrize(
    ("memberships", "files"),
    [("0::/outer/inner", VERSION_2), ("5:cpu,cpuacct:/x\n4:memory:/outer/inner", VERSION_1), ("0::/hidden", CONTAINER)],
)
def test_the_tightest_cgroup_counts(memberships, files, tmp_path, monkeypatch):
    for name, content in {**files, "memberships": memberships}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB, vms=0, data=0))
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIPS", tmp_path / "memberships")
    assert memory.host_memory() == DeviceMemory(3 * GIB, 3 * GIB // 4, modest_kv=3 * GIB // 8)


@pytest.mark.parametrize(("limit", "use"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_is_called_free_can_be_mapped_under_a_ulimit(limit, use):
    script = f"""
import psutil
from runner_backends.host.memory import host_memory
from runner_graph.pages import map_pages
psutil.Process().rlimit(psutil.{limit}, (psutil.Process().memory_info().{use} + {GIB},) * 2)
print(len(map_pages(int(0.9 * host_memory().free))))
"""
    mapped = int(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout)
    assert mapped == pytest.approx(0.9 * GIB, rel=0.05)
