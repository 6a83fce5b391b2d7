"""The only module that calls pluggy."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pluggy

from runner_core.blame import PluginError, observed
from runner_strategies import (
    Batch,
    CacheAccess,
    CapturedGraph,
    Drafts,
    ModelInputs,
    ModelTraits,
    Phase,
    Plugin,
    Refusal,
    Sequences,
    Share,
    Verified,
)
from runner_strategies import hooks as specs


def _relay(plugins: Mapping[str, Plugin], seconds: Counter[tuple[str, str]]) -> pluggy.HookRelay:
    manager = pluggy.PluginManager(specs.PROJECT)
    for group in (specs.Decisions, specs.StartUp, specs.Lifecycle):
        manager.add_hookspecs(group)
    try:
        for name, plugin in reversed(list(plugins.items())):  # pluggy calls the latest first
            manager.register(plugin, name)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise Refusal(f"plugin '{manager.get_name(error.plugin)}' does not fit the hooks: {error}") from error
    for hook, caller in vars(manager.hook).items():
        for own in caller.get_hookimpls():
            if not (own.wrapper or own.hookwrapper):
                own.function = observed(own.plugin_name, hook, own.function, seconds)
    return manager.hook


class Hooks:
    def __init__(self, plugins: Mapping[str, Plugin]) -> None:
        self._seconds: Counter[tuple[str, str]] = Counter()
        self._hook = _relay(plugins, self._seconds)
        # Quicker to call than pluggy's subset callers, which filter their plugins each time.
        relays = {name: _relay({name: plugin}, self._seconds) for name, plugin in plugins.items()}

        def alone(hook: str) -> dict[str, pluggy.HookCaller]:
            return {name: getattr(relays[name], hook) for name, plugin in plugins.items() if hasattr(plugin, hook)}

        self._builders = alone("build_metadata")
        self._classifiers = alone("classify")
        self._splitters = list(alone("split").values())
        self._cache_splitters = list(alone("split_cache").values())

    def seconds(self) -> dict[str, dict[str, float]]:
        """By plugin and hook."""
        spent: dict[str, dict[str, float]] = {}
        for (plugin, hook), seconds in self._seconds.items():
            spent.setdefault(plugin, {})[hook] = seconds
        return spent

    def serves_attention(self, model: ModelTraits) -> str | None:
        reason: str | None = self._hook.serves_attention(model=model)
        return reason

    def decoding(self, batch: Batch) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        phases = None
        for name, classifier in self._classifiers.items():
            for opinion in map(np.asarray, classifier(batch=batch)):
                if opinion.shape != batch.rows.shape:
                    raise PluginError(
                        name, "classify", f"it gave {opinion.shape} phases for {len(batch.rows)} requests"
                    )
                phases = opinion if phases is None else np.where(phases == Phase.UNDECIDED, opinion, phases)
        return np.zeros(len(batch.rows), dtype=np.bool_) if phases is None else np.equal(phases, int(Phase.DECODE))

    def split(self, batch: Batch) -> list[Share]:
        """Each share is a part of the one before it."""
        shares: list[Share] = []
        for splitter in self._splitters:
            shares += splitter(batch=shares[-1].batch if shares else batch)
        return shares

    def split_cache(self, access: CacheAccess, interleave: int | None) -> CacheAccess:
        for splitter in self._cache_splitters:
            access = next(iter(splitter(access=access, interleave=interleave)), access)
        return access

    def build_metadata(self, plugin: str, batch: Batch, sequences: Sequences, captured: bool) -> object:
        return self._builders[plugin](batch=batch, sequences=sequences, captured=captured)

    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        self._hook.update_graph(graph=graph, inputs=inputs)

    def propose(self, verified: Verified, count: int) -> Drafts | None:
        drafts: Drafts | None = self._hook.propose(verified=verified, count=count)
        return drafts

    def request_receiving(self, request_id: str) -> None:
        self._hook.request_receiving(request_id=request_id)

    def request_added(self, request_id: str, row: int) -> None:
        self._hook.request_added(request_id=request_id, row=row)

    def request_rewound(self, request_id: str, row: int, position: int) -> None:
        self._hook.request_rewound(request_id=request_id, row=row, position=position)

    def request_preempted(self, request_id: str, row: int) -> None:
        self._hook.request_preempted(request_id=request_id, row=row)

    def request_finished(self, request_id: str, row: int | None) -> None:
        self._hook.request_finished(request_id=request_id, row=row)
