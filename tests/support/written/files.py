"""Reads a fixture's folder."""

import json
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

from safetensors.torch import load_file

from support.written import formats

CHECKPOINTS = Path(__file__).parents[2] / "fixtures" / "checkpoints"
NAMES = sorted(path.name for path in CHECKPOINTS.iterdir())


def fixture(name):
    """The folder as its writer made it."""
    assert name in NAMES
    return str(CHECKPOINTS / name)


def read_json(name, file="config.json"):
    return json.loads((CHECKPOINTS / name / file).read_text())


@cache
def stored_modules(name):
    """{a module's name: {a tensor's last name: the tensor}}."""
    modules = defaultdict(dict)
    for path in (CHECKPOINTS / name).glob("*.safetensors"):
        for key, tensor in load_file(path).items():
            module, _, last = key.rpartition(".")
            modules[module][last] = tensor
    return dict(modules)


@cache
def quantised_layers(name):
    """{a module's name: its `Layer`}."""
    modules = stored_modules(name)
    if settings := read_json(name).get("quantization_config"):
        read = getattr(formats, settings["quant_method"].replace("-", "_"))
        return {
            module: read(stored) for module, stored in modules.items() if stored.keys() & {"qweight", "weight_scale"}
        }
    description = read_json(name, "quant_model_description.json")
    kinds = {module: description.get(f"{module}.weight", "FLOAT") for module in modules}
    return {module: formats.modelslim(modules[module], kind) for module, kind in kinds.items() if kind != "FLOAT"}


def cache_rounding(name, attention):
    """One layer's roundings of `keys` and `values`, each [..., heads * size], or of its `latent`."""
    modules, found = stored_modules(name), {}
    if stored := modules.get(f"{attention}.fa_k"):
        found["latent"] = partial(formats.round_static, scale=stored["scale"].item())
    for letter, part in (("k", "keys"), ("v", "values")):
        if "kv_cache_scale" in (stored := modules.get(f"{attention}.{letter}_proj", {})):
            scale, offset = stored["kv_cache_scale"].float(), stored["kv_cache_offset"].float()
            found[part] = partial(formats.round_static, scale=scale, offset=offset)
        elif f"{letter}_scale" in (stored := modules.get(attention, {})):
            found[part] = partial(formats.round_fp8, scale=stored[f"{letter}_scale"].float())
    return found
