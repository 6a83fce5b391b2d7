"""Settling which format plugin reads each model, where `config.json` does not say."""

import json
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from runner_core import registry
from runner_core.bridge.config.given_flags import noted
from runner_core.bridge.config.speculation import has_draft_model
from runner_core.bridge.model.classes import temporary_registrations
from runner_core.bridge.model.formats import register_formats
from runner_core.bridge.model.truncation import damage_in
from runner_core.profile.reading import load_profile
from runner_core.profile.schema import Profile
from runner_core.profile.structure import canonical
from runner_strategies import Refusal

SETTLED = "runner_settled"  # a key of the settings, so that a second call knows them from the checkpoint's own


def _settings_in(model: ModelConfig, file: str) -> Any:
    """What the checkpoint's settings file holds, or None without one. In a folder, its name may have a suffix."""
    if not (folder := Path(model.model)).is_dir():
        exists = file_or_path_exists(model.model, file, model.revision)
        return get_hf_file_to_dict(file, model.model, model.revision) if exists else None
    paths = list(folder.glob(file)) or sorted(folder.glob(f"{Path(file).stem}_*{Path(file).suffix}"))
    if len(paths) > 1:
        raise Refusal(f"{folder} has both {paths[0].name} and {paths[1].name}; keep one")
    try:
        return json.loads(paths[0].read_bytes()) if paths else None
    except ValueError as error:
        raise Refusal(f"{paths[0]} is not valid JSON: {error}") from error


def _from_file(model: ModelConfig, own: dict[str, Any] | None) -> tuple[str, dict[str, Any]] | None:
    """The format whose settings file the checkpoint has, with those settings."""
    for file, name in registry.format_files().items():
        if (settings := _settings_in(model, file)) is None:
            continue
        if not isinstance(settings, dict):
            raise Refusal(f"the {file} of {model.model} must hold a JSON object")
        if own:
            raise Refusal(f"{model.model} has {file}, and config.json has a quantization_config too; remove that key")
        if model.quantization not in (None, name):
            raise Refusal(f"{model.model} has {file}, so it cannot be loaded with --quantization {model.quantization}")
        return name, settings
    return None


def _while_loading(model: ModelConfig, profile: Profile, is_target: bool) -> tuple[str, dict[str, Any]] | None:
    """The format into which a 16-bit checkpoint is to be quantised, with its settings."""
    flag, named = model.quantization, profile.weights.quantize
    if flag and not is_target:  # a drafter's own format goes before the profile's
        named = None
    if flag and named and canonical(flag) != named:
        raise Refusal(f'--quantization {flag} and quantize = "{named}" in the profile disagree; drop one of them')
    name = next((name for name in registry.format_names() if canonical(name) == (named or canonical(flag or ""))), None)
    if name is None:  # none is asked for, or one that is refused later
        return None
    plugin = registry.load(canonical(name), "format")
    if (settings := plugin.settings_to_quantize(registry.options_for(canonical(name), profile))) is None:
        asked = f'quantize = "{named}"' if named else f"--quantization {flag}"
        raise Refusal(f"{model.model} is not stored as {name}, and that plugin cannot quantise while loading ({asked})")
    return name, dict(settings)


def _settle(model: ModelConfig, profile: Profile, *, is_target: bool) -> None:
    own = getattr(model.hf_config, "quantization_config", None)
    if own and SETTLED in own:
        return
    found = _from_file(model, own)
    if is_target and profile.weights.quantize and (own or found):
        raise Refusal(
            f'{model.model} is quantised already; drop quantize = "{profile.weights.quantize}" from the profile'
        )
    if found := found or (None if own else _while_loading(model, profile, is_target)):
        model.quantization, settings = found
        model.hf_config.quantization_config = {**settings, "quant_method": model.quantization, SETTLED: True}


def settle_formats(config: VllmConfig) -> None:
    """Puts each model's format into its configuration, and makes the target's `quant_config` that of our plugin."""
    profile, spec = load_profile(noted(config, "runner_profile", None)), config.speculative_config
    _settle(config.model_config, profile, is_target=True)
    if spec is not None and has_draft_model(spec):
        _settle(spec.draft_model_config, profile, is_target=False)
    if config.model_config.quantization in registry.format_names():
        if damage := damage_in(config.model_config):  # a format may read the files' lists of tensors
            raise Refusal(damage)
        with temporary_registrations():
            register_formats()
            config.quant_config = VllmConfig.get_quantization_config(config.model_config, config.load_config)
