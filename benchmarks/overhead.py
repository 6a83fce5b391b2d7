"""What a step costs beside the model's kernels, and what sampling adds."""

from functools import partial

from harness import NEXT_TO_NOTHING, SMALL, compare, interleaved, ours, report, run_parts

TURNS = 7  # repeats in each round, because these runs are short and the differences are small


def _decode(engine, requests=1, prompt_tokens=128, new_tokens=64, **sampling):
    return engine("decode_only", batch_sizes=[requests], prompt_tokens=prompt_tokens, new_tokens=new_tokens, **sampling)


def step(rounds):
    def laps(engine, requests, prompt_tokens, new_tokens):
        _decode(engine, requests, prompt_tokens, new_tokens)
        return engine("on_worker", name="read_stopwatch", requests=requests)

    timed = {"worker_extension_cls": "stopwatch.Stopwatch"}
    tiny = {**NEXT_TO_NOTHING, "vocab_size": 64, "max_position_embeddings": 1 << 17}
    nothing = {"load_format": "dummy", "hf_overrides": tiny, "skip_tokenizer_init": True, **timed}
    with (
        ours(SMALL, **timed) as real,
        ours(SMALL, max_model_len=256, **nothing) as short,
        ours(SMALL, max_model_len=1 << 17, **nothing) as long,
    ):
        for engine in (real, short, long):
            engine("on_worker", name="start_stopwatch")
        runs = {
            "SmolLM2-135M, 1 request": partial(laps, real, 1, 128, 32),
            "SmolLM2-135M, 256 requests": partial(laps, real, 256, 2, 12),
            "next to no weights, max_model_len 256, 1 request": partial(laps, short, 1, 128, 100),
            "the same, max_model_len 131,072": partial(laps, long, 1, 128, 100),
            "the same, 4,096 tokens of context": partial(laps, long, 1, 4096, 100),
            "next to no weights, max_model_len 256, 256 requests": partial(laps, short, 256, 2, 64),
            "the same, max_model_len of 131,072": partial(laps, long, 256, 2, 64),
        }
        results = interleaved(runs, TURNS * rounds)
    rows = [[name, *(1e6 * seconds for seconds in figures.values())] for name, figures in results.items()]
    report("A decode step", ["microseconds", "ours, outside kernels", "of which hook dispatch"], rows)


def sampling(rounds):
    def both(engine, **options):
        return _decode(engine, 1, **options) | _decode(engine, 32, new_tokens=16, **options)

    with ours(SMALL) as engine:
        runs = {"top-p": partial(both, engine, temperature=0.8, top_p=0.9), "greedy": partial(both, engine)}
        results = interleaved(runs, TURNS * rounds)
    compare("Temperature 0.8 with top-p 0.9", ("top-p", results["top-p"]), {"greedy": results["greedy"]})


if __name__ == "__main__":
    run_parts(__doc__, [step, sampling])
