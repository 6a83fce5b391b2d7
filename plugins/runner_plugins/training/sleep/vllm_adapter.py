"""vLLM's calls for sleep mode. Its engine has paused and emptied the prefix cache before it makes them."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from runner_plugins.training.sleep import Sleep
from runner_strategies import Refusal, WorkerAccess, WorkerExtension

WEIGHTS, CACHE = "weights", "kv_cache"  # vLLM's tags


class Calls(WorkerExtension):
    def __init__(self, plugin: Sleep, worker: WorkerAccess) -> None:
        self._plugin, self._worker = plugin, worker

    def sleep(self, level: int = 1) -> None:
        problem, folder = None, self._plugin.options.folder or Path(envs.VLLM_CACHE_ROOT)
        try:
            if level == 1:
                self._plugin.save(self._worker.weight_memory(), folder)
        except OSError as error:
            problem = f"the weights could not be saved in {folder}, so they stay in memory: {error}"
        if problem := self._plugin.ranks.first_problem(problem):
            self._plugin.forget_saved()
            raise Refusal(problem)
        self.discard((WEIGHTS, CACHE))

    def discard(self, tags: Collection[str]) -> None:
        if WEIGHTS in tags:
            self._plugin.has_weights = False
            self._plugin.release(self._worker.weight_memory())
        if CACHE in tags and CACHE not in self._plugin.asleep:
            if has_kv_transfer_group():
                get_kv_transfer_group().unregister_kv_caches()
            self._plugin.release(self._worker.cache_memory())
        self._plugin.asleep.update(tags)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        waking = {tag for tag in self._plugin.asleep if tags is None or tag in tags}
        if WEIGHTS in waking:
            self._plugin.restore(self._worker.weight_memory())
        if CACHE in waking:
            for tensor in self._worker.cache_memory():
                tensor.zero_()
            if has_kv_transfer_group():
                get_kv_transfer_group().restore_kv_caches()
        self._plugin.asleep -= waking

    def lacks_weights(self) -> bool:
        return not self._plugin.has_weights

    def shutdown(self) -> None:
        self._plugin.forget_saved()


def extend_worker(plugin: Sleep, worker: WorkerAccess, **_: Any) -> WorkerExtension:
    return Calls(plugin, worker)
