"""What VLLM_BATCH_INVARIANT=1 costs: each model's speed with it, as a share of its speed without it."""

import os
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import runner_core
from deepseek import V2_LITE, checkpoint
from harness import LOCAL, SMALL, interleaved, report, run_parts
from recurrent import QWEN

# Random weights. Each layer has a published model's shape, MLP included, and there are few layers and few tokens.
FEW = {"vocab_size": 1024, "num_hidden_layers": 1}
MAMBA = {"hidden_size": 1024, "num_heads": 32, "head_dim": 64, "state_size": 128, "n_groups": 1}
MODELS = {
    "SmolLM2-135M": lambda: SMALL,
    "mla": partial(checkpoint, "v2-lite-dense-layer", "deepseek_v2", **V2_LITE | FEW),
    "gdn": partial(checkpoint, "qwen3.5-four-layers", "qwen3_5_text", **QWEN | {"intermediate_size": 3584}),
    "mamba2": partial(checkpoint, "mamba2-two-layers", "mamba2", **MAMBA | FEW | {"num_hidden_layers": 2}),
}
LIMITS = {"max_model_len": 2304, "max_num_seqs": 32, "skip_tokenizer_init": True, "enable_prefix_caching": False}
PROFILE = {"graph": {"sizes": [1, 32], "token_sizes": [64]}}
PROMPT_TOKENS, NEW_TOKENS = 128, 24
PREFILLS = (8, 128), (1, 2048)  # requests, and the tokens of each


@contextmanager
def engine(model, invariant):
    """It runs in this process, because importing vLLM for each engine would take most of the time."""
    from vllm import LLM

    with patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int(invariant))):
        llm = LLM(model, **runner_core.engine_args(PROFILE, dtype="bfloat16", **LIMITS))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def prefill_rate(llm, prompts):
    from vllm import SamplingParams

    started = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], SamplingParams(max_tokens=1), use_tqdm=False)
    return sum(map(len, prompts)) / (time.perf_counter() - started)


def rates(llm):
    from runner_core.bridge.commands.throughput import decode_rate, random_prompts

    decodes = {f"decode, {n}": decode_rate(llm, random_prompts(llm, n, PROMPT_TOKENS), NEW_TOKENS) for n in (1, 32)}
    return decodes | {f"prefill, {n} x {size}": prefill_rate(llm, random_prompts(llm, n, size)) for n, size in PREFILLS}


def cost(names, rounds):
    os.environ.update(LOCAL, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    rows = []
    for name in names:
        with ExitStack() as stack:
            engines = {invariant: stack.enter_context(engine(MODELS[name](), invariant)) for invariant in (False, True)}
            results = interleaved({invariant: partial(rates, llm) for invariant, llm in engines.items()}, rounds)
        rows.append([name, *(f"{results[True][row] / usual:.2f}x" for row, usual in results[False].items())])
    report("Speed with VLLM_BATCH_INVARIANT=1", ["Model", *results[False]], rows)


def dense(rounds):
    cost(["SmolLM2-135M"], rounds)


def latent(rounds):
    cost(["mla"], rounds)


def recurrent(rounds):
    cost(["gdn", "mamba2"], rounds)


if __name__ == "__main__":
    run_parts(__doc__, [dense, latent, recurrent])
