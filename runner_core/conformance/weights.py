"""The toy models' seeded weights."""

from functools import cache

import torch
from attrs import frozen
from torch import Tensor

from runner_core.conformance.cases import Family
from runner_strategies import HeadSite, IndexerSite, LatentSite, LatentSizes, ModelTraits, Norm, Rotary, Scoring, Weight

VOCABULARY, WIDTH, INNER = 61, 32, 16
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 8
LATENT = LatentSizes(heads=HEADS, rank=32, plain=4, rope=4, value=4)
QUERY_RANK, INDEX_HEADS, INDEX_SIZE, SELECTED = 16, 16, 8, 6
EXPERTS, CHOSEN_EXPERTS = 4, 2


@frozen(eq=False, kw_only=True)
class Block:
    """Attention, then a mixture of experts."""

    attention_norm: Norm
    site: HeadSite | LatentSite
    query_key_value: Weight  # for a HeadSite
    rotary: Rotary  # for a HeadSite
    output: Weight
    expert_norm: Norm
    router: Weight
    gate_up: Weight
    down: Weight


@frozen(eq=False, kw_only=True)
class Checkpoint:
    traits: ModelTraits
    max_len: int
    embedding: Weight
    join: Weight  # a draft head's, from its two inputs
    blocks: tuple[Block, ...]
    norm: Norm
    head: Weight


def _traits(name: str, family: Family) -> ModelTraits:
    config = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "num_nextn_predict_layers": 1}
    if family != "gqa":
        config |= {"kv_lora_rank": LATENT.rank, "q_lora_rank": QUERY_RANK, "v_head_dim": LATENT.value}
        config |= {"qk_nope_head_dim": LATENT.plain, "qk_rope_head_dim": LATENT.rope}
    if family == "sfa":
        config |= {"index_topk": SELECTED, "index_n_heads": INDEX_HEADS, "index_head_dim": INDEX_SIZE}
    return ModelTraits(
        name=name, architecture="Toy", dtype=torch.float32, vocab_size=VOCABULARY, hidden_size=WIDTH, config=config
    )


@cache
def checkpoint(name: str, family: Family, layers: int, max_len: int) -> Checkpoint:
    generator = torch.Generator().manual_seed(layers)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def weight(outputs: int, inputs: int, matrices: int = 1) -> Weight:
        return Weight(noise(matrices, outputs, inputs) * 1.5 / inputs**0.5)  # large enough for sharp attention

    def norm(size: int) -> Norm:
        return Norm(1 + noise(size) / 5, 1e-6)

    def rotary(size: int, interleaved: bool) -> Rotary:
        angles = torch.arange(max_len)[:, None] * 100 ** -torch.linspace(0, 1, size // 2)
        return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), interleaved)

    def site(cache_name: str) -> HeadSite | LatentSite:
        if family == "gqa":
            return HeadSite(cache_name, HEAD_SIZE, HEAD_SIZE, Scoring(scale=0.4))
        indexer = IndexerSite(
            name=f"{cache_name}.index",
            query=weight(INDEX_HEADS * INDEX_SIZE, QUERY_RANK),
            key_and_gains=weight(INDEX_SIZE + INDEX_HEADS, WIDTH),
            key_norm=Norm(1 + noise(INDEX_SIZE) / 5, 1e-6, noise(INDEX_SIZE) / 5, centred=True),
            rotary=rotary(LATENT.rope, False),
        )
        return LatentSite(
            name=cache_name,
            sizes=LATENT,
            dtype=torch.float32,
            scale=0.4,
            down=weight(QUERY_RANK + LATENT.rank + LATENT.rope, WIDTH),
            query_norm=norm(QUERY_RANK),
            query_up=weight(HEADS * (LATENT.plain + LATENT.rope), QUERY_RANK),
            latent_norm=norm(LATENT.rank),
            latent_up=weight(HEADS * (LATENT.plain + LATENT.value), LATENT.rank),
            rotary=rotary(LATENT.rope, True),
            indexer=indexer if family == "sfa" else None,
        )

    def block(index: int) -> Block:
        return Block(
            attention_norm=norm(WIDTH),
            site=site(f"{name}.{index}"),
            query_key_value=weight((HEADS + 2 * KV_HEADS) * HEAD_SIZE, WIDTH),
            rotary=rotary(HEAD_SIZE, False),
            output=weight(WIDTH, HEADS * (HEAD_SIZE if family == "gqa" else LATENT.value)),
            expert_norm=norm(WIDTH),
            router=weight(EXPERTS, WIDTH),
            gate_up=weight(2 * INNER, WIDTH, EXPERTS),
            down=weight(WIDTH, INNER, EXPERTS),
        )

    return Checkpoint(
        traits=_traits(name, family),
        max_len=max_len,
        embedding=Weight(noise(1, VOCABULARY, WIDTH)),
        join=weight(WIDTH, 2 * WIDTH),
        blocks=tuple(map(block, range(layers))),
        norm=norm(WIDTH),
        head=weight(VOCABULARY, WIDTH),
    )
