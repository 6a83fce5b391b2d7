"""Real vLLM engines on our worker, in this process."""

from contextlib import contextmanager

import pytest
import torch
from transformers import PreTrainedConfig
from vllm import LLM, SamplingParams
from vllm.model_executor.models import ModelRegistry

import runner_core
from support import garbage
from support.checkpoints import SMOLLM

TINY = {"dtype": "float32", "block_size": 16, "max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 64}
DECODE_ONLY = {"mode": "full_decode_only"}  # where a test must see which batches count as decoding
FEW_GRAPHS = {"graph": {"sizes": [4], "token_sizes": [64]}}  # for a real model, whose graphs are slow to capture
SAMPLER_STEPS = {"mask_logits", "penalize_logits", "sample_logits", "verify_drafts"}  # portable on cpu
DRAFT_CLASSES = "DeepSeekMTPModel", "DeepseekV32MTPModel", "EagleLlamaForCausalLM", "Eagle3LlamaForCausalLM"
DRAFT_CLASSES += "DFlashDraftModel", "Qwen3DSparkModel"


def greedy(max_tokens=12, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 3, **options})


def load_class_here(*architectures):
    """vLLM would inspect each new model class in a process of its own, which takes 20 s."""
    for name in filter(ModelRegistry.models.__contains__, architectures):  # the others run transformers' code
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@torch.inference_mode()
def _poison(worker):
    for pages in worker._access.pages:
        # Bytes of all ones are NaN as FP8, as a scale and in a recurrent state.
        pages.fill_(torch.nan if pages.is_floating_point() else -1 if pages.is_signed() else 255)
    for path in worker.runner.paths:
        for chunk in getattr(path.pool, "_handle", path.pool)._chunks:  # an emulated device's pool is a host's inside
            chunk.bytes[: chunk.peak] = 255


class Engine:
    def __init__(self, llm):
        self.llm = llm

    def on_ranks(self, function, *arguments):
        """Each rank's result of `function(worker, *arguments)`, or of the worker's method of that name."""
        return self.llm.collective_rpc(function, args=arguments)

    @property
    def worker(self):
        return self.on_ranks(lambda wrapper: wrapper.worker)[0]

    @property
    def runner(self):
        return self.worker.runner

    @property
    def stats(self):
        return self.on_ranks("runner_stats")[0]

    def poison(self):
        """Unwritten KV and the graphs' memory become NaN, which spreads if anything reads it."""
        self.on_ranks(_poison)

    def forget_prefixes(self):
        """Only a connector can bring them back. A short request first lets it finish its stores."""
        self.generate([[3]], greedy(2))
        assert self._reset_prefix_cache()

    def _reset_prefix_cache(self):
        return self.llm.reset_prefix_cache()

    def sleep_and_wake(self, level):
        self.llm.sleep(level)
        self.llm.wake_up()

    def generate(self, prompts, params=None, **options):
        prompts = [{"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt for prompt in prompts]
        return self.llm.generate(prompts, params or greedy(), use_tqdm=False, **options)

    def tokens(self, prompts, params=None):
        return [list(output.outputs[0].token_ids) for output in self.generate(prompts, params)]

    def add(self, request_id, prompt, params=None):
        self.llm.llm_engine.add_request(request_id, {"type": "token", "prompt_token_ids": prompt}, params or greedy())

    def step(self, count=1):
        """The requests that finished."""
        return [output for _ in range(count) for output in self.llm.llm_engine.step() if output.finished]

    def drain(self):
        finished = []
        while self.llm.llm_engine.has_unfinished_requests():
            finished += self.step()
        return finished


def arguments_for(model, profile=None, **overrides):
    profile = profile or {}
    if isinstance(profile, dict):
        profile = {**profile, "graph": {"sizes": [1, 2, 4, 8], **profile.get("graph", {})}}
    load_class_here(*DRAFT_CLASSES, *PreTrainedConfig.get_config_dict(model)[0]["architectures"])
    defaults = {**TINY, "skip_tokenizer_init": model != SMOLLM}
    garbage.collect_and_freeze()
    return runner_core.engine_args(profile, model=model, **{**defaults, **overrides})


@contextmanager
def engine(model, profile=None, *, poison=True, **overrides):
    llm = LLM(**arguments_for(model, profile, **overrides))
    try:
        running = Engine(llm)
        if poison:
            running.poison()
        yield running
    finally:
        llm.llm_engine.engine_core.shutdown()


def refused(message, model, profile=None, **flags):
    with pytest.raises(ValueError, match=message), engine(model, profile, **flags):
        pass
