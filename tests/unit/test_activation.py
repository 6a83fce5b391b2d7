"""Installing this package must not change a vLLM run that worked before."""

from importlib.metadata import EntryPoint, entry_points

import pytest
import vllm.platforms

from runner_core.bridge.platforms import activation


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.delenv("RUNNER_PLATFORM")
    monkeypatch.setattr(vllm.platforms, "builtin_platform_plugins", {"cuda": lambda: None})


def test_active_where_vllm_finds_nothing():
    assert activation.platform_plugin() == activation.platform_path("cpu")


def test_silent_beside_a_builtin_platform_unless_forced(monkeypatch):
    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    assert activation.platform_plugin() is None
    monkeypatch.setenv("RUNNER_PLATFORM", "cpu")
    assert activation.platform_plugin() == activation.platform_path("cpu")


def test_silent_beside_another_vendors(monkeypatch):
    theirs = EntryPoint("vendor", "vendor:register", "vllm.platform_plugins")
    monkeypatch.setattr(activation, "entry_points", lambda group: [*entry_points(group=group), theirs])
    assert activation.platform_plugin() is None


def test_ascend_gets_our_npu_platform_unless_vllm_ascend_is_active(monkeypatch):
    monkeypatch.setattr(activation, "find_spec", lambda name: name == "torch_npu")
    assert activation.platform_plugin() == activation.platform_path("npu")
    theirs = EntryPoint("ascend", "vllm_ascend:register", "vllm.platform_plugins")
    monkeypatch.setattr(activation, "entry_points", lambda group: [*entry_points(group=group), theirs])
    monkeypatch.setenv("RUNNER_PLATFORM", "npu")
    assert activation.platform_plugin() is None
    assert "'ascend' is installed too. For runner-core, set VLLM_PLUGINS=runner_core," in activation.how_to_choose()
    monkeypatch.setenv("VLLM_PLUGINS", "runner_core,runner_core_proposers")
    assert activation.platform_plugin() == activation.platform_path("npu")
