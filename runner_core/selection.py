"""From a profile and an engine's traits to the plugins that will run, each with the reason for it."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import evolve, frozen

from runner_core import registry
from runner_core.blame import blamed
from runner_core.hooks import Hooks
from runner_core.layer_owners import LayerOwners
from runner_core.profile.reading import load_profile
from runner_core.profile.schema import Profile
from runner_core.profile.structure import canonical
from runner_core.providers import installed_providers, provider_of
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

RECURRENT_LAYERS = "recurrent_layers"  # the feature
ALL2ALL_BACKEND = "all2all_backend="  # how the features of that flag begin
CONTEXT_AXES = {  # the flag, and the plugin that serves it unless the profile says otherwise
    "prefill_context": ("--prefill-context-parallel-size", "pcp"),
    "decode_context": ("--decode-context-parallel-size", "dcp"),
}


@frozen
class Decision:
    """One row of what `runner-core explain` prints."""

    role: str
    name: str
    reason: str


def choose_backend(profile: Profile, platform_backend: str = "cpu") -> tuple[str, str]:
    """The backend's name, and the reason for it."""
    if profile.backend not in (None, "auto"):
        return str(profile.backend), "named in the profile"
    if platform_backend != "cpu":
        return platform_backend, "vLLM's platform"
    try:
        registry.load("cpu", "backend")(registry.options_for("cpu", profile))
    except Refusal as error:
        logger.warning("Running on the slow reference backend: %s", error)
        return "reference", str(error)
    return "cpu", "the fastest for this machine"


