"""Drafters for models with recurrent layers. transformers has no MTP layers for them, so its parts make those here."""

import shutil
from copy import deepcopy
from functools import cache, partial

import torch
from attrs import evolve
from safetensors.torch import load_file, save_file
from torch import nn

from support.checkpoints import edit_config, new_folder, randomize, save
from support.drafters import Pair, chained, dflash, draft_model, eagle, eagle3, layer_arguments, recomputed
from support.hybrids import FULL, LINEAR, hybrid_model, tiny_hybrid
from support.images import tiny_vision
from support.oracle import reference_model
from support.quantized import rewritten


def _with_head(oracle, donor, own, head, **config):
    """The target gets the donor's layers and the modules in `own`, under the names of published checkpoints."""
    target = rewritten(oracle)
    tensors = load_file(f"{target}/model.safetensors") | own.state_dict(prefix="mtp.")
    for name, tensor in load_file(f"{save(donor)}/model.safetensors").items():
        if ".layers." in name:
            tensors[f"mtp.{name.partition('.')[2]}"] = tensor
    save_file(tensors, f"{target}/model.safetensors")
    edit_config(target, **config)
    next_logits = recomputed(oracle, lambda out: out.last_hidden_state, head, reference_model(oracle).lm_head)
    return Pair(target, oracle, "mtp", {}, next_logits)


@cache
def qwen_mtp(family, layers=1, **changes):
    donor = hybrid_model(family, seed=1, **changes | {"num_hidden_layers": layers, "layer_types": [FULL] * layers})
    norms = {name: type(donor.model.norm)(64) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    own = randomize(nn.ModuleDict({**norms, "fc": nn.Linear(128, 64, bias=False)}), seed=2)

    def head(embeddings, features, _=None, depth=0):
        hidden = own.fc(torch.cat([own.pre_fc_norm_embedding(embeddings), own.pre_fc_norm_hidden(features)], dim=2))
        axes = None if family == "qwen3_next" else 3  # Qwen3.5's rope has one for each direction of a video
        return own.norm(donor.model.layers[depth](hidden, **layer_arguments(donor, hidden, axes)))

    oracle, key = tiny_hybrid(family, **changes), {} if family == "qwen3_next" else {"mtp_num_hidden_layers": layers}
    pair, heads = _with_head(oracle, donor, own, head, **key), [partial(head, depth=depth) for depth in range(layers)]
    return pair if layers == 1 else evolve(pair, next_logits=chained(oracle, heads, reference_model(oracle).lm_head))


def seeing_mtp(image):
    """For the tiny Qwen3.5 that takes images, and prompts that have this one. The head reads the placeholders."""
    vision = tiny_vision("qwen3_5")
    text_model, seeing = vision.model.model.language_model, vision.oracle(image)
    block = randomize(deepcopy(text_model.layers[1]), seed=1)
    norms = {name: type(text_model.norm)(64) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    own = randomize(nn.ModuleDict({**norms, "fc": nn.Linear(128, 64, bias=False)}), seed=2)
    own["layers"] = nn.ModuleList([block])
    shutil.copytree(vision.checkpoint, target := new_folder(), dirs_exist_ok=True)
    save_file(load_file(file := target / "model.safetensors") | own.state_dict(prefix="mtp."), file)
    edit_config(target, text_config=vision.model.config.text_config.to_dict() | {"mtp_num_hidden_layers": 1})

    @torch.no_grad()
    def next_logits(history, drafts):
        text, states = torch.tensor([history + drafts]), []
        with text_model.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state)):
            seeing(text[:, : len(history) - 1], use_cache=False)
        is_image = (text == vision.model.config.image_token_id).int()
        positions = vision.model.model.get_rope_index(text, is_image, seeing.pixels["image_grid_thw"])[0]
        [features] = states
        for length in range(len(history) - 1, text.shape[1]):
            embeddings = own.pre_fc_norm_embedding(text_model.embed_tokens(text[:, 1 : length + 1]))
            hidden = own.fc(torch.cat([embeddings, own.pre_fc_norm_hidden(features)], dim=2))
            angles, mask = (
                text_model.rotary_emb(hidden, positions[..., :length]),
                torch.full((length, length), -torch.inf),
            )
            out = own.norm(block(hidden, position_embeddings=angles, attention_mask=mask.triu(1)[None, None]))
            features = torch.cat([features, out[:, -1:]], dim=1)
        return vision.model.lm_head(out[0, -1])

    return Pair(str(target), None, "mtp", {}, next_logits)


@cache
def nemotron_mtp():
    donor = hybrid_model("nemotron_h", seed=1, layers_block_type=[FULL, "moe"])
    attention, experts = donor.model.layers

    def norm():
        return type(attention.norm)(64, eps=donor.config.layer_norm_epsilon)

    first = nn.ModuleDict({"enorm": norm(), "hnorm": norm(), "eh_proj": nn.Linear(128, 64, bias=False)})
    last = nn.ModuleDict({"final_layernorm": norm()})
    own = randomize(nn.ModuleDict({"layers": nn.ModuleList([first, last])}), seed=2)

    def head(embeddings, features):
        hidden = first.eh_proj(torch.cat([first.enorm(embeddings), first.hnorm(features)], dim=2))
        mask = torch.full((hidden.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return last.final_layernorm(experts(attention(hidden, attention_mask=mask)))

    return _with_head(tiny_hybrid("nemotron_h"), donor, own, head, num_nextn_predict_layers=1)


HYBRID_PAIRS = {
    "mtp-qwen3_next": lambda: qwen_mtp("qwen3_next"),
    "mtp-qwen3_5": lambda: qwen_mtp("qwen3_5"),
    "mtp-qwen3_5_moe": lambda: qwen_mtp("qwen3_5_moe"),
    "mtp-nemotron_h": nemotron_mtp,
    "eagle-granite4": lambda: eagle("granite4", make=tiny_hybrid),
    "eagle3-qwen3_next": lambda: eagle3(tiny_hybrid("qwen3_next", num_hidden_layers=8, layer_types=(LINEAR, FULL) * 4)),
    "dflash-qwen3_5": lambda: dflash(tiny_hybrid("qwen3_5")),
    "draft_model-qwen3_5": lambda: draft_model("qwen3_5", "llama", make=tiny_hybrid),
    "draft_model-kimi_linear": lambda: draft_model("kimi_linear", "llama", make=tiny_hybrid),
}
