"""What each proposer gains or costs on SmolLM2, against the same engine without one."""

import tempfile
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import harmonic_mean

from transformers import AutoTokenizer

from fit_eagle import fit
from harness import LARGER, SMALL, compare, interleaved, ours, report, run_parts

PASSAGE = (
    "The harbour closes to large ships when the wind passes forty knots. Pilots must then bring every vessel under "
    "their care to the outer anchorage, report its position to the tower, and wait for the signal to return. Small "
    "boats may stay at the inner quay if they are tied at both ends and someone remains on board. The harbour master "
    "decides when the danger is over, and announces it by radio and by raising a green flag above the customs house."
)
CODE = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
        else:
            raise ValueError("quantity must be positive")
    if total > 100:
        total = total - total * 0.05
    return round(total * (1 + tax_rate), 2)"""
# Each entry is a request and the first words of its answer. Those words keep such a small model on the task.
COPYING = {
    "quoting": (f"Repeat this text exactly.\n\n{PASSAGE}", "The harbour closes"),
    "editing": (f"Rename the function to order_total.\n\n```python\n{CODE}\n```", "```python\ndef order_total("),
}
FORMS = (
    "Explain {} to a beginner.",
    "Write a short story about {}.",
    "Why does {} matter?",
    "Describe the history of {}.",
)
TRAINING_TOPICS = [
    *("gravity", "music", "farming", "chess", "trade", "weather", "poetry", "medicine", "travel", "cooking"),
    *("language", "money", "electricity", "education", "friendship", "football", "painting", "sleep", "democracy"),
    *("the ocean", "the moon", "computing", "photography", "sailing", "mining", "theatre", "geometry", "printing"),
    *("fishing", "navigation", "architecture", "recycling"),
]
TEST_TOPICS = ["beekeeping", "glassmaking", "irrigation", "astronomy", "pottery", "forestry", "weaving", "cartography"]
LIMITS = {"max_model_len": 1024, "max_num_seqs": 32, "enable_prefix_caching": False}
NEW_TOKENS = 81
load_tokenizer = cache(AutoTokenizer.from_pretrained)


def chat(text, answer=""):
    tokenizer = load_tokenizer(SMALL)
    turn = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
    return tokenizer.encode(turn + answer)


def questions(topics):
    return [chat(form.format(topic)) for topic, form in product(topics, FORMS)]


def decode_rates(engine, workloads):
    """Returns each workload's decode rate. A workload is a list of batches, which run one after another."""
    return {
        name: harmonic_mean([engine("decode_rate", prompts=batch, new_tokens=NEW_TOKENS) for batch in batches])
        for name, batches in workloads.items()
    }


def versus(title, plain, engines, workloads, rounds):
    """Prints a comparison of each of `engines` with `plain`, the engine without a proposer."""
    for engine in (plain, *engines.values()):
        engine("generate", prompts=[chat("Hello")], max_tokens=8)
    runs = {name: partial(decode_rates, engine, workloads) for name, engine in {"none": plain, **engines}.items()}
    results = interleaved(runs, rounds)
    for name in engines:
        compare(title, (name, results[name]), {"no proposer": results["none"]})


def proposer(name, **options):
    return {"strategies": {"proposer": name}, "plugins": {name: options}}


def free_text():
    asked = questions(TEST_TOPICS)
    return {"free text, 1": [[prompt] for prompt in asked[::9]], "free text, 32": [asked]}


def ngram(rounds):
    workloads = {f"{name}, 1": [[chat(*turn)]] for name, turn in COPYING.items()} | free_text()
    with ours(SMALL, **LIMITS) as plain, ours(SMALL, "ngram", **LIMITS) as engine:
        versus("SmolLM2-135M", plain, {"ngram": engine}, workloads, rounds)


def draft_model(rounds):
    workloads = {
        "quoting, 1": [[chat(*COPYING["quoting"])]],
        **{name: batches[:2] for name, batches in free_text().items()},
    }
    with ours(LARGER, **LIMITS) as plain, ours(LARGER, proposer("draft_model", model=SMALL), **LIMITS) as engine:
        versus("SmolLM2-360M drafted by the 135M", plain, {"draft_model": engine}, workloads, rounds)
        stats = engine("stats")
    print(f"\n{stats['accepted']} of {stats['drafted']} drafts were accepted.")


def eagle(rounds):
    with ExitStack() as stack:
        folder, plain = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            stack.enter_context(ours(SMALL, **LIMITS)),
        )
        asked = questions(TRAINING_TOPICS)
        answers = plain("generate", prompts=asked, max_tokens=140)
        fit(
            SMALL, [(prompt + answer)[:160] for prompt, answer in zip(asked, answers, strict=True)], folder, seconds=120
        )

        fixed, rows = proposer("eagle", model=str(folder), adaptive=False), []
        for mode in ("full_decode_only", "none"):
            with ours(SMALL, {**fixed, "graph": {"mode": mode}}, **LIMITS) as engine:
                engine("generate", prompts=questions(TEST_TOPICS)[::4], max_tokens=NEW_TOKENS)
                stats = engine("stats")
            counts = zip(stats["accepted_by_position"], stats["drafted_by_position"], strict=True)
            rows.append([mode, *(f"{accepted} of {drafted}" for accepted, drafted in counts)])
        report("Eagle drafts accepted, on topics that the head has not seen", ["graph mode", "1st", "2nd", "3rd"], rows)
        engine = stack.enter_context(ours(SMALL, proposer("eagle", model=str(folder)), **LIMITS))
        versus("SmolLM2-135M", plain, {"eagle": engine}, free_text(), rounds)


if __name__ == "__main__":
    run_parts(__doc__, [ngram, draft_model, eagle])
