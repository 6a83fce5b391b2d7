"""What several ranks on one machine cost and save. Each rank has one core."""

import random
import time
from contextlib import ExitStack
from functools import partial
from math import comb
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer

from deepseek import V2_LITE, checkpoint
from harness import SMALL, idle_share, interleaved, ours, report, run_parts
from slow_connector import transfer_config

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ONE_CORE = {"OMP_NUM_THREADS": "1"}
PROMPT_TOKENS = 4096
GLOO = {"plugins": {"cpu": {"shared_memory": False}}}
TP, EP = {"tensor_parallel_size": 2}, {"enable_expert_parallel": True}
SPIN_SECONDS = 1.2  # vLLM's processes spin for a second after their last message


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


def decode_rate(engine):
    time.sleep(SPIN_SECONDS)
    return engine("decode_only", batch_sizes=[8], prompt_tokens=128, new_tokens=48)["decode, 8"]


def decoding(model, layouts, rounds):
    """A row for each of `layouts`, which has a name, a profile and vLLM's flags."""
    limits = {"max_model_len": 256, "max_num_seqs": 8, "skip_tokenizer_init": True}
    with ExitStack() as stack:
        one = stack.enter_context(ours(model, **limits))
        others = [stack.enter_context(ours(model, profile, **limits, **flags)) for _, profile, flags in layouts]
        for engine in (one, *others):
            decode_rate(engine)
        runs = [[decode_rate(engine) for engine in (one, *others)] for _ in range(rounds)]
        time.sleep(SPIN_SECONDS)
        idle = [idle_share(engine.pid, seconds=3) for engine in others]
    for index, (name, _, _) in enumerate(layouts, 1):
        ratios, rates = [run[index] / run[0] for run in runs], [median(run[i] for run in runs) for i in (0, index)]
        spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
        yield [name, *rates, f"{median(ratios):.0%}", spread, f"{idle[index - 1]:.1%}"]


def decode(rounds):
    shaped = checkpoint("v2-lite-3-layers", "deepseek_v2", **V2_LITE)
    dcp, pcp = TP | {"decode_context_parallel_size": 2}, {"prefill_context_parallel_size": 2}
    models = {
        GRANITE: [("TP", None, TP), ("TP and EP", None, TP | EP), ("TP and EP, gloo", GLOO, TP | EP)],
        shaped: [("TP and DCP", None, dcp), ("TP and DCP, gloo", GLOO, dcp)],
        SMALL: [("PCP", None, pcp), ("PCP, gloo", GLOO, pcp)],
    }
    rows = [[Path(model).name, *row] for model, layouts in models.items() for row in decoding(model, layouts, rounds)]
    headings = ["Model", "Two ranks", "One rank, tokens/s", "Two", "Ratio", "Range", "Idle, of a core"]
    report("Decoding 8 requests", headings, rows)


def layers(rounds):
    """The link takes as long for all layers as the pass does. Each prompt has four chunks."""
    rows, limits = [], {"max_model_len": 2048, "max_num_batched_tokens": 256, "enable_prefix_caching": False}
    with ours(
        SMALL, None, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, kv_transfer_config=transfer_config(), **limits
    ) as e:

        def seconds(direction=None, link_seconds=0.0):
            e("on_connector", direction=direction, seconds=link_seconds / 4)
            started = time.perf_counter()
            e("generate", prompts=[random.choices(range(1000), k=1024)], max_tokens=1)
            return time.perf_counter() - started

        seconds()
        for direction in ("save", "load"):
            runs = [(alone := seconds(), seconds(direction, alone)) for _ in range(rounds)]
            hidden = [2 - both / alone for alone, both in runs]
            times = (1e3 * median(each) for each in zip(*runs, strict=True))
            rows.append([direction, *times, f"{median(hidden):.0%}", f"{min(hidden):.0%} to {max(hidden):.0%}"])
    report("A prefill of 1,024 tokens", ["Transfer", "Pass, and link, ms", "Both", "Hidden", "Range"], rows)


def experts(_):
    """Four ranks that each have their own tokens. The load is skewed: all of it is this project's C."""
    kernels = sorted(Path(__file__).parents[1].glob("backends/**/kernels/*.c"))
    tokens = AutoTokenizer.from_pretrained(GRANITE).encode("".join(path.read_text() for path in kernels))
    prompts, hidden, top_k, count, moe_layers = [tokens[i * 256 :][:256] for i in range(17)], 1024, 8, 32, 24
    flags = EP | {"tensor_parallel_size": 4, "max_model_len": 512, "max_num_seqs": 1, "enforce_eager": True}
    balancing = {
        "enable_eplb": True,
        "eplb_config": {"step_interval": 8, "num_redundant_experts": 4, "use_async": False},
    }
    remote_ranks = {"all_gather": 3, "all_to_all": 3 * (1 - comb(count - count // 4, top_k) / comb(count, top_k))}
    rows, shares = [], []
    for dispatch, more in (("all_gather", {}), ("all_to_all", {}), ("all_to_all", balancing)):
        profile = {"strategies": {"dispatch": dispatch}, "experts": {"shared": "data_parallel"}}
        with ours(GRANITE, profile, ONE_CORE, **flags, **more) as engine:
            sent = [sum(own["bytes_sent"]["experts"] for own in engine("stats_by_rank"))]
            for part in (prompts[:9], prompts[9:]) if more else (prompts[:4],):
                engine("generate", prompts=part, max_tokens=1)
                sent.append(sum(own["bytes_sent"]["experts"] for own in engine("stats_by_rank")))
                if counted := engine("stats")["plugin_stats"].get("eplb"):
                    shares.append(f"{counted['busiest_rank_load'] / counted['load']:.1%}")
        if not more:
            formula = (4 * hidden + 12 * top_k) * remote_ranks[dispatch]
            rows.append([dispatch, (sent[1] - sent[0]) / (4 * 256 * moe_layers), formula])
    report("Bytes for a token in one layer", ["Dispatch", "Counted", "Formula"], rows)
    report("The busiest rank's share; even is 25%", ["As loaded", "After one move, on later text"], [shares])


if __name__ == "__main__":
    run_parts(__doc__, [decode, dcp, pcp, layers, experts])
