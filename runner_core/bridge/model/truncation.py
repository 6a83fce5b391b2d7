"""Naming the tensor at which a safetensors file ends too early. The library's own error names nothing."""

import json
from pathlib import Path

from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import try_get_local_file

LENGTH_BYTES = 8


def _problem(path: Path) -> str | None:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if (data_bytes := path.stat().st_size - LENGTH_BYTES - header_bytes) < 0:
            return f"{path} is cut off within its list of tensors, or is not a safetensors file"
        try:
            header = json.loads(file.read(header_bytes))
            ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        except (AttributeError, LookupError, TypeError, ValueError):
            return f"{path} is not a safetensors file"
    cut = [name for name in sorted(ends, key=ends.__getitem__) if ends[name] > data_bytes]
    return f"{path} is cut off in the tensor {cut[0]}" if cut else None


def damage_in(model: ModelConfig) -> str | None:
    """A sentence about the first damaged file of a checkpoint that is in a folder or has been downloaded."""
    config = try_get_local_file(model.model, "config.json", model.revision)
    paths = sorted(config.parent.glob("*.safetensors")) if isinstance(config, Path) else []
    return next(filter(None, map(_problem, paths)), None)
