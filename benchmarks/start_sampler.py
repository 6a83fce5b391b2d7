"""For start.py: runs a `runner-core` command while sampling its stack, and saves the seconds of each part."""

import gc
import json
import signal
import sys
import time
from collections import Counter
from pathlib import Path

INTERVAL = 0.01
PACKAGES = "torch", "vllm", "transformers"  # whose imports are shown apart
# A sample belongs to the innermost frame that one of these describes: (part of the file's path, function or any).
PARTS = {
    "requests to the hub": [("/httpx", None), ("/huggingface_hub/_snapshot_download.py", None)],
    "inspecting the model's class in a subprocess": [("/models/registry.py", "_run_in_subprocess")],
    "configuration": [("/arg_utils.py", None)],
    "tokenizer and chat template": [("/vllm/tokenizers/", None), ("/vllm/renderers/", None)],
    "building the model and reading weights": [("/bridge/worker.py", "load_model")],
    "packing weights": [("/bridge/model/conversion.py", "convert_children")],
    "memory plan": [("/bridge/worker.py", "determine_available_memory")],
    "KV cache": [("/bridge/worker.py", "initialize_from_config")],
    "capturing graphs": [("/bridge/worker.py", "compile_or_warm_up_model")],
    "answering": [("/llm_engine.py", "step")],
}

seconds = Counter()
last, collecting = time.perf_counter(), None


def part_of(frame):
    while frame:
        path, function = frame.f_code.co_filename, frame.f_code.co_name
        package = frame.f_globals.get("__name__", "").partition(".")[0]  # code that `exec` runs may have none
        if function == "<module>" and package not in ("", "__main__"):
            return f"importing {package if package in PACKAGES else 'other packages'}"
        for part, places in PARTS.items():
            if any(folder in path and name in (None, function) for folder, name in places):
                return part
        frame = frame.f_back
    return "the rest"


def sample(_, frame):
    global last
    if collecting is None:
        now = time.perf_counter()
        elapsed, last = now - last, now
        seconds[part_of(frame)] += elapsed


def time_collection(phase, _):
    """Moves a collection's time out of the sample that it falls in."""
    global last, collecting
    if phase == "start":
        collecting = time.perf_counter()
    else:
        elapsed = time.perf_counter() - collecting
        seconds["garbage collection"] += elapsed
        last, collecting = last + elapsed, None


if __name__ == "__main__":
    output = Path(sys.argv.pop(1))
    gc.callbacks.append(time_collection)
    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, INTERVAL, INTERVAL)
    from runner_core.cli import main

    status = main()
    signal.setitimer(signal.ITIMER_REAL, 0)
    gc.callbacks.remove(time_collection)
    output.write_text(json.dumps(seconds))
    sys.exit(status)
