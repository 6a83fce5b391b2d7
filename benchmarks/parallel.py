"""What context parallelism saves: cache under dcp, and prefill time under pcp. Each rank has one core."""

import random
import time
from functools import partial

from deepseek import V2_LITE, checkpoint
from harness import SMALL, interleaved, ours, report, run_parts

ONE_CORE = {"OMP_NUM_THREADS": "1"}
PROMPT_TOKENS = 4096


def latent_model():
    dense = {"vocab_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2, "first_k_dense_replace": 2}
    return checkpoint("v2-lite-dense", "deepseek_v2", **{**V2_LITE, **dense})


def dcp(_):
    rows = []
    for tensor, shares in ((1, 1), (2, 1), (2, 2), (4, 4)):
        sizes = {"tensor_parallel_size": tensor, "decode_context_parallel_size": shares}
        limits = {"kv_cache_memory_bytes": 256 << 20, "max_model_len": 8192, "max_num_seqs": 4}
        with ours(latent_model(), None, ONE_CORE, skip_tokenizer_init=True, **limits, **sizes) as engine:
            held = max(own["memory"]["kv_cache"] for own in engine("stats_by_rank"))
            rows.append([tensor, shares, engine("cache_tokens"), held / engine("cache_tokens")])
    headings = ["tensor ranks", "dcp", "tokens that fit", "bytes a rank for each", "of one rank's"]
    report("256 MiB of KV cache a rank", headings, [[*row, f"{row[3] / rows[0][3]:.3f}x"] for row in rows])


def prefill_rate(engine):
    started = time.perf_counter()
    engine("generate", prompts=[random.choices(range(1000), k=PROMPT_TOKENS)], max_tokens=1)
    return {"prefill": PROMPT_TOKENS / (time.perf_counter() - started)}


def pcp(rounds):
    rows = []
    for name, model in (("gqa: SmolLM2-135M", SMALL), ("mla: two V2-Lite layers", latent_model())):
        limits = {"max_model_len": 8192, "max_num_seqs": 4, "skip_tokenizer_init": True}
        start = partial(ours, model, None, ONE_CORE, **limits)
        with start() as one, start(prefill_context_parallel_size=2) as two:
            for engine in (one, two):
                engine.wait()
            runs = {"one": partial(prefill_rate, one), "two": partial(prefill_rate, two)}
            interleaved(runs, 1)  # the first pass touches fresh memory
            alone, shared = (rates["prefill"] for rates in interleaved(runs, rounds).values())
            work = [own["plugin_stats"]["pcp"]["attention_pairs"] for own in two("stats_by_rank")]
        rows.append([name, alone, shared, f"{shared / alone:.2f}x", f"{max(work) * len(work) / sum(work) - 1:.2%}"])
    headings = ["tokens/s", "one rank", "two pcp ranks", "ratio", "attention work above even"]
    report(f"Prefill of {PROMPT_TOKENS} tokens", headings, rows)


if __name__ == "__main__":
    run_parts(__doc__, [dcp, pcp])
