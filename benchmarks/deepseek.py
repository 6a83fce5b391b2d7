"""DeepSeek-shaped models with random weights: prefill scratch, sparse against dense, and the peers."""

import os
import random
from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import runner_core
from harness import CACHE, LOCAL, Contestant, best_of, compare, interleaved, ours, report, run_parts
from peers import vllm_cpu

LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
V2_LITE = {
    **LATENT,
    "q_lora_rank": None,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "vocab_size": 102_400,
    "hidden_size": 2048,
    "intermediate_size": 10_944,
    "num_hidden_layers": 3,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 32_768,
}
# DeepSeek V3's attention block, with a tiny MLP and vocabulary.
V3_ATTENTION = {
    **LATENT,
    "q_lora_rank": 1536,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "hidden_size": 7168,
    "vocab_size": 1024,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 32_768,
}
INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}


def checkpoint(name, model_type, **settings):
    """Returns the folder of a model with random weights, which is made on first use."""
    if not ((folder := CACHE / "models" / name) / "config.json").exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **settings)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def peak_bytes(function):
    """Returns the most bytes that torch holds at once during a call, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max())


def scratch(_):
    os.environ.update(LOCAL, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import LLM, SamplingParams

    small = {**V2_LITE, "vocab_size": 1024, "intermediate_size": 64, "num_hidden_layers": 1}
    model, rows = checkpoint("v2-lite-attention", "deepseek_v2", **small), []
    limits = {"max_model_len": 32_768, "max_num_batched_tokens": 256, "max_num_seqs": 4, "skip_tokenizer_init": True}
    for workspace in (0, 1024):
        profile = {"plugins": {"mla": {"workspace_tokens": workspace}}}
        llm = LLM(model, **runner_core.engine_args(profile, gpu_memory_utilization=0.04, **limits))
        prompts = [{"prompt_token_ids": random.choices(range(1024), k=length)} for length in (1536, 15_360)]
        peaks = [peak_bytes(partial(llm.generate, p, SamplingParams(max_tokens=1), use_tqdm=False)) for p in prompts]
        memory, cache = llm.collective_rpc("runner_stats")[0]["memory"], llm.llm_engine.vllm_config.cache_config
        budget = memory["plugin_scratch"] + memory["activations"]
        rows.append(
            [workspace or "automatic", *(size / 2**20 for size in (*peaks, budget)), cache.kv_cache_size_tokens]
        )
        llm.llm_engine.engine_core.shutdown()
    headings = "workspace_tokens", "peak MiB, 1,536 tokens", "peak MiB, 15,360", "budgeted MiB", "KV cache, tokens"
    report("Prefill memory of one V2-Lite attention layer", headings, rows)
    print(f"\nThe smaller workspace gives the KV cache {rows[1][-1] - rows[0][-1]:,} more tokens.")


def sparse(rounds):
    context = random.choices(range(1024), k=16_384)
    limits = {"max_model_len": 17_408, "max_num_seqs": 8, "max_num_batched_tokens": 4096, "skip_tokenizer_init": True}

    def decode(engine):
        """The requests share their context through the prefix cache, so it is computed once."""
        batches = [[[*context, index] for index in range(requests)] for requests in (1, 8)]
        return {f"decode, {len(batch)}": engine("decode_rate", prompts=batch, new_tokens=20) for batch in batches}

    dense_model = checkpoint("v3-attention", "deepseek_v3", **V3_ATTENTION)
    sparse_model = checkpoint("v32-attention", "deepseek_v32", **V3_ATTENTION, **INDEXER)
    with ours(dense_model, **limits) as mla, ours(sparse_model, **limits) as sfa:
        for engine in (mla, sfa):
            engine("generate", prompts=[[*context, 0]], max_tokens=1)
        results = interleaved({"sfa": partial(decode, sfa), "mla": partial(decode, mla)}, rounds)
    compare("One V3 attention block at 16,384 tokens of context", ("sfa", results["sfa"]), {"mla": results["mla"]})


def peers(rounds):
    model = checkpoint("v2-lite-3-layers", "deepseek_v2", **V2_LITE)
    workload = {"batch_sizes": [1, 8], "prompt_tokens": 16, "new_tokens": 17}
    limits = {"max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 512, "skip_tokenizer_init": True}
    rivals = {
        "transformers bfloat16": partial(Contestant, "transformers", {"model": model, "dtype": "bfloat16"}),
        "transformers float32": partial(Contestant, "transformers", {"model": model, "dtype": "float32"}),
        "vLLM bfloat16": partial(vllm_cpu, model, dtype="bfloat16", enforce_eager=True, **limits),
        "vLLM float32": partial(vllm_cpu, model, dtype="float32", enforce_eager=True, **limits),
    }
    results = {}
    with ours(model, **limits) as engine:
        for name, start in rivals.items():  # the peers do not all fit in memory at once
            with ExitStack() as stack:
                runs = {f"ours beside {name}": engine, name: stack.enter_context(start())}
                runs = {key: partial(contestant, "throughput", **workload) for key, contestant in runs.items()}
                try:
                    interleaved(runs, 1)
                except RuntimeError as error:
                    print(f"{name} did not run: {str(error).strip().splitlines()[-1]}")
                    continue
                results |= interleaved(runs, rounds)
    for peer in ("transformers", "vLLM"):
        if any(name.startswith(peer) for name in results):
            subject = "runner-core", best_of(results, f"ours beside {peer}")
            compare("Three layers shaped like DeepSeek-V2-Lite", subject, {peer: best_of(results, peer)})


if __name__ == "__main__":
    run_parts(__doc__, [scratch, sparse, peers])
