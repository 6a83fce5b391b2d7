"""The toy models' seeded weights."""

from functools import cache
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from runner_core.conformance.cases import RECURRENT, Family
from runner_core.conformance.recurrent_toy import RecurrentPart, config_keys, recurrent_part
from runner_strategies import HeadSite, IndexerSite, LatentSite, LatentSizes, ModelTraits, Norm, Rotary, Scoring, Weight

VOCABULARY, HEADS, KV_HEADS, EXPERTS, INNER = 61, 4, 2, 4, 32


@frozen(kw_only=True)
class Sizes:
    """A toy model's type and widths, and how close it must come to the oracle."""

    dtype: torch.dtype
    block_size: int
    width: int
    head: int
    latent: LatentSizes
    query_rank: int
    index_heads: int
    index_size: int
    selected: int
    chosen_experts: int
    tolerance: float  # of a logprob
    lead: int = 0  # tokens added to the long prompts, so that they still span blocks


SMALL = Sizes(
    dtype=torch.float32,
    block_size=4,
    width=32,
    head=8,
    latent=LatentSizes(heads=HEADS, rank=32, nope=4, rope=4, value=4),
    query_rank=16,
    index_heads=16,
    index_size=8,
    selected=6,
    chosen_experts=2,
    tolerance=1e-3,
)
# The smallest sizes that Ascend's fused operators take.
# In 16 bits, rounding would change which experts and tokens are chosen, so all of them are.
LARGE = Sizes(
    dtype=torch.bfloat16,
    block_size=128,
    width=1024,
    head=128,
    latent=LatentSizes(heads=HEADS, rank=512, nope=128, rope=64, value=128),
    query_rank=1536,
    index_heads=4,
    index_size=128,
    selected=512,
    chosen_experts=EXPERTS,
    tolerance=0.25,
    lead=222,
)


@frozen(eq=False, kw_only=True)
class Block:
    """Attention, then a mixture of experts."""

    attention_norm: Norm
    site: HeadSite | LatentSite | RecurrentPart
    query_key_value: Weight  # for a HeadSite
    rotary: Rotary  # for a HeadSite
    output: Weight
    expert_norm: Norm
    router: Weight
    gate_up: Weight
    down: Weight


@frozen(eq=False, kw_only=True)
class Checkpoint:
    """A toy model's weights, on the host. The runner and the oracle read the same ones."""

    traits: ModelTraits
    sizes: Sizes
    max_len: int
    embedding: Weight
    join: Weight  # a draft head's, from its two inputs
    blocks: tuple[Block, ...]
    norm: Norm
    head: Weight


def _traits(name: str, family: Family, sizes: Sizes, layers: int) -> ModelTraits:
    config: dict[str, Any] = {
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_nextn_predict_layers": 1,
        "num_hidden_layers": layers,
    }
    if family in RECURRENT:
        config |= config_keys(family, sizes.head)
    elif family != "gqa":
        config |= {"kv_lora_rank": sizes.latent.rank, "q_lora_rank": sizes.query_rank, "v_head_dim": sizes.latent.value}
        config |= {"qk_nope_head_dim": sizes.latent.nope, "qk_rope_head_dim": sizes.latent.rope}
    if family == "sfa":
        config |= {"index_topk": sizes.selected, "index_n_heads": sizes.index_heads, "index_head_dim": sizes.index_size}
    return ModelTraits(
        name=name, architecture="Toy", dtype=sizes.dtype, vocab_size=VOCABULARY, hidden_size=sizes.width, config=config
    )


@cache
def checkpoint(name: str, family: Family, sizes: Sizes, layers: int, max_len: int) -> Checkpoint:
    generator = torch.Generator().manual_seed(layers)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def weight(outputs: int, inputs: int, matrices: int = 1) -> Weight:
        return Weight((noise(matrices, outputs, inputs) * 1.5 / inputs**0.5).to(sizes.dtype))  # sharp attention

    def norm(size: int) -> Norm:
        return Norm(1 + noise(size) / 5, 1e-6)

    def rotary(size: int, interleaved: bool) -> Rotary:
        angles = torch.arange(max_len)[:, None] * 100 ** -torch.linspace(0, 1, size // 2)
        return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1).to(sizes.dtype), interleaved)

    has_heads = family == "gqa" or family in RECURRENT

    def site(cache_name: str, index: int) -> HeadSite | LatentSite | RecurrentPart:
        if family in RECURRENT and index == 0:
            return recurrent_part(cache_name, family, sizes.head, noise, lambda size: weight(size, sizes.width))
        if has_heads:
            return HeadSite(cache_name, sizes.head, sizes.head, Scoring(scale=sizes.head**-0.5))
        indexer = IndexerSite(
            name=f"{cache_name}.index",
            query=weight(sizes.index_heads * sizes.index_size, sizes.query_rank),
            key_and_gains=weight(sizes.index_size + sizes.index_heads, sizes.width),
            key_norm=Norm(1 + noise(sizes.index_size) / 5, 1e-6, noise(sizes.index_size) / 5, centred=True),
            rotary=rotary(sizes.latent.rope, False),
        )
        return LatentSite(
            name=cache_name,
            sizes=sizes.latent,
            dtype=sizes.dtype,
            scale=(sizes.latent.nope + sizes.latent.rope) ** -0.5,
            down=weight(sizes.query_rank + sizes.latent.rank + sizes.latent.rope, sizes.width),
            query_norm=norm(sizes.query_rank),
            query_up=weight(HEADS * (sizes.latent.nope + sizes.latent.rope), sizes.query_rank),
            latent_norm=norm(sizes.latent.rank),
            latent_up=weight(HEADS * (sizes.latent.nope + sizes.latent.value), sizes.latent.rank),
            rotary=rotary(sizes.latent.rope, True),
            indexer=indexer if family == "sfa" else None,
        )

    def block(index: int) -> Block:
        return Block(
            attention_norm=norm(sizes.width),
            site=site(f"{name}.{index}", index),
            query_key_value=weight((HEADS + 2 * KV_HEADS) * sizes.head, sizes.width),
            rotary=rotary(sizes.head, False),
            output=weight(sizes.width, HEADS * (sizes.head if has_heads else sizes.latent.value)),
            expert_norm=norm(sizes.width),
            router=weight(EXPERTS, sizes.width),
            gate_up=weight(2 * INNER, sizes.width, EXPERTS),
            down=weight(sizes.width, INNER, EXPERTS),
        )

    return Checkpoint(
        traits=_traits(name, family, sizes, layers),
        sizes=sizes,
        max_len=max_len,
        embedding=Weight(noise(1, VOCABULARY, sizes.width).to(sizes.dtype), use="lookup"),
        join=weight(sizes.width, 2 * sizes.width),
        blocks=tuple(map(block, range(layers))),
        norm=norm(sizes.width),
        head=weight(VOCABULARY, sizes.width),
    )
