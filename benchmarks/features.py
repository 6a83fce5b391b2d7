"""What LoRA adapters cost, and what sleep gives back."""

import tempfile
import time
from contextlib import ExitStack
from statistics import median

import psutil
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from harness import IN_PROCESS, LARGER, SMALL, ours, report, run_parts
from questions import for_testing
from speculation import LIMITS, decode_rates

RANK = 16
WORKLOADS = {"1 request": (1, 1), "8, one adapter": (8, 1), "8, four adapters": (8, 4), "32, four adapters": (32, 4)}


def lora(rounds):
    """Each adapter changes all seven projections of every layer. An engine without --enable-lora is the baseline."""
    rows = []
    for model in (SMALL, LARGER):
        with ExitStack() as stack:
            settings = LoraConfig(r=RANK, target_modules="all-linear")
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings).save_pretrained(folder)
            flags = {"bare": {}, "lora": {"enable_lora": True, "max_loras": 4, "max_lora_rank": RANK}}
            engines = {
                name: stack.enter_context(ours(model, None, IN_PROCESS, **LIMITS, **own)) for name, own in flags.items()
            }
            engines["bare"].wait()
            for name, (requests, adapters) in WORKLOADS.items():
                engines["lora"]("use_adapters", folder=folder, count=adapters)
                runs = [decode_rates(engines, name, [for_testing()[:requests]], None) for _ in range(rounds)]
                costs = [1 - run["lora"] / run["bare"] for run in runs]
                rates = (median(run[each] for run in runs) for each in engines)
                rows.append(
                    [model.split("/")[1], name, *rates, f"{median(costs):.1%}", f"{min(costs):.1%} to {max(costs):.1%}"]
                )
    report(
        f"Decoding with adapters of rank {RANK}", ["Model", "Requests", "Bare, tokens/s", "LoRA", "Cost", "Range"], rows
    )


def sleep(_):
    rows = []
    with ours(LARGER, None, IN_PROCESS, enable_sleep_mode=True, kv_cache_memory_bytes=1 << 30, **LIMITS) as engine:

        def timed(method, **arguments):
            started = time.perf_counter()
            engine("on_llm", name=method, **arguments)
            return time.perf_counter() - started

        def resident_mib():
            return psutil.Process(engine.pid).memory_info().rss >> 20

        expected = engine("generate", prompts=for_testing()[:1], max_tokens=16)
        for level in (1, 2):
            awake, falling = resident_mib(), timed("sleep", level=level)
            asleep, waking = resident_mib(), timed("wake_up")
            if level == 2:
                started = time.perf_counter()
                engine("on_worker", name="reload_weights")
                waking += time.perf_counter() - started
            assert engine("generate", prompts=for_testing()[:1], max_tokens=16) == expected
            rows.append([level, awake, asleep, resident_mib(), falling, waking])
        planned = {name: size >> 20 for name, size in engine("stats")["memory"].items()}
    title = f"Sleep, with {planned['weights']} MiB of weights and {planned['kv_cache']} MiB of cache"
    report(title, ["Level", "Awake, MiB", "Asleep", "Awake again", "Seconds to sleep", "to wake"], rows)


if __name__ == "__main__":
    run_parts(__doc__, [lora, sleep])
