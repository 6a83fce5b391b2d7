"""Seeded draft checkpoints, each with a plain uncached recomputation of its drafts from transformers' layers."""

from functools import cache, lru_cache

import torch
from attrs import frozen
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_layers import MtpLayer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from runner_strategies.portable.sampling import exponential_noise
from support.checkpoints import VOCAB, edit_config, new_folder, random_model, randomize, save, tiny
from support.oracle import logits_of, reference_model


@frozen
class Pair:
    target: str
    oracle: str  # the target as transformers can load it
    proposer: str
    options: dict
    next_logits: object  # (history, drafts so far) -> the logits of the next draft

    def profile(self, tokens=3, adaptive=False, update="static_buffers", **rest):
        options = {**self.options, "tokens": tokens, "adaptive": adaptive}
        strategies = {"proposer": self.proposer, "graph_update": update}
        return {"strategies": strategies, "plugins": {self.proposer: options}, **rest}


def layer_arguments(model, hidden, rope_axes=None):
    count = hidden.shape[1]
    positions = torch.arange(count)[None]
    return {
        "attention_mask": torch.full((count, count), -torch.inf).triu(1)[None, None],
        "position_embeddings": model.model.rotary_emb(
            hidden, positions.expand(rope_axes, 1, -1) if rope_axes else positions
        ),
        "position_ids": positions,
    }


def recomputed(target, features_of, head, logits):
    """`head(embeddings, features)` runs over the whole text again for every draft."""

    @lru_cache(maxsize=1)
    def features_for(history, drafts):
        """The target's features of the history, then the head's own for each draft and for the next one."""
        model = reference_model(target).model
        if drafts:
            features = features_for(history, drafts[:-1])
        else:
            features = features_of(model(torch.tensor([history[:-1]]), output_hidden_states=True, use_cache=False))
        out = head(model.get_input_embeddings()(torch.tensor([history[1:] + drafts])), features)
        return torch.cat([features, out[:, -1:]], dim=1)

    @torch.no_grad()
    def next_logits(history, drafts):
        return logits(features_for(tuple(history), tuple(drafts))[0, -1])

    return next_logits


def _save_head(config, tensors, **changes):
    config.save_pretrained(folder := new_folder())
    edit_config(folder, **changes)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


@cache
def mtp(family, **changes):
    """The prediction layer is a third layer of the same model, which is then declared to have two."""
    longer, plain = random_model(family, num_hidden_layers=3, **changes), random_model(family, **changes)
    plain.load_state_dict(longer.state_dict(), strict=False)
    block = longer.model.layers[2]
    layer = MtpLayer(longer.config, type(block), type(block.input_layernorm), 2)
    randomize(layer, seed=1)
    layer.mtp_block = block
    oracle, target = save(plain), save(longer)
    own = {"enorm": layer.enorm, "hnorm": layer.hnorm, "eh_proj": layer.eh_proj, "shared_head.norm": layer.post_norm}
    own |= {"shared_head.head": longer.lm_head, "embed_tokens": longer.model.embed_tokens}
    tensors = load_file(f"{target}/model.safetensors")
    tensors |= {f"model.layers.2.{name}.weight": module.weight.detach().clone() for name, module in own.items()}
    save_file(tensors, f"{target}/model.safetensors")
    lists = {key: value for key in ("layer_types", "mlp_layer_types") if (value := getattr(plain.config, key, None))}
    edit_config(target, num_hidden_layers=2, num_nextn_predict_layers=1, **lists)

    def head(embeddings, features):
        embeddings[:, 0] = 0  # as vLLM's class does, and transformers' does not
        return layer(embeddings, features, cache=None, **layer_arguments(longer, features))

    next_logits = recomputed(oracle, lambda out: out.last_hidden_state, head, longer.lm_head)
    return Pair(target, oracle, "mtp", {}, next_logits)


@cache
def eagle(family="llama", bias=False, make=tiny):
    target, donor = make(family), random_model("llama", seed=2, num_hidden_layers=1)
    block, fc = donor.model.layers[0], randomize(nn.Linear(128, 64, bias=bias))
    block.input_layernorm = nn.Identity()
    tensors = fc.state_dict(prefix="fc.") | block.state_dict(prefix="layers.0.")

    def head(embeddings, features):
        return block(fc(torch.cat([embeddings, features], dim=2)), **layer_arguments(donor, features))

    next_logits = recomputed(target, lambda out: out.last_hidden_state, head, reference_model(target).lm_head)
    folder = _save_head(donor.config, tensors, architectures=["LlamaForCausalLM"])
    return Pair(target, target, "eagle", {"model": folder}, next_logits)