class Selection:
    """The backend and plugins of one engine, constructed and ready for their hooks."""

    def __init__(
        self,
        profile: Profile,
        engine: EngineTraits,
        *,
        enforce_eager: bool = False,
        platform_backend: str = "cpu",  # the backend for vLLM's platform
        classes: Mapping[str, type] | None = None,  # plugins that need not be installed
        mode_reason: str = "named in the profile",  # where its graph mode comes from
    ) -> None:
        self._classes = classes or {}
        self.profile = profile
        self.engine = evolve(engine, verifies_graphs=bool(profile.graph.verify))
        self.decisions: list[Decision] = []
        self.plugins: dict[str, Plugin] = {}
        self.ranks = Ranks()
        self._defaults = load_profile("default").strategies
        self.backend_name, reason = choose_backend(profile, platform_backend)
        self.backend: Backend = self._construct(self.backend_name, "backend")
        self.backend.check_engine(engine)
        self.decisions.append(Decision("backend", self.backend_name, reason))
        self.packing: Packing = profile.weights.packing or self.backend.default_packing
        self._cheap_padding = self.backend.cheap_padding and self.packing == "always"

        self._providers = self._find_providers()
        self._choose_classifiers()
        self.attention = self._choose_states(self._choose_attention(engine.model))
        draft = engine.speculation.model if engine.speculation else None
        self.draft_attention = self._choose_attention(draft) if draft else None
        self._choose_context_parallel()
        self._choose_dispatch(engine.model, draft)
        self.graph_mode = self._choose_graph_mode(enforce_eager, mode_reason)
        if self.graph_mode != "none":
            self.backend.check_graphs()
        self.graph_update = self._choose_graph_update()
        self.proposer = self._choose_proposer()
        self._choose_formats(engine.model, draft)
        self._choose_features()
        self._refuse_split_recurrence()
        self.hooks = Hooks(self.plugins)
        self.failed_requests: dict[str, str] = {}  # the causes that plugins have given, by request id
        for plugin in self.plugins.values():
            plugin.failed_requests = self.failed_requests

    def join(self, ranks: Ranks) -> None:
        self.ranks = ranks
        for plugin in self.plugins.values():
            plugin.ranks = ranks

    def graph_plan(self, widths: Sequence[int], min_tokens: int, *, eager: bool = False) -> GraphPlan:
        token_sizes = WIDE_TOKEN_SIZES if self._cheap_padding else DEFAULT_TOKEN_SIZES
        return GraphPlan.make(
            "none" if eager else self.graph_mode,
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

    def _class(self, name: str, role: str | None = None) -> Any:
        return self._classes.get(name) or registry.load(name, role)

    def _construct(self, name: str, role: str, *arguments: object) -> Any:
        kind = self._class(name, role)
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
        """Whole graphs take prefill only where padding is cheap. With several ranks it is not, as it is sent too."""
        if self.engine.decode_only:
            return "full_decode_only"
        attention = [plugin for plugin in self.plugins.values() if isinstance(plugin, Attention)]
        cheap = self._cheap_padding and all(plugin.prefills_alike_in_graphs for plugin in attention)
        return "full" if cheap and self.engine.layout == Layout() else self.backend.default_graph_mode

    def _find_providers(self) -> dict[str, str]:
        """The plugins that the engine's features need, each with one such feature."""
        in_use = self.backend_name, self.engine.speculation.method if self.engine.speculation else None
        found = {provider_of(feature, self.profile, in_use, self._classes): feature for feature in self.engine.features}
        return {name: feature for name, feature in found.items() if name is not None}

    def _providers_in(self, role: str) -> list[str]:
        return [name for name in self._providers if self._class(name).role == role]

    @cached_property
    def _attention_plugins(self) -> Sequence[str]:
        """The profile's, or else the defaults after any others that provide what the engine needs."""
        if (named := self.profile.strategies.attention) is not None:
            return named
        defaults, providers = self._defaults.attention or (), self._providers_in("attention")
        if RECURRENT_LAYERS in self.engine.features:  # a plugin that someone installed for these goes ahead of ours
            providers += [
                n for n in installed_providers(RECURRENT_LAYERS, self.profile) if self._class(n).role == "attention"
            ]
        return [*dict.fromkeys(name for name in providers if name not in defaults), *defaults]

    def _choose_states(self, owners: LayerOwners) -> LayerOwners:
        if RECURRENT_LAYERS not in self.engine.features or any(
            self.plugins[n].supports(RECURRENT_LAYERS) for n in owners.names
        ):
            return owners
        for name in self._attention_plugins:
            plugin = self._make(name, "attention")
            if reason := Hooks({name: plugin}).serves_states(self.engine.model):
                self._add("attention", name, reason, plugin)
                return evolve(owners, states=name)
        return owners

    def _choose_attention(self, model: ModelTraits) -> LayerOwners:
        candidates = self._attention_plugins
        claims = self._claims(model, candidates)
        if claims and len(claims) == model.config.get("num_hidden_layers"):
            return LayerOwners(claims, None)
        for name in candidates:
            plugin = self._make(name, "attention")
            if reason := Hooks({name: plugin}).serves_attention(model):
                self._add("attention", name, reason, plugin)
                return LayerOwners(claims, name)
        raise Refusal(f"none of strategies.attention = {list(candidates)} serves {model.architecture} ({model.name})")

    def _claims(self, model: ModelTraits, candidates: Sequence[str]) -> dict[int, str]:
        claims: dict[int, str] = {}
        for name in candidates:
            if not hasattr(self._class(name, "attention"), "claim_layers"):
                continue
            plugin = self._make(name, "attention")
            if won := sorted(Hooks({name: plugin}).claim_layers(model) - claims.keys()):
                self._add("attention", name, f"it claims layers {', '.join(map(str, won))}", plugin)
                claims |= dict.fromkeys(won, name)
        return claims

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

    def _choose_dispatch(self, *models: ModelTraits | None) -> None:
        named, layout = self.profile.strategies.dispatch, self.engine.layout
        flag = next((feature for feature in self.engine.features if feature.startswith(ALL2ALL_BACKEND)), None)
        if flag:
            # A backend that supports the flag does so through `device_all_to_all`.
            name = next(iter(self._providers_in("dispatch")), "all_to_all")
            if named not in (None, name) and not self._class(str(named)).supports(flag):
                raise Refusal(f"the profile's dispatch '{named}' and {flag} disagree; drop one of them")
            self._add("dispatch", named or name, "--all2all-backend")
        elif named:
            self._add("dispatch", named, "named in the profile")
        elif any(model and model.has_experts for model in models) and evolve(layout, pipeline=1) != Layout():
            self._add("dispatch", "all_gather", "the default")

    def _refuse_split_recurrence(self) -> None:
        splitters = [name for name, plugin in self.plugins.items() if hasattr(plugin, "split")]
        if splitters and self.attention.states:
            raise Refusal(
                f"'{splitters[0]}' divides a request's tokens, but the recurrent layers of "
                f"{self.engine.model.architecture} ('{self.attention.states}') must read them in order"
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

    def _choose_formats(self, *models: ModelTraits | None) -> None:
        for method in dict.fromkeys(model.quant_method for model in models if model and model.quant_method):
            self._add("format", canonical(method), "the checkpoint's quant_method")

    def _choose_features(self) -> None:
        """The profile's come first and the defaults last, since the first plugin to convert a layer wins."""
        needed = {name: f"it supports {self._providers[name]}" for name in self._providers_in("feature")}
        for name, reason in (
            *((name, "named in the profile") for name in self.profile.strategies.features or ()),
            *needed.items(),
            *((name, "the default") for name in self._defaults.features or ()),
        ):
            if name not in self.plugins:
                self._add("feature", name, reason)
        for feature in self.engine.features:
            if not any(component.supports(feature) for component in (self.backend, *self.plugins.values())):
                raise Refusal(f"none of the plugins that serve {self.engine.model.architecture} supports {feature}")
