"""Seeded draft checkpoints, each with a plain uncached recomputation of its drafts from transformers' layers."""

from contextlib import ExitStack
from functools import cache, lru_cache, partial

import torch
from attrs import frozen
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_layers import MtpLayer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from runner_strategies.portable.sampling import exponential_noise
from support.block_heads import BlockHead
from support.checkpoints import VOCAB, edit_config, new_folder, random_model, randomize, save, tiny
from support.oracle import logits_of, reference_model
from support.quantized import rewritten

# Random drafters seldom agree with a greedy target. At a high temperature the shared noise makes them.
HOT = {"temperature": 2.0, "seed": 11}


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


def chained(target, layers, logits):
    """Each of `layers` reads the one before it, and tokens one further on. The last one makes any further drafts."""

    @torch.no_grad()
    def next_logits(history, drafts):
        model, text, length = reference_model(target).model, history + drafts, len(history) - 1
        features = out = model(torch.tensor([history[:-1]]), use_cache=False).last_hidden_state
        for index in range(len(drafts) + 1):
            depth = min(index, len(layers) - 1)
            features = out if index == depth else torch.cat([features, out[:, -1:]], dim=1)
            tokens = torch.tensor([text[depth + 1 : index + 1 + length]])
            out = layers[depth](model.get_input_embeddings()(tokens), features, length)
        return logits(out[0, -1])

    return next_logits


def _reusing_selection(length, _, __, selected):
    """A hook on transformers' indexer: positions from `length` on get the selection of the one before them."""
    last = selected[:, length - 1 : length]
    last = last.where(last < length, last.min())  # in a short text, it fills up with positions that the mask hides
    return torch.cat([selected[:, :length], last.expand(-1, selected.shape[1] - length, -1)], dim=1)


@cache
def mtp(family, layers=1, share_index=False, **changes):
    """The prediction layers are further layers of the same model, which is then declared to have two."""
    longer, plain = random_model(family, num_hidden_layers=2 + layers, **changes), random_model(family, **changes)
    plain.load_state_dict(longer.state_dict(), strict=False)
    oracle, target = save(plain), save(longer)
    tensors, heads = load_file(f"{target}/model.safetensors"), []

    def head(layer, embeddings, features, length=None):
        embeddings[:, 0] = 0  # as vLLM's class does, and transformers' does not
        with ExitStack() as stack:
            if share_index:
                indexer = layer.mtp_block.self_attn.indexer
                stack.enter_context(indexer.register_forward_hook(partial(_reusing_selection, length)))
            return layer(embeddings, features, cache=None, **layer_arguments(longer, features))

    for index, block in enumerate(longer.model.layers[2:], 2):
        layer = randomize(MtpLayer(longer.config, type(block), type(block.input_layernorm), index), seed=index - 1)
        layer.mtp_block = block
        own = {name: getattr(layer, name) for name in ("enorm", "hnorm", "eh_proj")}
        own |= {"shared_head.norm": layer.post_norm, "shared_head.head": longer.lm_head}
        own |= {"embed_tokens": longer.model.embed_tokens}
        tensors |= {f"model.layers.{index}.{name}.weight": part.weight.detach().clone() for name, part in own.items()}
        heads.append(partial(head, layer))
    save_file(tensors, f"{target}/model.safetensors")
    keys = {key: value for key in ("layer_types", "mlp_layer_types") if (value := getattr(plain.config, key, None))}
    keys |= {"index_share_for_mtp_iteration": True} if share_index else {}
    edit_config(target, num_hidden_layers=2, num_nextn_predict_layers=layers, **keys)
    if layers > 1 or share_index:
        return Pair(target, oracle, "mtp", {}, chained(oracle, heads, longer.lm_head))
    return Pair(
        target, oracle, "mtp", {}, recomputed(oracle, lambda out: out.last_hidden_state, *heads, longer.lm_head)
    )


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


@cache
def dflash(target=None, tokens=3, **settings):
    """Its drafts depend on the size of the block, so use it with the same `tokens`."""
    target, head = target or tiny("llama", num_hidden_layers=3), BlockHead(**settings)
    folder = _save_head(head.config, head.tensors(), **head.keys())
    return Pair(target, target, head.proposer, {"model": folder}, partial(head.next_logits, target, tokens))


def dspark(target=None, **settings):
    return dflash(target, **{"markov_rank": 8, "from_anchor": True, "reduced": True, **settings})


PAIRS = {
    "mtp-mla": lambda: mtp("deepseek_v3"),
    "mtp-sfa": lambda: mtp("deepseek_v32"),
    "eagle": eagle,
    "eagle-for-mla": lambda: eagle("deepseek_v3"),
    "eagle3": eagle3,
    "draft_model": draft_model,
    "gqa-drafts-for-mla": lambda: draft_model("deepseek_v3", "llama"),
    "mtp-3-layers": lambda: mtp("deepseek_v3", layers=3),
    "mtp-shared-index": lambda: mtp("deepseek_v32", share_index=True),
    "dflash": dflash,
    "dspark-for-mla": lambda: dspark(tiny("deepseek_v3", num_hidden_layers=3)),
}


def with_head(pair, change=lambda tensors: None, **config):
    options = {"model": rewritten(pair.options["model"], change, **config)}
    return Pair(pair.target, pair.oracle, pair.proposer, options, None)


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


def usual_noise(seed, position):
    return exponential_noise(seed, position, VOCAB).log()


def assert_sampled_from(logits, answer, temperature, seed, tolerance, noise=usual_noise):
    """The last rows of `logits` are those from which the answer's tokens are drawn."""
    for position, token in enumerate(answer, len(logits) + 1 - len(answer)):
        scores = logits[position - 1] / temperature - noise(seed, position)
        assert scores[token] >= scores.max() - tolerance, f"token {position}"


def assert_drafts_match(pair, made, temperature=0.0, seed=0, every=1, tolerance=0.0, noise=usual_noise):
    """`tolerance` is for 16 bits: by how much a draft's logit may fall short of the best."""
    assert made
    for history, drafts in made[::every]:
        for index, token in enumerate(drafts):
            logits = _remembered(pair.next_logits, tuple(history), tuple(drafts[:index]))
            if temperature:
                logits = logits / temperature - noise(seed, len(history) + index)
            assert logits[token] >= logits.max() - tolerance, f"draft {index} after {len(history)} tokens"
    made.clear()
