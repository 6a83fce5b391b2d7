"""Requests joining a decode server's running batch, with and without the pd_recompute plugin."""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

import openai

from harness import CORES, SMALL, idle_share, interleaved, report
from runner_core.proxy.local import OVER_LOOPBACK, free_ports
from servers import RUNNER_CORE, address, launch

CLIENTS, REQUESTS, PROMPT_TOKENS = 4, 24, 8


def start(stack, *arguments):
    own = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(*free_ports(1)), "OMP_NUM_THREADS": str(max(CORES // 2, 1))}
    return launch(stack, [*RUNNER_CORE, *arguments], OVER_LOOPBACK | own)


def serve(stack, role, classify):
    profile = {"disaggregation": {"role": role}, "strategies": {"classify": classify}}
    limits = "--max-model-len", "256", "--max-num-seqs", "8"
    return start(stack, "serve", SMALL, *limits, "--additional-config", json.dumps({"runner_profile": profile}))


def load(url):
    """Sends the workload to a proxy. Returns tokens per second, and the median time to the first token."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

    def ask(new_tokens):
        prompt, started = random.choices(range(40_000), k=PROMPT_TOKENS), time.perf_counter()
        options = {"max_tokens": new_tokens, "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
        arrivals = [time.perf_counter() for _ in client.completions.create(model=SMALL, prompt=prompt, **options)]
        return arrivals[0] - started

    lengths = [12 + index * 5 % 17 for index in range(REQUESTS)]  # uneven, so that requests join one at a time
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        waits = list(pool.map(ask, lengths))
    return {"tokens/s": sum(lengths) / (time.perf_counter() - started), "first token, ms": 1000 * median(waits)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        prefill = serve(stack, "prefill", ["decode"])
        decoders = {
            "with": serve(stack, "decode", ["pd_recompute", "decode"]),
            "without": serve(stack, "decode", ["decode"]),
        }
        proxies = {
            name: start(stack, "proxy", "--prefill", address(prefill), "--decode", address(decoder))
            for name, decoder in decoders.items()
        }
        results = interleaved({name: partial(load, address(proxy)) for name, proxy in proxies.items()}, rounds)
        idle = {"prefill": idle_share(prefill[0].pid), "decode": idle_share(decoders["with"][0].pid)}
    rows = [
        [row, ours, results["without"][row], f"{ours / results['without'][row] - 1:+.1%}"]
        for row, ours in results["with"].items()
    ]
    report(f"SmolLM2-135M, {CLIENTS} clients through the proxy", ["", "pd_recompute", "without", "change"], rows)
    report("An idle NIXL server, in cores", list(idle), [[f"{share:.1%}" for share in idle.values()]])
