"""Runs one engine in its own process, and answers method calls that arrive as JSON lines.

It also runs in a peer's environment, where runner-core is not installed.
"""

import json
import math
import os
import runpy
import sys
import time
from functools import cache, partial
from itertools import cycle, product
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean

THROUGHPUT = Path(__file__).parents[1] / "runner_core/bridge/commands/throughput.py"


class Vllm:
    """An engine behind `vllm.LLM`, with our runner or another."""

    def __init__(self, **arguments):
        from vllm import LLM

        self.llm = LLM(**arguments)
        self._timing = runpy.run_path(str(THROUGHPUT))
        self._prompts = cache(partial(self._timing["random_prompts"], self.llm))

    def throughput(self, **workload):
        return self._timing["measure"](self.llm, **workload)

    def decode_rate(self, prompts, new_tokens, **sampling):
        return self._timing["decode_rate"](self.llm, prompts, new_tokens, **sampling)

    def begin(self, prompts, new_tokens, cache_salt):
        """Runs until every request has a token. The engine must be in this process, so that it rests between calls."""
        self._arrivals = (counts for _, counts in self._timing["_arrivals"](self.llm, prompts, new_tokens, cache_salt))
        self._tokens, self._new_tokens = sum(next(filter(all, self._arrivals))), new_tokens

    def proceed(self, seconds):
        """Decodes for about that long. Returns the tokens and the seconds, and whether the batch is still full.

        As in `decode_rate`, the step in which the first request ends does not count.
        """
        before, started, spent = self._tokens, time.perf_counter(), 0.0
        while spent < seconds and max(counts := next(self._arrivals)) < self._new_tokens:
            self._tokens, spent = sum(counts), time.perf_counter() - started
        if spent < seconds:
            list(self._arrivals)
        return self._tokens - before, spent, spent >= seconds

    def decode_only(self, batch_sizes, prompt_tokens, new_tokens, **sampling):
        """Like `throughput`, but for decode only. It reuses its prompts, so the prefix cache saves their prefill."""
        batches = (self._prompts(requests, prompt_tokens) for requests in batch_sizes)
        return {f"decode, {len(batch)}": self.decode_rate(batch, new_tokens, **sampling) for batch in batches}

    def prefill(self, prompts):
        """This method, `decode`, `perplexity` and `weight_bytes` are those that workload.py describes."""
        started = time.perf_counter()
        list(self._timing["_arrivals"](self.llm, prompts, 1))
        return sum(map(len, prompts)) / (time.perf_counter() - started)

    def decode(self, prompts, steps):
        self.prefill(prompts)  # whatever the prefix cache lacks
        return self.decode_rate(prompts, steps + 2)  # the first step and the last are not timed

    def weight_bytes(self):
        return self.stats()["memory"]["weights"]

    def experts_in_a_step(self, prompts, steps):
        """Returns how many experts of a layer the batch needs in a step of `decode`, on average."""
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=steps + 1, ignore_eos=True, detokenize=False)
        outputs = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        chosen = [output.outputs[0].routed_experts[-steps:] for output in outputs]  # [steps, layers, top k] each
        places = product(range(steps), range(chosen[0].shape[1]))
        return fmean(len({expert for own in chosen for expert in own[place]}) for place in places)

    def generate(self, prompts, cache_salt=None, **sampling):
        """Returns the token ids generated for each prompt. Prompts are token ids too."""
        from vllm import SamplingParams

        params = SamplingParams(**{"temperature": 0, "ignore_eos": True, "detokenize": False, **sampling})
        requests = [{"prompt_token_ids": prompt, "cache_salt": cache_salt} for prompt in prompts]
        outputs = self.llm.generate(requests, params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    def perplexity(self, prompts):
        """Of all tokens but the first of each prompt."""
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        pairs = (zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True) for output in outputs)
        return math.exp(-fmean(found[token].logprob for pair in pairs for token, found in pair))

    def stats(self):
        return self.llm.collective_rpc("runner_stats")[0]

    def on_worker(self, name, **arguments):
        return self.llm.collective_rpc(name, kwargs=arguments)[0]

    def on_llm(self, name, **arguments):
        getattr(self.llm, name)(**arguments)

    def use_adapters(self, folder, count):
        """From now on, requests take turns at this many copies of an adapter."""
        from vllm.lora.request import LoRARequest

        engine, turns = self.llm.llm_engine, cycle(LoRARequest(str(n), n, folder) for n in range(1, count + 1))
        engine.add_request = lambda *request: type(engine).add_request(engine, *request, lora_request=next(turns))

    def stats_by_rank(self):
        return self.llm.collective_rpc("runner_stats")

    def worker_mib(self):
        """Returns the peak resident memory of the engine's process."""
        import psutil

        statuses = [Path(f"/proc/{child.pid}/status").read_text() for child in psutil.Process().children()]
        return max(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024

    def on_connector(self, **attributes):
        """The engine must be in this process."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        vars(get_kv_transfer_group()).update(attributes)

    def cache_tokens(self):
        return self.llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens


class Transformers:
    def __init__(self, model, dtype):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()

    def throughput(self, batch_sizes, prompt_tokens, new_tokens):
        import torch

        rates = {}
        for requests in batch_sizes:
            with torch.inference_mode():
                output = self.model(torch.randint(1000, (requests, prompt_tokens)), logits_to_keep=1)
                started = time.perf_counter()
                for _ in range(new_tokens - 1):
                    output = self.model(output.logits.argmax(-1), past_key_values=output.past_key_values)
            rates[f"decode, {requests}"] = requests * (new_tokens - 1) / (time.perf_counter() - started)
        return rates


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines write their logs to standard output
    kind = {"vllm": Vllm, "transformers": Transformers}.get(sys.argv[1]) or resolve_name(sys.argv[1])
    engine = kind(**json.loads(sys.argv[2]))
    print("{}", file=answers, flush=True)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(**arguments)), file=answers, flush=True)
