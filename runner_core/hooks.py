"""The only module that calls pluggy."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import pluggy
from torch import Tensor

from runner_core.blame import PluginError, timed_hook
from runner_strategies import (
    Batch,
    CacheAccess,
    CacheFormat,
    CacheSite,
    CapturedGraph,
    Dispatcher,
    Drafts,
    ExpertSite,
    ModelInputs,
    ModelTraits,
    Phase,
    Plugin,
    Prepare,
    Refusal,
    SampledRows,
    Sequences,
    Share,
    Verified,
    Weight,
)
from runner_strategies import hooks as specs

_DECODE = int(Phase.DECODE)
_SEE_INPUTS = "split_cache", "build_metadata", "model_inputs", "update_graph"  # the first through its placements
_BEFORE_A_PASS = "classify", "split", "begin_pass", "model_inputs", "avoid_graph", "build_metadata", "update_graph"


def _relay(plugins: Mapping[str, Plugin]) -> pluggy.HookRelay:
    manager = pluggy.PluginManager(specs.PROJECT)
    for group in (specs.Decisions, specs.StartUp, specs.Lifecycle):
        manager.add_hookspecs(group)
    try:
        for name, plugin in reversed(list(plugins.items())):  # pluggy calls the latest first
            manager.register(plugin, name)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise Refusal(f"plugin '{manager.get_name(error.plugin)}' does not fit the hooks: {error}") from error
    return manager.hook


def _borrows_inputs(impl: pluggy.HookImpl) -> bool:
    """The package that defines a method answers for it, so an override does not inherit its base's promise."""
    package = sys.modules.get(impl.function.__module__.partition(".")[0])
    return getattr(package, "BORROWS_INPUTS", False) is True


def _time_all(relay: pluggy.HookRelay, seconds: Counter[tuple[str, str]]) -> None:
    for hook, caller in vars(relay).items():
        for impl in caller.get_hookimpls():
            if not (impl.wrapper or impl.hookwrapper):
                impl.function = timed_hook(impl.plugin_name, hook, impl.function, seconds)


def _direct(impl: pluggy.HookImpl) -> Callable[..., Any]:
    """Calls one implementation with the arguments that it names, without going through pluggy."""
    function, names, optional = impl.function, impl.argnames, impl.kwargnames
    if optional:
        return lambda **given: function(*map(given.get, names), **{key: given[key] for key in optional if key in given})
    return lambda **given: function(*map(given.get, names))


def _by_plugin(hook: pluggy.HookCaller, plugins: Mapping[str, Plugin]) -> dict[str, Callable[..., Any]]:
    """Each plugin's implementation, in the profile's order. Calling these directly takes half of pluggy's time."""
    found = {}
    for impl in hook.get_hookimpls():
        if impl.wrapper or impl.hookwrapper or impl.plugin_name in found:
            raise Refusal(f"plugin '{impl.plugin_name}' must implement {hook.name} once, and not as a wrapper")
        found[impl.plugin_name] = _direct(impl)
    last = {impl.plugin_name for impl in hook.get_hookimpls() if impl.trylast}
    return {name: found[name] for name in sorted(plugins, key=last.__contains__) if name in found}


def _expect(answer: Any, kind: Any, plugin: str, hook: str) -> Any:
    if not (isinstance(answer, kind) or all(hasattr(answer, name) for name in attrs.fields_dict(kind))):
        raise PluginError(plugin, hook, f"it must return {kind.__name__} or None, not {type(answer).__name__}")
    return answer


