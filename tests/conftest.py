import os

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # importing vLLM takes far longer than starting a tiny engine
    VLLM_LOGGING_LEVEL="ERROR",
    RUNNER_PLATFORM="cpu",
    TRITON_INTERPRET="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps Ray on 127.0.0.1
    CUDA_VISIBLE_DEVICES="",  # with the next, torch never asks CUDA's driver, after which vLLM would not fork
    PYTORCH_NVML_BASED_CUDA_CHECK="1",
)
os.environ.pop("RUNNER_PROFILE", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and OpenMP's threads do not survive a fork

import pytest
from hypothesis import settings

from runner_core.versions import installed_vllm

pytest.register_assert_rewrite("support")

from support import garbage  # noqa: E402

garbage.take_over()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# These folders' tests run first. They take longest, so the workers end together. They also fork, which is safest
# before another test has started OpenMP's threads.
FIRST = ["commands", "accelerators", "parallel"]
# The tests of these folders share no engine or server, so each can go to any worker.
INDEPENDENT = ["accelerators", "parallel"]


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook
def pytest_collection_modifyitems(items):
    """Orders the folders, and keeps each other file in one worker, so that its fixtures are made once."""
    ranks = {folder: rank for rank, folder in enumerate(FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(FIRST)))
    for item in items:
        if "kimi_linear" in item.name and installed_vllm() == "0.35":
            item.add_marker(pytest.mark.skip(reason="Kimi Linear needs vLLM 0.36"))
        if item.path.parent.name not in INDEPENDENT:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture
def schedules(request, monkeypatch):
    """See `support.marks.few_schedules_then_all`."""
    monkeypatch.setattr("runner_core.conformance.SCHEDULES", request.param)
