"""Recurrent layers with random weights: decoding as the context grows, and beside transformers."""

import random
from functools import partial

from deepseek import checkpoint
from harness import Contestant, compare, interleaved, ours, report, run_parts

# Four layers as wide as Qwen3.5-0.8B's, with a small MLP and vocabulary, so that the layers under test dominate.
COMMON = {"hidden_size": 1024, "intermediate_size": 256, "vocab_size": 1024, "num_hidden_layers": 4}
QWEN = {**COMMON, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16}
MODELS = {
    "gdn": ("qwen3_5_text", {**QWEN, "layer_types": ["linear_attention"] * 4}),
    "mamba2": ("mamba2", {**COMMON, "num_heads": 32, "head_dim": 64, "state_size": 128, "n_groups": 1}),
    "gqa": ("qwen3_5_text", {**QWEN, "layer_types": ["full_attention"] * 4}),
}
CONTEXTS = 128, 16_384
LIMITS = {"max_model_len": 17_408, "max_num_seqs": 8, "skip_tokenizer_init": True, "enable_prefix_caching": False}


def _checkpoint(name):
    model_type, settings = MODELS[name]
    return checkpoint(f"four-layers-{name}", model_type, **settings)


def context(rounds):
    def decode(engine, length):
        return {"rate": engine("decode_rate", prompts=[random.choices(range(1024), k=length)], new_tokens=200)}

    rows = []
    for name in MODELS:
        with ours(_checkpoint(name), **LIMITS) as engine:
            results = interleaved({length: partial(decode, engine, length) for length in CONTEXTS}, rounds)
        short, long = (1e6 / results[length]["rate"] for length in CONTEXTS)
        rows.append([name, short, long, f"{long / short:.2f}x"])
    report("A decode step of one request", ["µs", *(f"after {length:,} tokens" for length in CONTEXTS), "Ratio"], rows)


def peers(rounds):
    workload = {"batch_sizes": [1, 8], "prompt_tokens": 128, "new_tokens": 64}
    model = checkpoint("four-layers-hybrid", "qwen3_5_text", **QWEN)  # three recurrent layers, and one of attention
    with ours(model, **LIMITS) as own, Contestant("transformers", {"model": model, "dtype": "bfloat16"}) as peer:
        runs = {"ours": partial(own, "throughput", **workload), "peer": partial(peer, "throughput", **workload)}
        results = interleaved(runs, rounds)
    compare("Four layers of a hybrid", ("runner-core", results["ours"]), {"transformers": results["peer"]})


if __name__ == "__main__":
    run_parts(__doc__, [context, peers])
