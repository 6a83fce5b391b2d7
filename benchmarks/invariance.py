"""What VLLM_BATCH_INVARIANT=1 costs: each model's speed with it, as a share of its speed without it."""

import os
import random
import time
from contextlib import contextmanager
from functools import partial
from statistics import median
from unittest.mock import patch

import runner_core
from deepseek import V2_LITE, checkpoint
from harness import LOCAL, SMALL, report, run_parts
from recurrent import QWEN

# Random weights. Each layer has a published model's shape, MLP included, but they are few and the vocabulary is small.
FEW = {"vocab_size": 1024, "num_hidden_layers": 1}
MAMBA = {"hidden_size": 1024, "num_heads": 32, "head_dim": 64, "state_size": 128, "n_groups": 1}
LATENT = partial(checkpoint, "v2-lite-dense-layer", "deepseek_v2", **V2_LITE | FEW)
GDN = partial(checkpoint, "qwen3.5-four-layers", "qwen3_5_text", **QWEN | {"intermediate_size": 3584})
MAMBA2 = partial(checkpoint, "mamba2-two-layers", "mamba2", **MAMBA | FEW | {"num_hidden_layers": 2})
LIMITS = {"max_model_len": 8192, "max_num_seqs": 32, "skip_tokenizer_init": True, "enable_prefix_caching": False}
PROFILE = {"graph": {"sizes": [1, 32], "token_sizes": [64]}}
NEW_TOKENS = 32
ROUND_SECONDS = 3


@contextmanager
def engine(arguments, invariant, **environment):
    """It runs in this process, because importing vLLM for each engine would take most of the time."""
    from vllm import LLM, envs

    envs.disable_envs_cache()  # the engine before has frozen them
    with patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int(invariant)), **environment):
        llm = LLM(**runner_core.engine_args(PROFILE, dtype="bfloat16", **LIMITS, **arguments))
    try:
        assert llm.collective_rpc(lambda wrapper: wrapper.worker.selection.engine.batch_invariant) == [invariant]
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def decode_rate(requests, length, llm):
    from runner_core.bridge.commands import throughput

    return throughput.decode_rate(llm, throughput.random_prompts(llm, requests, length), NEW_TOKENS)


def prefill_rate(requests, length, llm):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random.choices(range(1000), k=length)} for _ in range(requests)]
    started = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    return requests * length / (time.perf_counter() - started)


WORKLOADS = {
    "decode, 1": partial(decode_rate, 1, 128),
    "decode, 32": partial(decode_rate, 32, 128),
    "decode at 4,096": partial(decode_rate, 1, 4096),
    "prefill, 8 x 128": partial(prefill_rate, 8, 128),
    "prefill of 2,048": partial(prefill_rate, 1, 2048),
    "prefill of 8,000": partial(prefill_rate, 1, 8000),
}


def median_ratio(rate, invariant, usual, rounds):
    """The two engines take turns. Short workloads are the noisiest, so they get more than one pair in a round."""
    ratios, end = [], time.monotonic() + rounds * ROUND_SECONDS
    while len(ratios) < rounds or time.monotonic() < end:
        ratios.append(rate(invariant) / rate(usual))
    return median(ratios)


def cost(engines, rounds, **environment):
    """`engines` has the arguments of each row's engine, by its name. Only the invariant one gets `environment`."""
    os.environ.update(LOCAL, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    rows = []
    for name, arguments in engines.items():
        with engine(arguments, False) as usual, engine(arguments, True, **environment) as invariant:
            rows.append(
                [name, *(f"{median_ratio(rate, invariant, usual, rounds):.2f}x" for rate in WORKLOADS.values())]
            )
    report("Speed with VLLM_BATCH_INVARIANT=1", ["Model", *WORKLOADS], rows)


def dense(rounds):
    int8_cache = {"model": SMALL, "kv_cache_dtype": "int8_per_token_head"}
    cost({"SmolLM2-135M": {"model": SMALL}, "the same, with an int8 cache": int8_cache}, rounds)


def latent(rounds):
    cost({"mla": {"model": LATENT()}}, rounds)
    cost({"mla, with VLLM_MLA_DISABLE=1 too": {"model": LATENT()}}, rounds, VLLM_MLA_DISABLE="1")


def recurrent(rounds):
    cost({"gdn": {"model": GDN()}, "mamba2": {"model": MAMBA2()}}, rounds)


if __name__ == "__main__":
    run_parts(__doc__, [dense, latent, recurrent])
