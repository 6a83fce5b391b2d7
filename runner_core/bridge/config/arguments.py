"""From a profile to vLLM's engine arguments."""

from typing import Any

from runner_core import registry
from runner_core.bridge.class_paths import SCHEDULER, WORKER
from runner_core.bridge.config.connectors import default_connector
from runner_core.bridge.config.gguf import refuse_gguf
from runner_core.bridge.config.given_flags import GRAPHS, graph_flags_among
from runner_core.bridge.config.third_party import register_formats_new_to_vllm
from runner_core.profile.reading import ProfileSource, load_profile
from runner_core.profile.schema import Profile
from runner_strategies import Refusal


def _is_cuda() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda())


def _speculative_config(profile: Profile, given: dict[str, Any]) -> dict[str, Any]:
    """The caller's settings stay as they are; where they contradict the profile, start-up says so."""
    name = given.get("method") or profile.strategies.proposer
    if name not in registry.installed():
        return given
    proposer = registry.load(name, "proposer")
    settings = {"method": name, **proposer.vllm_settings(registry.options_for(name, profile)), **given}
    if proposer.drafter_kind and not (given.get("use_local_argmax_reduction") or "draft_temperature_scale" in given):
        settings.setdefault("draft_sample_method", "probabilistic")  # costs us nothing, and more drafts are accepted
    return dict(proposer.with_defaults(settings))


def engine_args(profile: ProfileSource = None, **overrides: Any) -> dict[str, Any]:
    """Keyword arguments for `vllm.LLM`: the caller's own, and what the profile needs.

    `profile` is a path, a built-in name or a table, or a list of those in which later ones win. Without it, the
    variable `RUNNER_PROFILE` names the profile.
    The result holds the parsed profile, so a worker on another machine needs no file.
    It always has the keys `worker_cls` and `additional_config`. A proposer adds `speculative_config`, and a prefill or
    decode role adds `scheduler_cls` and `kv_transfer_config`. To set one of those yourself, pass it to this function.
    """
    extra = dict(overrides.get("additional_config") or {})
    if profile is not None and "runner_profile" in extra:
        raise Refusal("a profile is given twice: directly, and as runner_profile in additional_config")
    if overrides.get("worker_cls", WORKER) != WORKER:
        raise Refusal(f"worker_cls must be {WORKER} to use a profile, not {overrides['worker_cls']}")
    parsed = load_profile(extra.get("runner_profile", profile))
    if speculation := _speculative_config(parsed, overrides.get("speculative_config") or {}):
        overrides["speculative_config"] = speculation
    refuse_gguf(overrides)
    if role := parsed.disaggregation.role:
        overrides.setdefault("scheduler_cls", SCHEDULER)
        overrides["kv_transfer_config"] = overrides.get("kv_transfer_config") or default_connector(role)
    if _is_cuda():  # Our own platforms do these while vLLM builds its configuration.
        register_formats_new_to_vllm([overrides.get("quantization")])
        extra[GRAPHS] = graph_flags_among(overrides)
    return {**overrides, "worker_cls": WORKER, "additional_config": {**extra, "runner_profile": parsed.as_data()}}