class Hooks:
    """A typed method for each hook. It checks the plugins' answers, and names the plugin in any error."""

    def __init__(self, plugins: Mapping[str, Plugin]) -> None:
        self._plugins = plugins
        self._seconds: Counter[tuple[str, str]] = Counter()
        self._hook = _relay(plugins)
        readers = [impl for name in _SEE_INPUTS for impl in getattr(self._hook, name).get_hookimpls()]
        # Whether inputs may be gathered in a graph's own buffers. A graph update that copies nothing has not agreed.
        self.borrow_inputs = all(map(_borrows_inputs, readers)) and bool(self._hook.update_graph.get_hookimpls())
        deciders = [impl for name in _BEFORE_A_PASS for impl in getattr(self._hook, name).get_hookimpls()]
        self.are_skippable = all(hasattr(impl.function, "is_skippable") for impl in deciders)  # in steady decoding
        _time_all(self._hook, self._seconds)
        self._builders = _by_plugin(self._hook.build_metadata, plugins)
        self._classifiers = _by_plugin(self._hook.classify, plugins)
        self._splitters = _by_plugin(self._hook.split, plugins)
        self._cache_splitters = _by_plugin(self._hook.split_cache, plugins)
        self._dispatchers = _by_plugin(self._hook.dispatch_experts, plugins)
        self.pass_beginners = list(_by_plugin(self._hook.begin_pass, plugins).values())  # usually none
        self.input_makers = _by_plugin(self._hook.model_inputs, plugins)  # likewise
        self.graph_avoiders = list(_by_plugin(self._hook.avoid_graph, plugins).values())
        self._logits_claims = _by_plugin(self._hook.edits_logits, plugins)
        self._logits_editors = _by_plugin(self._hook.edit_logits, plugins)
        self._updaters = list(_by_plugin(self._hook.update_graph, plugins).values())

    def seconds(self) -> dict[str, dict[str, float]]:
        """The time spent so far, by plugin and hook."""
        spent: dict[str, dict[str, float]] = {}
        for (plugin, hook), seconds in self._seconds.items():
            spent.setdefault(plugin, {})[hook] = seconds
        return spent

    def serves_attention(self, model: ModelTraits) -> str | None:
        reason: str | None = self._hook.serves_attention(model=model)
        return reason

    def serves_states(self, model: ModelTraits) -> str | None:
        reason: str | None = self._hook.serves_states(model=model)
        return reason

    def claim_layers(self, model: ModelTraits) -> set[int]:
        claimed: set[int] = set()
        layers = model.config.get("num_hidden_layers", 0)
        for name, claim in _by_plugin(self._hook.claim_layers, self._plugins).items():
            answer = claim(model=model) or ()
            if not (isinstance(answer, Collection) and all(index in range(layers) for index in answer)):
                raise PluginError(name, "claim_layers", f"it must return layer indices below {layers}, not {answer!r}")
            claimed.update(answer)
        return claimed

    def cache_format(self, site: CacheSite) -> CacheFormat | None:
        found: CacheFormat | None = self._hook.cache_format(site=site)
        return found

    def convert_table(self, weight: Weight) -> Weight | None:
        converted: Weight | None = self._hook.convert_table(weight=weight)
        return converted

    def load_weights(self, prepare: Prepare) -> None:
        self._hook.load_weights(prepare=prepare)

    def decoding(self, batch: Batch) -> list[bool]:
        """For each request, whether the first classifier with an opinion calls it decode."""
        phases = None
        for name, classifier in self._classifiers.items():
            if (answer := classifier(batch=batch)) is None:
                continue
            if (opinion := np.asarray(answer)).shape != batch.rows.shape:
                raise PluginError(name, "classify", f"it gave {opinion.shape} phases for {len(batch.rows)} requests")
            if opinion.dtype.kind not in "biufO":
                raise PluginError(name, "classify", f"phases must be numbers, not {opinion.dtype}")
            phases = opinion if phases is None else np.where(phases == Phase.UNDECIDED, opinion, phases)
        return [False] * len(batch.rows) if phases is None else [phase == _DECODE for phase in phases.tolist()]

    def split(self, batch: Batch) -> list[Share]:
        """Each share is a part of the one before it."""
        shares: list[Share] = []
        for name, splitter in self._splitters.items():
            if (share := splitter(batch=shares[-1].batch if shares else batch)) is not None:
                shares.append(_expect(share, Share, name, "split"))
        return shares

    def split_cache(self, access: CacheAccess, interleave: int | None) -> CacheAccess:
        for name, splitter in self._cache_splitters.items():
            if (wrapped := splitter(access=access, interleave=interleave)) is not None:
                access = _expect(wrapped, CacheAccess, name, "split_cache")
        return access

    def expert_slots(self, experts: int, is_draft: bool) -> int | None:
        slots: int | None = self._hook.expert_slots(experts=experts, is_draft=is_draft)
        return slots

    def dispatch_experts(self, site: ExpertSite, local: Dispatcher) -> Dispatcher:
        dispatcher = local
        for name, wrap in self._dispatchers.items():
            answer = wrap(site=site, dispatcher=dispatcher)
            if answer is None and self._plugins[name].role == "dispatch" and site.token_groups:
                raise PluginError(name, "dispatch_experts", f"the tokens of {site.name} must reach other ranks")
            if not (answer is None or callable(answer)):
                raise PluginError(name, "dispatch_experts", f"it must return a function or None, not {answer!r}")
            dispatcher = answer or dispatcher
        return dispatcher

    def model_inputs(self, **arguments: Any) -> tuple[tuple[str, Tensor], ...]:
        found: dict[str, Tensor] = {}
        for name, make in self.input_makers.items():
            answer = make(**arguments) or {}
            if not (isinstance(answer, Mapping) and all(isinstance(value, Tensor) for value in answer.values())):
                raise PluginError(name, "model_inputs", "it must return tensors by name, or None")
            if twice := found.keys() & answer.keys():
                raise PluginError(name, "model_inputs", f"an earlier plugin has given {min(twice)} already")
            found |= answer
        return tuple(found.items())

    @property
    def can_edit_logits(self) -> bool:
        return bool(self._logits_editors)

    def logits_editors(self, **request: Any) -> list[str]:
        """The plugins that will change a request's logits."""
        return [name for name, claims in self._logits_claims.items() if claims(**request)]

    def edit_logits(self, plugins: Collection[str], logits: Tensor, sampled: SampledRows) -> None:
        for name, edit in self._logits_editors.items():
            if name in plugins:
                edit(logits=logits, sampled=sampled)

    def read_out(self, batch: Batch, hidden: Tensor) -> Sequence[Tensor | None]:
        results: Sequence[Tensor | None] | None = self._hook.read_out(batch=batch, hidden=hidden)
        if results is None or len(results) != len(batch.rows):
            raise Refusal("this model does not generate, so a plugin's read_out must give a result for each request")
        return results

    def build_metadata(self, plugin: str, batch: Batch, sequences: Sequences, captured: bool) -> object:
        return self._builders[plugin](batch=batch, sequences=sequences, captured=captured)

    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        for updater in self._updaters:
            updater(graph=graph, inputs=inputs)

    def propose(self, verified: Verified, count: int) -> Drafts | None:
        drafts: Drafts | None = self._hook.propose(verified=verified, count=count)
        return drafts

    def request_receiving(self, request_id: str) -> None:
        self._hook.request_receiving(request_id=request_id)

    def request_added(self, request_id: str, row: int, prompt_len: int, cache_salt: str | None) -> None:
        self._hook.request_added(request_id=request_id, row=row, prompt_len=prompt_len, cache_salt=cache_salt)

    def request_rewound(self, request_id: str, row: int, position: int) -> None:
        self._hook.request_rewound(request_id=request_id, row=row, position=position)

    def request_preempted(self, request_id: str, row: int) -> None:
        self._hook.request_preempted(request_id=request_id, row=row)

    def request_finished(self, request_id: str, row: int | None) -> None:
        self._hook.request_finished(request_id=request_id, row=row)

    def weights_replaced(self) -> None:
        self._hook.weights_replaced()
