"""LoRA adapters that PEFT writes, and the models that it makes of them."""

import json
import re
import shutil
from copy import deepcopy
from functools import cache
from itertools import count
from unittest.mock import patch

import torch
from attrs import frozen
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from support.checkpoints import new_folder
from support.engines import greedy
from support.oracle import assert_matches, prompts, reference_model

EVERY_PROJECTION = r".*\.(self_attn|linear_attn|mlp|shared_experts?)\.\w*proj\w*"
_ids = count(1)


@frozen
class Adapter:
    folder: str
    oracle: torch.nn.Module
    id: int

    def request(self, **changes):
        return LoRARequest(**{"lora_name": f"a{self.id}", "lora_int_id": self.id, "lora_path": self.folder, **changes})


@cache
def adapter(checkpoint, seed=0, targets=EVERY_PROJECTION, r=8, **settings):
    """For a checkpoint that transformers can load, or a model."""
    base = deepcopy(reference_model(checkpoint))
    linear = (name for name, layer in base.named_modules() if isinstance(layer, torch.nn.Linear | torch.nn.Embedding))
    names = "|".join(re.escape(name) for name in linear if re.fullmatch(targets, name))
    settings = {key: dict(value) if key.endswith("pattern") else value for key, value in settings.items()}
    with patch.object(base.config, "model_type", "llama"):  # or PEFT would take an MLP's names for routed experts'
        model = get_peft_model(base, LoraConfig(r=r, lora_alpha=2 * r, target_modules=names, **settings)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if "lora_A" in name or "lora_B" in name:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.5 / tensor.shape[-1] ** 0.5)
    model.save_pretrained(folder := new_folder(), save_embedding_layers=False)
    return Adapter(str(folder), model, next(_ids))


LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16, "max_cpu_loras": 3}


def assert_mixed_batch_matches(e, model, adapters, inputs=None):
    """The bare model and each adapter get a request, in one call."""
    inputs = inputs or prompts(75, 9, 30, 1)[: len(adapters) + 1]
    outputs = e.generate(inputs, greedy(6), lora_request=[*(each.request() for each in adapters), None])
    for oracle, output in zip([*(each.oracle for each in adapters), model], outputs, strict=True):
        assert_matches(oracle, [output])


def changed(source, change=lambda tensors: None, **settings):
    shutil.copytree(source.folder, folder := new_folder(), dirs_exist_ok=True)
    change(tensors := load_file(folder / "adapter_model.safetensors"))
    save_file(tensors, folder / "adapter_model.safetensors")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return str(folder)
