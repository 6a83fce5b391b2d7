"""Stresses a server, and scales a runner to ten times the usual sizes. Exits with an error if either misbehaves."""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack

import aiohttp
import psutil
import torch
from transformers import AutoModelForCausalLM

from deepseek import checkpoint
from harness import SMALL, interleaved, ours, report, run_parts
from runner_core.proxy.local import is_up
from servers import RUNNER_CORE, address, launch
from workload import prompts

REQUESTS, CLIENTS, PROMPTS, TOKENS = 1000, 64, 100, 24
TOY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
INVALID = [
    {"max_tokens": -1},
    {"temperature": -1},
    {"prompt": [10**7]},
    {"prompt": [5] * 999},
    {"logit_bias": {"x": 1}},
]
NEAR_TIE = 1e-3
ALLOWED_GROWTH = 0.03  # the fraction by which memory may grow after the first fifth of the requests


class Clients:
    """Concurrent clients. A tenth of their requests are invalid, and another tenth disconnect early."""

    def __init__(self, url, server, model):
        self.url, self.server, self.rng = url, psutil.Process(server.pid), random.Random(0)
        self.oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        passages = prompts(model, 10 + PROMPTS, 60)
        stems = [passage[:32] for passage in passages[:10]]  # shared, so that the prefix cache has hits
        self.prompts = [self.rng.choice(stems) + passage[: n % 60] for n, passage in enumerate(passages[10:])]
        self.numbers, self.outcomes, self.answers, self.memory = iter(range(REQUESTS)), Counter(), Counter(), []

    async def run(self):
        connections = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(connector=connections, timeout=aiohttp.ClientTimeout(300)) as self.session:
            await asyncio.gather(*(self.client() for _ in range(CLIENTS)))

    async def client(self):
        for number in self.numbers:
            self.outcomes[await self.request(number)] += 1
            if number % (REQUESTS // 10) == REQUESTS // 10 - 1:
                family = [self.server, *self.server.children(recursive=True)]
                self.memory.append(sum(process.memory_info().rss for process in family) / 2**20)

    async def request(self, number):
        prompt, tokens = self.rng.choice(self.prompts), []
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        body |= self.rng.choice(INVALID) if number % 10 == 3 else {"stream": True}
        async with self.session.post(f"{self.url}/v1/completions", json=body) as response:
            if number % 10 == 3:
                return "refused" if response.status == 400 else f"invalid, with status {response.status}"
            leave_after = self.rng.randrange(TOKENS // 2) if number % 10 == 7 else TOKENS + 1
            async for line in response.content:
                if len(tokens) >= leave_after:
                    return "disconnected"
                if line.startswith(b"data: {"):
                    tokens += json.loads(line[6:])["choices"][0]["token_ids"]
        self.answers[tuple(prompt), tuple(tokens)] += 1
        return "answered" if len(tokens) == TOKENS else "cut short"

    @torch.inference_mode()
    def wrong_answers(self):
        """Counts the answers with a token that is not transformers' greedy choice, apart from near ties."""
        wrong = 0
        for (prompt, tokens), count in self.answers.items():
            logits = self.oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            wrong += count * bool((logits[range(len(tokens)), tokens] < logits.amax(1) - NEAR_TIE).any())
        return wrong


async def _page(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return await response.text()


def serving(_):
    flags = "--profile ngram --dtype float32 --block-size 16 --max-model-len 256"
    too_little_kv = "--max-num-seqs", CLIENTS, "--num-gpu-blocks-override", 60
    with ExitStack() as stack:
        server, url = launched = launch(stack, [*RUNNER_CORE, "serve", SMALL, *flags.split(), *too_little_kv])
        asyncio.run((clients := Clients(address(launched), server, SMALL)).run())
        time.sleep(2)
        lines = [line for line in asyncio.run(_page(f"{url}/metrics")).splitlines() if line.startswith("vllm:")]
        alive = is_up(url)
    metrics = {line.partition("{")[0].removeprefix("vllm:"): float(line.split()[-1]) for line in lines}
    warm, last, wrong = clients.memory[1], clients.memory[-1], clients.wrong_answers()
    rows = [*clients.outcomes.items(), ("wrong answers", wrong), ("engine alive", alive)]
    rows += [(name, metrics[name]) for name in ("num_preemptions_total", "num_requests_running", "kv_cache_usage_perc")]
    rows += [("MiB after each tenth", " ".join(f"{size:.0f}" for size in clients.memory))]
    report(f"{REQUESTS} requests from {CLIENTS} clients", ["", ""], rows)
    expected = {"answered": REQUESTS * 0.8, "disconnected": REQUESTS * 0.1, "refused": REQUESTS * 0.1}
    if wrong or not alive or clients.outcomes != expected or last > warm * (1 + ALLOWED_GROWTH):
        sys.exit("the soak failed")


def _cost(engine, requests, context):
    """Returns the milliseconds of a decode step. The prompts differ only in their last token, so prefill is cheap."""
    stem = random.choices(range(1000), k=context - 1)
    batch = [[*stem, token] for token in range(requests)]
    return {"ms": 1000 * requests / engine("decode_rate", prompts=batch, new_tokens=48)}


def scaling(rounds):
    usual, rows = {"batch": 16, "context": 1000, "vocabulary": 32_000}, []
    for larger in (None, *usual):
        batch, context, vocabulary = (size * (10 if name == larger else 1) for name, size in usual.items())
        model = checkpoint(f"toy-{vocabulary}", "llama", **TOY, vocab_size=vocabulary, max_position_embeddings=16384)
        limits = {"max_num_seqs": batch, "max_model_len": context + 64, "kv_cache_memory_bytes": 64 << 20}
        with ours(model, skip_tokenizer_init=True, **limits) as engine:
            engine.wait()
            milliseconds = interleaved({"": lambda e=engine, b=batch, c=context: _cost(e, b, c)}, rounds + 1)[""]["ms"]
            rows.append([larger or "nothing", milliseconds, engine("worker_mib")])
    _, usual_time, usual_memory = rows[0]
    table = [[name, ms, f"{ms / usual_time:.2f}x", mib, f"{mib - usual_memory:+.0f}"] for name, ms, mib in rows]
    report(f"Ten times one of {usual}", ["larger", "ms a step", "ratio", "peak MiB", "more"], table)
    if any(ms > 10 * usual_time for _, ms, _ in rows):
        sys.exit("time grew faster than the work")


if __name__ == "__main__":
    run_parts(__doc__, [serving, scaling])
