"""Compares the memory plan with the real peak. Each workload stresses a different part of the plan."""

import json
import os
import random
import sys
from pathlib import Path

from harness import LOCAL, SMALL, report, run, run_parts

LONG = {"max_position_embeddings": 1 << 20, "num_hidden_layers": 1, "vocab_size": 4096}
WIDE = {"vocab_size": 256_000, "num_hidden_layers": 2}
EVERYTHING = {"logprobs": 5, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "temperature": 0.8, "top_p": 0.9}
# name: (changes to SmolLM2-135M's config, flags, requests, prompt tokens, sampling)
WORKLOADS = {
    "1M positions, 256 short requests": (LONG, {"max_num_seqs": 256}, 256, 16, {}),
    "1M positions, 2,000 short requests": (LONG, {"max_num_seqs": 2000}, 2000, 16, {}),
    "256k vocabulary, 256 with penalties and logprobs": (WIDE, {"max_num_seqs": 256}, 512, 16, EVERYTHING),
    "256k vocabulary, 256 plain requests": (WIDE, {"max_num_seqs": 256}, 512, 16, {}),
    "256k vocabulary, prompt logprobs": (WIDE, {"max_num_seqs": 1}, 2, 2000, {"prompt_logprobs": 1}),
    "SmolLM2-135M, 32 prompts of 512": ({}, {"max_num_seqs": 32}, 32, 512, {}),
}


def _status(key):
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key)]
    return int(line.split()[1]) / 1024


def _take_peak():
    """Returns the peak resident MiB since the last call, and resets the peak."""
    peak = _status("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def _measure(name):
    """Runs one workload, and prints its plan and peaks. It needs a process of its own.

    An almost empty engine runs first to load the code, because the plan does not count code.
    """
    from vllm import LLM, SamplingParams

    import runner_core
    from harness import NEXT_TO_NOTHING
    from runner_graph.pages import release_freed_memory

    def serve(changes, flags, requests, prompt_tokens, sampling):
        dummy = {"load_format": "dummy", "hf_overrides": changes, "skip_tokenizer_init": True}
        llm = LLM(SMALL, **runner_core.engine_args(**dummy, **flags))
        starting = _take_peak()
        prompts = [{"prompt_token_ids": random.choices(range(64), k=prompt_tokens)} for _ in range(requests)]
        params = [SamplingParams(max_tokens=4 + index % 8, ignore_eos=True, **sampling) for index in range(requests)]
        llm.generate(prompts, params, use_tqdm=False)
        [plan] = [stats["memory"] for stats in llm.collective_rpc("runner_stats")]
        serving = _take_peak()
        llm.llm_engine.engine_core.shutdown()
        return (sum(plan.values()) - plan["weight_copies"]) / 2**20, starting, serving

    serve({**NEXT_TO_NOTHING, "vocab_size": 64}, {"max_num_seqs": 1, "max_model_len": 32}, 1, 4, WORKLOADS[name][4])
    release_freed_memory()
    _take_peak()
    before = _status("VmRSS")
    plan, starting, serving = serve(*WORKLOADS[name])
    print(json.dumps([plan, starting - before, serving - before]))


def peaks(_rounds):
    os.environ.update(LOCAL, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    rows = []
    for name in WORKLOADS:
        plan, *measured = json.loads(run(sys.executable, __file__, name).splitlines()[-1])
        rows.append([name, plan, *(f"{peak:,.0f} ({peak / plan:.2f}x)" for peak in measured)])
    report("Memory", ["MiB", "plan", "peak while starting", "peak while serving"], rows)


if __name__ == "__main__":
    _measure(sys.argv[1]) if sys.argv[1:2] and sys.argv[1] in WORKLOADS else run_parts(__doc__, [peaks])
