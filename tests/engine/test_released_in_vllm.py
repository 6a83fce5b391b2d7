"""What release 0.1 made public still works with vLLM. tests/released holds the record of it."""

import inspect
import json
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import pytest
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

import runner_core
from released import freeze
from released.install import EXAMPLE, PLUGINS, released_example
from released.surface import breaks, surface
from runner_core.bridge.scheduler.corrections import CorrectedScheduler
from support.checkpoints import tiny
from support.engines import engine, greedy
from support.oracle import assert_matches


def test_the_public_surface_is_still_accepted():
    released = json.loads((freeze.HERE / "surface.json").read_text())
    assert list(breaks(released, surface(freeze.HERE.parents[1]))) == []


def test_the_example_serves():
    model, prompts = tiny("llama"), [[*range(10, 27)] * 2, [*range(50, 53)] * 3, [9] * 5]
    with released_example():
        # vLLM loads its plugins once in a process, which may have been before the example was installed.
        for entry in distribution("runner-core").entry_points.select(group="vllm.general_plugins"):
            entry.load()()
        # The class of a scheduler that users were told to type, here in place of the one that we would choose.
        scheduler = "runner_core.bridge.corrections.AsyncCorrected"
        with engine(model, EXAMPLE / "profile.toml", scheduler_cls=scheduler, async_scheduling=True) as e:
            assert_matches(model, e.generate(prompts, greedy(24)))
            eager = e.stats["eager_steps"]
            assert_matches(model, e.generate(prompts[:1]))  # `short_tails` keeps its two uncached tokens in a graph
            stats, plugins = e.stats, e.worker.selection.plugins
            assert all(Path(inspect.getfile(type(plugins[name]))).is_relative_to(EXAMPLE) for name in PLUGINS)
    assert stats["eager_steps"] == eager
    assert min(stats["graph_replays"], stats["drafted"], stats["plugin_stats"]["metered_gqa"]["tokens_read"]) > 0
    assert set(PLUGINS) <= set(stats["plugin_seconds"])


@pytest.mark.parametrize("name", ["gqa", "mla", "sfa"])
def test_an_adapter_keeps_its_path(name):
    adapter = import_module(f"runner_plugins.{name}.vllm_adapter")
    assert adapter is import_module(f"runner_plugins.attention.{name}.vllm_adapter")
    inspect.signature(adapter.attach).bind(plugin=None, model=None, loader=None, config=None)


def test_the_schedulers_keep_their_paths():
    assert runner_core.SCHEDULER == "runner_core.bridge.scheduler.make_scheduler"
    for factory in (runner_core.SCHEDULER, "runner_core.bridge.corrections.make_scheduler"):
        inspect.signature(resolve_obj_by_qualname(factory)).bind(vllm_config=None, block_size=16)
    for name, is_async in (("Corrected", False), ("AsyncCorrected", True)):
        scheduler = resolve_obj_by_qualname(f"runner_core.bridge.corrections.{name}")
        assert issubclass(scheduler, CorrectedScheduler)
        assert issubclass(scheduler, AsyncScheduler) == is_async


@pytest.mark.parametrize("path", ["runner_core.bridge.server.ServerGuard", "runner_core.bridge.metrics.RunnerMetrics"])
def test_middleware_keeps_its_path(path):
    assert inspect.iscoroutinefunction(resolve_obj_by_qualname(path)(app=None).__call__)


@pytest.mark.parametrize("is_cuda", [False, True])
def test_engine_args_leaves_other_keywords_to_the_caller(is_cuda, monkeypatch):
    """One more key would be a duplicate keyword in `LLM(**engine_args(), that_key=...)`."""
    monkeypatch.setattr(current_platform, "is_cuda", lambda: is_cuda)
    assert set(runner_core.engine_args()) == {"worker_cls", "additional_config"}
