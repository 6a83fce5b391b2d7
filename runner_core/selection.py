"""From a profile and an engine's traits to the plugins that will run, each with the reason for it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from runner_core import registry
from runner_core.blame import blamed
from runner_core.hooks import Hooks
from runner_core.profile.reading import load_profile
from runner_core.profile.schema import Profile
from runner_graph.shapes import DEFAULT_SIZES, DEFAULT_TOKEN_SIZES, WIDE_TOKEN_SIZES, GraphPlan
from runner_strategies import (
    Attention,
    Backend,
    EngineTraits,
    GraphMode,
    Layout,
    ModelTraits,
    Packing,
    Plugin,
    Proposer,
    Ranks,
    Refusal,
)

logger = logging.getLogger(__name__)  # not under vLLM's, which our commands silence

CONTEXT_AXES = {  # the flag, and the plugin that serves it unless the profile says otherwise
    "prefill_context": ("--prefill-context-parallel-size", "pcp"),
    "decode_context": ("--decode-context-parallel-size", "dcp"),
}


@frozen
class Decision:
    role: str
    name: str
    reason: str


def choose_backend(profile: Profile, device: str = "cpu") -> tuple[str, str]:
    """Its name, and the reason."""
    if profile.backend not in (None, "auto"):
        return str(profile.backend), "named in the profile"
    if device != "cpu":
        return device, "vLLM's platform"
    try:
        registry.load("cpu", "backend")(registry.options_for("cpu", profile))
    except Refusal as error:
        logger.warning("Running on the slow reference backend: %s", error)
        return "reference", str(error)
    return "cpu", "the fastest for this machine"


class Selection:
    def __init__(
        self,
        profile: Profile,
        engine: EngineTraits,
        *,
        enforce_eager: bool = False,
        device: str = "cpu",  # the type that the platform runs on
        classes: Mapping[str, type] | None = None,  # plugins that need not be installed
        mode_reason: str = "named in the profile",  # where its graph mode comes from
    ) -> None:
        self._classes = classes or {}
        self.profile = profile
        self.engine = engine
        self.decisions: list[Decision] = []
        self.plugins: dict[str, Plugin] = {}
        self.ranks = Ranks()
        self._defaults = load_profile("default").strategies
        self.backend_name, reason = choose_backend(profile, device)
        self.backend: Backend = self._construct(self.backend_name, "backend")
        self.backend.check_engine(engine)
        self.decisions.append(Decision("backend", self.backend_name, reason))
        self.packing: Packing = profile.weights.packing or self.backend.default_packing
        self._cheap_padding = self.backend.cheap_padding and self.packing == "always"

        self._choose_classifiers()
        self.attention = self._choose_attention(engine.model)
        draft = engine.speculation.model if engine.speculation else None
        self.draft_attention = self._choose_attention(draft) if draft else None
        self._choose_context_parallel()
        self.graph_mode = self._choose_graph_mode(enforce_eager, mode_reason)
        self.graph_update = self._choose_graph_update()
        self.proposer = self._choose_proposer()
        self.hooks = Hooks(self.plugins)

    def join(self, ranks: Ranks) -> None:
        self.ranks = ranks
        for plugin in self.plugins.values():
            plugin.ranks = ranks

    def graph_plan(self, widths: Sequence[int], min_tokens: int) -> GraphPlan:
        token_sizes = WIDE_TOKEN_SIZES if self._cheap_padding else DEFAULT_TOKEN_SIZES
        return GraphPlan.make(
            self.graph_mode,
            sizes=self.profile.graph.sizes or DEFAULT_SIZES,
            token_sizes=self.profile.graph.token_sizes or token_sizes,
            widths=widths,
            max_requests=self.engine.max_requests,
            max_tokens=self.engine.max_tokens,
            min_tokens=min_tokens,
        )

    def _make(self, name: str, role: str) -> Plugin:
        if name in self.plugins:
            return self.plugins[name]
        plugin: Plugin = self._construct(name, role, self.engine, self.backend)
        return plugin

    def _construct(self, name: str, role: str, *arguments: object) -> Any:
        kind = self._classes.get(name) or registry.load(name, role)
        return blamed(name, "its constructor", kind, registry.options_for(name, self.profile, kind), *arguments)

    def _add(self, role: str, name: str, reason: str, plugin: Plugin | None = None) -> None:
        self.plugins[name] = plugin or self._make(name, role)
        self.decisions.append(Decision(role, name, reason))

    def _choose_classifiers(self) -> None:
        named = self.profile.strategies.classify
        for name in (self._defaults.classify or ()) if named is None else named:
            self._add("classify", name, "the default" if named is None else "named in the profile")

    def _choose_graph_mode(self, enforce_eager: bool, why_named: str) -> GraphMode:
        named = self.profile.graph.mode
        if enforce_eager and named not in (None, "none"):
            raise Refusal(f'--enforce-eager and graph.mode = "{named}" in the profile disagree; drop one of them')
        mode: GraphMode = "none" if enforce_eager else named or self._default_graph_mode()
        reason = why_named if named else "--enforce-eager" if enforce_eager else "the default"
        self.decisions.append(Decision("graph", mode, reason))
        return mode

    def _default_graph_mode(self) -> GraphMode:
        """Prefill is replayed where that adds next to no work. Several ranks would send each other the padding."""
        attention = [plugin for plugin in self.plugins.values() if isinstance(plugin, Attention)]
        cheap = self._cheap_padding and all(plugin.prefills_alike_in_graphs for plugin in attention)
        wanted = self.engine.layout == Layout() and not self.engine.decode_only
        return "full" if cheap and wanted else "full_decode_only"

    def _choose_attention(self, model: ModelTraits) -> str:
        named = self.profile.strategies.attention
        candidates = (self._defaults.attention or ()) if named is None else named
        for name in candidates:
            plugin = self._make(name, "attention")
            if reason := Hooks({name: plugin}).serves_attention(model):
                self._add("attention", name, reason, plugin)
                return name
        raise Refusal(f"none of strategies.attention = {list(candidates)} serves {model.architecture} ({model.name})")

    def _choose_context_parallel(self) -> None:
        named = self.profile.strategies.context_parallel
        for name in named or ():
            self._add("context_parallel", name, "named in the profile")
        for axis, (flag, default) in CONTEXT_AXES.items():
            serving = [name for name, plugin in self.plugins.items() if plugin.axis == axis]
            if getattr(self.engine.layout, axis) == 1:
                if serving:
                    raise Refusal(f"the profile's plugin '{serving[0]}' needs {flag} above 1; set it, or drop that")
            elif named is None:
                self._add("context_parallel", default, flag)
            elif len(serving) != 1:
                raise Refusal(
                    f"{flag} is above 1, so strategies.context_parallel = {list(named)} must hold exactly one "
                    f"plugin that serves it, such as '{default}'"
                )

    def _choose_graph_update(self) -> Plugin:
        named = self.profile.strategies.graph_update
        name = named or self.backend.default_graph_update
        self._add("graph_update", name, "named in the profile" if named else f"the default of {self.backend_name}")
        if self.backend.needs_host_params and not self.plugins[name].host_params and self.graph_mode != "none":
            raise Refusal(
                f"the {self.backend_name} backend's graphs need a graph update like host_params, not '{name}'"
            )
        return self.plugins[name]

    def _choose_proposer(self) -> Proposer | None:
        named, speculation = self.profile.strategies.proposer, self.engine.speculation
        if speculation is None:
            if named:
                raise Refusal(
                    f"the proposer '{named}' needs --speculative-config, so that the scheduler makes room for "
                    "drafts; runner_core.engine_args and the runner-core commands set it from the profile"
                )
            return None
        if named and named != speculation.method:
            raise Refusal(
                f"the profile's proposer '{named}' and --speculative-config's method '{speculation.method}' "
                "disagree; change one of them"
            )
        self._add("proposer", speculation.method, "named in the profile" if named else "--speculative-config")
        proposer = self.plugins[speculation.method]
        if not isinstance(proposer, Proposer):
            raise Refusal(f"plugin '{speculation.method}' must subclass runner_strategies.Proposer")
        for key, value in proposer.vllm_settings(proposer.options).items():
            if (given := speculation.settings.get(key)) != value:
                raise Refusal(
                    f"[plugins.{speculation.method}] sets {key} to {value!r} but --speculative-config has "
                    f"{given!r}; change one of them"
                )
        return proposer
