"""Refuses GGUF checkpoints with a clear message.

vLLM cannot read them. It fails before any hook of ours runs, with a misleading error about the path.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner_strategies import Refusal


def _is_gguf(model: str) -> bool:
    if not (path := Path(model)).is_dir():
        return model.partition(":")[0].lower().endswith("gguf")  # a file, or a repository such as name-GGUF:Q4_K_M
    formats = {file.suffix for file in path.iterdir()}
    return ".gguf" in formats and formats.isdisjoint({".safetensors", ".bin", ".pt"})


def refuse_gguf(arguments: Mapping[str, Any]) -> None:
    """Raises `Refusal` if the target or the draft model is GGUF. `arguments` are those of `vllm.LLM`."""
    for settings in (arguments, arguments.get("speculative_config") or {}):
        model = str(settings.get("model") or "")
        if (model and _is_gguf(model)) or "gguf" in (settings.get("quantization"), settings.get("load_format")):
            raise Refusal(f"runner-core does not support GGUF checkpoints ({model}); use the model's safetensors")
