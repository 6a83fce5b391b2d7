"""Starts a real engine on the absent GPU, and serves a mix of requests."""

import json
import random
import tempfile
from collections import Counter
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

import runner_core
from cuda_dry_run.ledger import LEDGER
from cuda_dry_run.models import DEPLOYMENTS, OTHER_FILES
from cuda_dry_run.ranks import RankZero
from support.engines import Engine, load_class_here

FLAGS = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 8192, "max_num_seqs": 64}
FLAGS |= {"max_num_batched_tokens": 2048, "num_gpu_blocks_override": 4096}
FLAGS |= {"distributed_executor_backend": RankZero}
# Beside so few layers, a drafter would seem too dear to use.
PROFILE = {"graph": {"sizes": [1, 64], "token_sizes": [128, 512]}}
PROFILE["plugins"] = {"mtp": {"adaptive": False}, "dflash": {"adaptive": False}}
SAMPLING = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8},
    "penalties and logprobs": {"temperature": 0.8, "presence_penalty": 0.5, "repetition_penalty": 1.1, "logprobs": 5},
    "truncated": {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "seed": 1},
    "ruled": {"logit_bias": {5: 1.0}, "min_tokens": 2, "stop_token_ids": [9], "prompt_logprobs": 2},
}

DummyModelLoader.load_weights = lambda *_: None  # a meta tensor has nothing to fill
load_class_here("DeepSeekMTPModel", "DeepseekV32MTPModel", "Qwen3_5MTP", "DFlashDraftModel")
load_class_here(*(config["architectures"][0] for config, _ in DEPLOYMENTS.values()))


def start(deployment, profile=None, **more_flags):
    (config, flags), profile = DEPLOYMENTS[deployment], PROFILE | (profile or {})
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {"config.json": config, **OTHER_FILES.get(deployment, {})}.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(json.dumps(content))
        return Server(Engine(LLM(**runner_core.engine_args(profile, model=folder, **FLAGS | flags | more_flags))))


class Server:
    """Notes what each step launches: on the stream, inside its graphs, and in its sampler."""

    def __init__(self, engine):
        self.engine = engine
        self.steps = []
        self._requests = 0
        self._random = random.Random(0)
        worker, sampler = engine.worker, engine.runner.sampler
        execute, sample, draw = worker.execute_model, worker.sample_tokens, sampler.sample

        def execute_model(schedule):
            LEDGER.step += 1
            LEDGER.is_in_step = True
            LEDGER.take_launches()
            self.steps.append({"tokens": schedule.total_num_scheduled_tokens, "sampler": {}})
            try:
                return execute(schedule)
            finally:
                LEDGER.is_in_step = False

        def sample_tokens(grammar):
            LEDGER.is_in_step = True
            try:
                return sample(grammar)
            finally:
                LEDGER.is_in_step = False
                self.steps[-1]["launches"], self.steps[-1]["replayed"] = LEDGER.take_launches()

        def counted_draw(*arguments):
            before = Counter(LEDGER.launches)
            result = draw(*arguments)
            self.steps[-1]["sampler"] = LEDGER.launches - before
            return result

        worker.execute_model, worker.sample_tokens, sampler.sample = execute_model, sample_tokens, counted_draw
        LEDGER.is_serving = True

    def add(self, length, sampling="sampled", max_tokens=4, vocab=1000):
        self._requests += 1
        prompt = [self._random.randrange(vocab) for _ in range(length)]
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **SAMPLING[sampling])
        self.engine.add(str(self._requests), prompt, params)

    def steps_of(self, requests, length, sampling="sampled"):
        """Serves equal requests to their end. Returns the steps that had tokens."""
        self.steps = []
        for _ in range(requests):
            self.add(length, sampling, max_tokens=8)
        self.engine.drain()
        return [step for step in self.steps if step["tokens"]]

    def serve_a_mix(self, requests):
        """Prompts from one token to several chunks, with every kind of sampling, arrive while others decode."""
        for _ in range(requests):
            self.add(round(2 ** self._random.uniform(0, 12.5)), self._random.choice(list(SAMPLING)))
            self.engine.step(self._random.randrange(3))
        self.engine.drain()
