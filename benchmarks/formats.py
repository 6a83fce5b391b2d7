"""The formats that dense.py leaves out, beside 16 bits: speed, perplexity, and the memory that loading takes."""

import json
import os
import sys
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness import GRANITE, LARGER, LOCAL, compare, interleaved, ours, report, run, run_parts
from workload import windows

FLAGS = {"dtype": "bfloat16", "max_model_len": 1100, "max_num_seqs": 8}
# name: (profile, flags)
FORMATS = {
    "16 bits": ({}, {}),
    "int8": ({"weights": {"quantize": "int8"}}, {}),
    "FP8": ({}, {"quantization": "fp8"}),
    "int4": ({"weights": {"quantize": "int4"}}, {}),
    "int4, unrounded inputs": ({"weights": {"quantize": "int4", "activations": "none"}}, {}),
    "16 bits, int8 cache": ({}, {"kv_cache_dtype": "int8_per_token_head"}),
    "16 bits, FP8 cache": ({}, {"kv_cache_dtype": "fp8"}),
}


def _engine(model, name, **more):
    profile, flags = FORMATS[name]
    return ours(model, {**profile, **more}, **FLAGS, **flags)


def speed(rounds):
    names = [name for name in FORMATS if name not in ("FP8", "16 bits, FP8 cache")]
    with ExitStack() as stack:
        engines = {name: stack.enter_context(_engine(LARGER, name)) for name in names}
        workload = {"batch_sizes": [1, 8], "prompt_tokens": 128, "new_tokens": 64}
        for engine in engines.values():
            engine("throughput", batch_sizes=[1], prompt_tokens=16, new_tokens=4)
        results = interleaved({name: partial(e, "throughput", **workload) for name, e in engines.items()}, rounds)
    for name in names[1:]:
        compare(LARGER, (name, results[name]), {"16 bits": results["16 bits"]})


def perplexity(_rounds):
    """The tokens are those on which dense.py scores the peers."""
    columns = {}
    for model in (LARGER, GRANITE):
        for name in FORMATS:
            with _engine(model, name, graph={"mode": "none"}) as engine:
                columns.setdefault(model, {})[name] = engine("perplexity", prompts=windows(model))
    rows = [
        [name, *(f"{found[name]:.3f} ({found[name] / found['16 bits'] - 1:+.1%})" for found in columns.values())]
        for name in FORMATS
    ]
    report("Perplexity", ["", *columns], rows)


def _private_bytes():
    """A checkpoint's mapped pages are left out, since the system can drop them at any time."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("RssAnon", "RssShmem")))


def _measure_loading(model, weights):
    """Prints the weights' bytes, what loading kept, and its peak. It needs a process of its own."""
    from vllm import LLM

    import runner_core
    from runner_core.bridge import worker

    load, samples, done = worker.load_models, [], threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(_private_bytes())

    def measured(*arguments):
        before = _private_bytes()
        threading.Thread(target=sample, daemon=True).start()
        models = load(*arguments)
        done.set()
        layers = arguments[0].model_config.get_total_num_hidden_layers()
        print(json.dumps([models.weight_bytes, layers, max(samples) - before]), flush=True)
        os._exit(0)

    worker.load_models = measured
    LLM(model, **runner_core.engine_args({"weights": weights}, **FLAGS))


def memory(_rounds):
    """The two stored formats are packed by compressed-tensors. A layer is taken as an equal share of the weights."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from huggingface_hub import snapshot_download

    from support.compressed import compressed

    os.environ.update(LOCAL, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    folder, rows = snapshot_download(LARGER, allow_patterns=["*.json", "*.safetensors"]), []
    cases = {f"{model}, {to}": (model, {"quantize": to}) for model in (LARGER, GRANITE) for to in ("int8", "int4")}
    cases |= {f"{LARGER}, stored as {name}": (compressed(folder, name)[0], {}) for name in ("w4a16", "nvfp4")}
    for name, (model, weights) in cases.items():
        size, layers, peak = json.loads(run(sys.executable, __file__, model, json.dumps(weights)).splitlines()[-1])
        on_disk = f"{Path(model, 'model.safetensors').stat().st_size / 2**20:.0f}" if not weights else ""
        rows.append([name, on_disk, size / 2**20, f"{peak / 2**20:.0f}", f"{(peak - size / layers) / size:.2f}x"])
    report("Loading", ["MiB", "on disk", "in memory", "peak", "peak less a layer"], rows)


if __name__ == "__main__":
    if len(sys.argv) == 3 and not sys.argv[1].startswith("-"):
        _measure_loading(sys.argv[1], json.loads(sys.argv[2]))
    else:
        run_parts(__doc__, [speed, perplexity, memory])
