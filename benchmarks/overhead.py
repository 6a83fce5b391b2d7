"""What a step costs beside the model's kernels, and what sampling adds."""

from functools import partial

from harness import IN_PROCESS, NEXT_TO_NOTHING, SMALL, compare, interleaved, ours, report, run_parts

TURNS = 3  # repeats in each round, because these runs are short and the differences are small
TIMED = {"worker_extension_cls": "stopwatch.Stopwatch"}
# Requests, and the tokens of each one's prompt and output.
WORKLOADS = {"1 request": (1, 128, 64), "8 requests": (8, 16, 32), "32 requests": (32, 16, 32)}


def _engine(**arguments):
    """It captures only the graphs that are timed, so it starts sooner."""
    return ours(SMALL, {"graph": {"mode": "full_decode_only", "sizes": [1, 8, 32, 256]}}, **arguments)


def _decode(engine, requests=1, prompt_tokens=128, new_tokens=64, **sampling):
    return engine("decode_only", batch_sizes=[requests], prompt_tokens=prompt_tokens, new_tokens=new_tokens, **sampling)


def _read_after_decoding(engine, reading, requests, prompt_tokens, new_tokens):
    _decode(engine, requests, prompt_tokens, new_tokens)
    return engine("on_worker", name=reading, requests=requests)


def _with_every_hook(engine, run):
    """As in a step that changes the batch, or with a plugin whose hooks cannot be skipped."""
    engine("on_worker", name="allow_steady_decoding", allowed=False)
    figures = run()
    engine("on_worker", name="allow_steady_decoding", allowed=True)
    return figures


def _in_microseconds(results):
    return [[name, *(1e6 * seconds for seconds in figures.values())] for name, figures in results.items()]


def step(rounds):
    tiny = {**NEXT_TO_NOTHING, "vocab_size": 64, "max_position_embeddings": 1 << 17}
    nothing = {"load_format": "dummy", "hf_overrides": tiny, "skip_tokenizer_init": True, "max_model_len": 1 << 17}
    with (
        _engine(**TIMED) as real,
        _engine(environment=IN_PROCESS, async_scheduling=False, **TIMED) as alone,
        _engine(**nothing, **TIMED) as empty,
    ):
        for engine in (engines := (real, alone, empty)):
            engine("on_worker", name="start_stopwatch")
        on_real, on_alone, on_empty = (partial(partial, _read_after_decoding, e, "read_stopwatch") for e in engines)
        runs = {
            **{f"SmolLM2-135M, {name}": on_real(*workload) for name, workload in WORKLOADS.items()},
            "SmolLM2-135M, 256 requests": on_real(256, 2, 12),
            "SmolLM2-135M in its caller's process, 1 request": on_alone(*WORKLOADS["1 request"]),
            "SmolLM2-135M without steady decoding, 1 request": partial(
                _with_every_hook, real, on_real(*WORKLOADS["1 request"])
            ),
            "next to no weights, max_model_len 131,072, 1 request": on_empty(1, 128, 100),
            "the same, 4,096 tokens of context": on_empty(1, 4096, 100),
        }
        results = interleaved(runs, TURNS * rounds)
    headings = ["microseconds", "ours, outside kernels", "of which hook dispatch"]
    report("A decode step", headings, _in_microseconds(results))


def gap(rounds):
    with _engine(**TIMED) as engine:
        engine("on_worker", name="watch_replays")
        runs = {name: partial(_read_after_decoding, engine, "read_replays", *work) for name, work in WORKLOADS.items()}
        results = interleaved(runs, TURNS * rounds)
    headings = ["microseconds", "between replays", "in a replay"]
    report("A decode step of SmolLM2-135M in vllm.LLM, by the wall clock", headings, _in_microseconds(results))


def process(rounds):
    with ours(SMALL, "cpu-int8") as apart, ours(SMALL, "cpu-int8", IN_PROCESS, async_scheduling=False) as alone:
        results = interleaved({"apart": partial(_decode, apart), "alone": partial(_decode, alone)}, TURNS * rounds)
    compare("SmolLM2-135M at 8 bits", ("second process", results["apart"]), {"caller's process": results["alone"]})


def sampling(rounds):
    def both(engine, **options):
        return _decode(engine, 1, **options) | _decode(engine, 32, 16, 16, **options)

    with _engine() as engine:
        runs = {"top-p": partial(both, engine, temperature=0.8, top_p=0.9), "greedy": partial(both, engine)}
        results = interleaved(runs, TURNS * rounds)
    compare("Temperature 0.8 with top-p 0.9", ("top-p", results["top-p"]), {"greedy": results["greedy"]})


if __name__ == "__main__":
    run_parts(__doc__, [step, gap, process, sampling])
