"""OpenVINO GenAI as a contestant. It runs in an environment of its own."""

import time
from itertools import count
from pathlib import Path

import numpy as np
import openvino_genai as genai
from openvino import Tensor

CACHE_GB = 1
BATCH_TOKENS = 8192  # holds any of the workloads


def _tensor(prompts):
    return Tensor(np.array(prompts, dtype=np.int64))


def _greedy(new_tokens, **options):
    return genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, **options)


class Paged:
    """`ContinuousBatchingPipeline`, which `LLMPipeline` also uses by default. Its prefix cache keeps the prompts."""

    def __init__(self, folder, properties):
        config = genai.SchedulerConfig()
        config.cache_size, config.max_num_batched_tokens, config.enable_prefix_caching = CACHE_GB, BATCH_TOKENS, True
        self._pipeline, self._ids = genai.ContinuousBatchingPipeline(folder, config, "CPU", properties), count()

    def generate(self, prompts, new_tokens):
        """Returns the time at which each step ended."""
        config, ends = _greedy(new_tokens), []
        # A request is dropped when its handle is.
        handles = [self._pipeline.add_request(next(self._ids), _tensor([prompt]), config) for prompt in prompts]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            ends.append(time.perf_counter())
        if any(len(handle.read_all()[0].generated_ids) != new_tokens for handle in handles):
            raise RuntimeError("OpenVINO ended a request early")
        return ends

    def decode_seconds(self, prompts, steps):
        self.generate(prompts, 1)
        if len(ends := self.generate(prompts, steps + 1)) != steps + 1:
            raise RuntimeError(f"{len(prompts)} requests did not decode together")
        return ends[-1] - ends[0]


class Stateful:
    """`LLMPipeline` without paged attention. It keeps no prompts, so it prefills before each turn of decoding."""

    def __init__(self, folder, properties):
        self._pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **properties)

    def generate(self, prompts, new_tokens):
        inputs = genai.TokenizedInputs(_tensor(prompts), _tensor(np.ones_like(prompts)))
        return self._pipeline.generate(inputs, _greedy(new_tokens))

    def decode_seconds(self, prompts, steps):
        ends = self.generate(prompts, steps + 1).perf_metrics.raw_metrics.m_new_token_times  # in milliseconds
        return (ends[steps] - ends[0]) / 1000


class OpenVino:
    """Has the methods that workload.py describes. A setting gives `weights`, `paged` and OpenVINO's properties."""

    def __init__(self, folders):
        self._folders, self._latest = folders, {}

    def _pipeline(self, weights, paged, **properties):
        """Keeps only the latest pipeline, since each takes over three times the memory of its weights."""
        if (key := (weights, paged, *properties.items())) not in self._latest:
            self._latest.clear()
            self._latest[key] = (Paged if paged else Stateful)(self._folders[weights], properties)
            self._latest[key].generate([list(range(40))], 2)  # the first pass packs the weights
        return self._latest[key]

    def prefill(self, prompts, **setting):
        pipeline = self._pipeline(**setting)
        started = time.perf_counter()
        pipeline.generate(prompts, 1)
        return sum(map(len, prompts)) / (time.perf_counter() - started)

    def decode(self, prompts, steps, **setting):
        return len(prompts) * steps / self._pipeline(**setting).decode_seconds(prompts, steps)

    def perplexity(self, prompts, weights, paged, **properties):
        """Only the paged pipeline can score a prompt."""
        self._latest.clear()
        config = genai.SchedulerConfig()
        config.max_num_batched_tokens = len(prompts[0])
        pipeline = genai.ContinuousBatchingPipeline(self._folders[weights], config, "CPU", properties)
        logprobs = []
        for index, prompt in enumerate(prompts):
            handle = pipeline.add_request(index, _tensor([prompt]), _greedy(0, echo=True, logprobs=1))
            while pipeline.has_non_finished_requests():
                pipeline.step()
            found = handle.read_all()[0]
            if found.generated_ids != prompt:
                raise RuntimeError("OpenVINO did not score the whole prompt")
            logprobs += found.generated_log_probs[1:]
        return float(np.exp(-np.mean(logprobs)))

    def weight_bytes(self, weights, **_):
        return Path(self._folders[weights], "openvino_model.bin").stat().st_size
