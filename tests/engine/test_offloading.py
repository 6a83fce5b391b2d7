"""With `--kv-offloading-size`, a prefix that the cache has evicted comes back from host memory."""

import pytest
from vllm.config import KVTransferConfig

from ascend.marks import emulated
from support.checkpoints import tiny
from support.drafters import assert_drafts_match, record_drafts, served
from support.engines import engine, greedy, refused
from support.hybrids import tiny_hybrid
from support.marks import slow
from support.oracle import assert_matches, prompts
from support.ranks import apart, spread
from support.transfers import connector

OFFLOADING = {"kv_offloading_size": 0.01}


def evict_and_repeat(e, length=100, others=3):
    """The answers to one prompt, before and after others have taken its blocks. The cache is poisoned between."""
    first = e.generate(prompts(length), greedy(4))
    for seed in range(others):
        e.generate(prompts(length, seed=seed + 1), greedy(2))
    e.poison()
    return first + e.generate(prompts(length), greedy(4))


@pytest.mark.parametrize("name", ["llama", "mtp-sfa", slow("gemma3")])
def test_an_evicted_prefix_comes_back(name):
    pair, profile = served(name)
    with engine(pair.target, profile, num_gpu_blocks_override=18, max_model_len=128, **OFFLOADING) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, outputs := evict_and_repeat(e))
        if pair.proposer:
            assert_drafts_match(pair, made, every=3)
        assert e.stats["memory"]["plugin_scratch"] >= 10 << 20
    assert [output.num_cached_tokens for output in outputs] == [0, pytest.approx(96, abs=16 * bool(pair.proposer))]


def test_without_it_or_beyond_its_size_the_prefix_is_computed_again():
    for flags in ({}, {"kv_offloading_size": 8 * 8192 / (1 << 30)}):  # 8 blocks
        with engine(tiny("llama"), num_gpu_blocks_override=18, max_model_len=128, **flags) as e:
            assert_matches(tiny("llama"), outputs := evict_and_repeat(e))
        assert outputs[1].num_cached_tokens == 0


def test_a_connector_named_directly_with_chunks_of_several_blocks():
    settings = {"cpu_bytes_to_use": 1 << 20, "block_size": 48}
    transfer = KVTransferConfig(
        kv_connector="OffloadingConnector", kv_role="kv_both", kv_connector_extra_config=settings
    )
    with engine(tiny("llama"), kv_transfer_config=transfer) as e:
        [prompt] = prompts(100)
        e.generate([prompt], greedy(2))
        e.forget_prefixes()
        e.poison()
        e.generate([prompt[:20]], greedy(1))  # so the load begins inside a chunk
        assert_matches(tiny("llama"), outputs := e.generate([prompt], greedy(4)))
    assert outputs[0].num_cached_tokens == 96


@pytest.mark.slow
def test_a_recurrent_state_comes_back():
    model = tiny_hybrid("qwen3_5_moe", linear_key_head_dim=8, linear_value_head_dim=16)
    with engine(model, enable_prefix_caching=True, **OFFLOADING) as e:
        e.generate(prompts(240), greedy(2))
        e.forget_prefixes()
        e.poison()
        assert_matches(model, outputs := e.generate(prompts(240), greedy(4)))
    assert outputs[0].num_cached_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tp": 2}, {"tp": 2, "dcp": 2}, {"pp": 2}, {"pcp": 2}], ids=str)
@apart
def test_on_several_ranks(sizes):
    model, blocks = tiny("deepseek_v3"), 18 // sizes.get("dcp", 1)
    with spread(model, None, sizes, num_gpu_blocks_override=blocks, max_model_len=128, **OFFLOADING) as e:
        assert_matches(model, outputs := evict_and_repeat(e))
    assert outputs[1].num_cached_tokens == 96


@pytest.mark.parametrize("model", [slow("qwen3"), "deepseek_v3"])
@emulated
def test_on_the_emulated_npu(model):
    flags = {"dtype": "bfloat16", "block_size": 128, "num_gpu_blocks_override": 4, "max_num_seqs": 2}
    with engine(tiny(model), {"backend": "npu", "graph": {"sizes": [1]}}, **flags, **OFFLOADING) as e:
        first, again = evict_and_repeat(e, 140)
    assert again.num_cached_tokens == 128
    assert again.outputs[0].logprobs == first.outputs[0].logprobs


def test_what_cannot_work_is_refused(tmp_path, monkeypatch):
    transfer = connector(tmp_path, "kv_both")
    refused(
        "beside another connector, which vLLM would replace", tiny("llama"), kv_transfer_config=transfer, **OFFLOADING
    )
    monkeypatch.setenv("VLLM_USE_SIMPLE_KV_OFFLOAD", "1")
    refused("does not support SimpleCPUOffloadConnector", tiny("llama"), **OFFLOADING)


def test_a_block_is_stored_before_the_next_request_clears_it():
    """Beside recurrent layers, a step zeroes the blocks that are new to its requests. Here those were just freed."""
    model, inputs = tiny_hybrid("qwen3_5_moe", linear_key_head_dim=8, linear_value_head_dim=16), prompts(48, 48, 48)
    flags = {"async_scheduling": False, "enable_prefix_caching": True, "max_model_len": 64, "max_num_seqs": 1}
    with engine(model, num_gpu_blocks_override=7, **flags, **OFFLOADING) as e:
        e.generate(inputs, greedy(1))
        assert_matches(model, outputs := e.generate([[*prompt, 5, 6] for prompt in inputs], greedy(3)))
    assert all(output.num_cached_tokens for output in outputs)