@cache
def eagle3(target=None):
    """The target has eight layers."""
    target, donor = target or tiny("llama", num_hidden_layers=8), random_model("llama", seed=3, num_hidden_layers=1)
    block, kept = donor.model.layers[0], torch.arange(1, VOCAB, 2)  # a reduced vocabulary
    for name, width in (("q_proj", 64), ("k_proj", 32), ("v_proj", 32)):
        setattr(block.self_attn, name, nn.Linear(128, width, bias=False))
    block.hidden_norm = LlamaRMSNorm(64)
    modules = {"fc": nn.Linear(192, 64, bias=False), "lm_head": nn.Linear(64, len(kept), bias=False)}
    own = randomize(nn.ModuleDict({"midlayer": block, "norm": LlamaRMSNorm(64), **modules}))

    def head(embeddings, features):
        both = torch.cat([block.input_layernorm(embeddings), block.hidden_norm(features)], dim=2)
        hidden = features + block.self_attn(both, **layer_arguments(donor, features))[0]
        return hidden + block.mlp(block.post_attention_layernorm(hidden))

    def features_of(out):
        return own.fc(torch.cat([out.hidden_states[layer] for layer in (2, 4, 5)], dim=2))

    def logits(hidden):
        return torch.full((VOCAB,), -torch.inf).index_copy(0, kept, own.lm_head(own.norm(hidden)))

    tensors = {**own.state_dict(), "d2t": kept - torch.arange(len(kept))}
    folder = _save_head(donor.config, tensors, architectures=["LlamaForCausalLM"], draft_vocab_size=len(kept))
    return Pair(target, target, "eagle3", {"model": folder}, recomputed(target, features_of, head, logits))


@cache
def draft_model(target="llama", draft="mistral", make=tiny):
    small = tiny(draft, seed=4, hidden_size=32)
    return Pair(
        make(target), make(target), "draft_model", {"model": small}, lambda past, new: logits_of(small, past + new)[-1]
    )


PAIRS = {
    "mtp-mla": lambda: mtp("deepseek_v3"),
    "mtp-sfa": lambda: mtp("deepseek_v32"),
    "eagle": eagle,
    "eagle-for-mla": lambda: eagle("deepseek_v3"),
    "eagle3": eagle3,
    "draft_model": draft_model,
    "gqa-drafts-for-mla": lambda: draft_model("deepseek_v3", "llama"),
}


def _record_drafts(worker):
    state = worker.runner.state
    state.drafts_made, store = [], state.store_drafts

    def spy(rows, drafts):
        for row, tokens, length in zip(rows, drafts.tokens.tolist(), drafts.lengths, strict=True):
            state.drafts_made.append((state.tokens[row, : state.computed[row] + 1].tolist(), tokens[:length]))
        store(rows, drafts)

    state.store_drafts = spy
    return state.drafts_made


def record_drafts(e):
    """A list that fills with (a request's tokens, the drafts made after them). For several ranks, see the next."""
    return e.on_ranks(_record_drafts)[0]


def recorded_drafts(e):
    """Those of all ranks, each once."""
    made = e.on_ranks(lambda worker: worker.runner.state.drafts_made)
    return list({str(entry): entry for entries in made for entry in entries}.values())


def served(name):
    """A pair and its profile, for a name in PAIRS or for a family without a drafter."""
    if name in PAIRS:
        return PAIRS[name](), PAIRS[name]().profile()
    return Pair(tiny(name), tiny(name), None, {}, None), {"strategies": {}}


@cache  # each graph mode and layout of one drafter makes the same drafts
def _remembered(next_logits, history, drafts):
    return next_logits(list(history), list(drafts)).clone()


def assert_drafts_match(pair, made, temperature=0.0, seed=0, every=1):
    assert made
    for history, drafts in made[::every]:
        for index, token in enumerate(drafts):
            logits = _remembered(pair.next_logits, tuple(history), tuple(drafts[:index]))
            if temperature:
                logits = logits / temperature - exponential_noise(seed, len(history) + index, VOCAB).log()
            assert token == logits.argmax(), f"draft {index} after {len(history)} tokens"
    made.clear()
