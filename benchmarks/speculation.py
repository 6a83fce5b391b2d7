"""What each proposer gains or costs on SmolLM2, against the same engine without one."""

import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median

import questions
from fit_eagle import fit
from harness import IN_PROCESS, LARGER, SMALL, ours, report, run_parts
from heads import trained
from questions import chat
from runner_plugins.proposers.text_index import TextIndex, doubling_lengths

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
# An agent does the same few jobs again and again, each time for another table. No prompt shows the answer's form.
JOBS = (
    ("Write a Python function that gets a row of the {} table by id from SQLite, and logs errors.", "```python\n"),
    ("Write a Flask route that deletes an entry of {} by id, and returns 404 if there is none.", "```python\n"),
    ("Write the JSON schema of a tool that searches {} by name, date and status.", "```json\n"),
)
EARLIER_TABLES, NEW_TABLES = ("orders", "users", "invoices"), ("tickets", "shipments")
LIMITS = {"max_model_len": 1024, "max_num_seqs": 32, "enable_prefix_caching": False}
NEW_TOKENS = 81
TURN_SECONDS = 0.25


def decode_rates(engines, workload, batches, salt):
    """Each engine's rate over the batches. Engines take turns within a batch, so that a busy host slows all alike."""
    tokens, seconds = Counter(), Counter()
    if workload.startswith("agent") and "suffix" in engines:  # no other proposer learns from earlier requests
        engines["suffix"]("generate", prompts=jobs(EARLIER_TABLES), max_tokens=NEW_TOKENS, cache_salt=salt)
    for batch in batches:
        running = dict(engines)
        for engine in engines.values():
            engine("begin", prompts=batch, new_tokens=NEW_TOKENS, cache_salt=salt)
        while running:
            for name, engine in list(running.items()):
                more_tokens, more_seconds, is_full = engine("proceed", seconds=TURN_SECONDS)
                tokens[name] += more_tokens
                seconds[name] += more_seconds
                if not is_full:
                    del running[name]
    return {name: tokens[name] / seconds[name] for name in engines}


def versus(target, profiles, workloads, rounds):
    """Prints a comparison of an engine for each of `profiles` with one that has no proposer."""
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(ours(target, profile, IN_PROCESS, **LIMITS))
            for name, profile in {"none": None, **profiles}.items()
        }
        for engine in engines.values():
            engine("generate", prompts=[chat("Hello")], max_tokens=8)
        # A salt for each round keeps `suffix` from drafting a text that it has seen in the round before.
        results = {
            workload: [decode_rates(engines, workload, batches, f"{workload} {each}") for each in range(rounds)]
            for workload, batches in workloads.items()
        }
        stats = {name: engines[name]("stats") for name in profiles}
    rows = []
    for name, (workload, runs) in product(profiles, results.items()):
        ratios = [run[name] / run["none"] for run in runs]
        rates = (median(run[each] for run in runs) for each in (name, "none"))
        rows.append([name, workload, *rates, f"{median(ratios):.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}"])
    report(target, ["Proposer", "Workload, requests", "tokens/s", "Without", "Ratio", "Range"], rows)
    for name, own in stats.items():
        counts = zip(own["accepted_by_position"][:4], own["drafted_by_position"], strict=False)
        print(f"{name} had accepted, by position:", ", ".join(f"{accepted} of {made}" for accepted, made in counts))


def proposer(name, **options):
    return {"strategies": {"proposer": name}, "plugins": {name: options}}


def free_text():
    asked = questions.for_testing()
    return {"free text, 1": [[prompt] for prompt in asked[::9]], "free text, 32": [asked]}


def jobs(tables):
    return [chat(job.format(table), answer) for table in tables for job, answer in JOBS]


def lookups(rounds):
    workloads = {f"{name}, 1": [[chat(*turn)]] for name, turn in COPYING.items()}
    workloads["agent, 1"] = [[prompt] for prompt in jobs(NEW_TABLES)]
    versus(LARGER, {"ngram": "ngram", "suffix": "suffix"}, workloads | free_text(), rounds)


def draft_model(rounds):
    profiles = {"draft_model": proposer("draft_model", model=SMALL)}
    profiles["draft_model in int4"] = proposer("draft_model", model=SMALL, quantize="int4")
    versus(LARGER, profiles, free_text(), rounds)


def heads(rounds):
    tokens = {"eagle3": 3, "dspark": 3, "dflash": 4}
    versus(
        LARGER, {name: proposer(name, model=trained(name), tokens=n) for name, n in tokens.items()}, free_text(), rounds
    )


def eagle(rounds):
    """`speculators` does not train this older kind of head."""
    asked = questions.for_training()[:: len(questions.TRAINING_FORMS) + 5]
    with ours(SMALL, **LIMITS) as plain:
        answers = plain("generate", prompts=asked, max_tokens=140)
    with tempfile.TemporaryDirectory() as folder:
        texts = [(prompt + answer)[:160] for prompt, answer in zip(asked, answers, strict=True)]
        fit(SMALL, texts, Path(folder), seconds=120)
        versus(SMALL, {"eagle": proposer("eagle", model=folder)}, free_text(), rounds)


def step_microseconds(tokens, length, shortest, longest):
    """The median time to add one token to an index of `length` tokens, and to look the newest up."""
    text, times = TextIndex(doubling_lengths(shortest, min(longest, 16))), []
    text.extend(tokens[:length])
    for token in tokens[length : length + 500]:
        started = time.perf_counter()
        text.extend([token])
        text.longest_matches(text.tokens[-longest:])
        times.append(time.perf_counter() - started)
    return median(times) * 1e6


def long_texts(rounds):
    """The tokens are those of this project's source, and of a text that has only four different ones."""
    files = sorted(Path(__file__).parents[1].glob("runner_core/**/*.py"))
    texts = {"source code": chat("".join(path.read_text() for path in files))}
    texts["four tokens"] = random.Random(0).choices(range(4), k=129_000)
    rows = []
    for name, matches in {"ngram": (3, 6), "suffix": (2, 24)}.items():
        for kind, tokens in texts.items():
            assert len(tokens) >= 129_000
            times = [
                median(step_microseconds(tokens, length, *matches) for _ in range(rounds))
                for length in (1_000, 16_000, 128_000)
            ]
            started = time.perf_counter()
            TextIndex(doubling_lengths(matches[0], min(matches[1], 16))).extend(tokens[:128_000])
            rows.append([name, kind, *times, (time.perf_counter() - started) * 1e3])
    report("A step's lookup", ["Index", "Text", "µs at 1k", "at 16k", "at 128k", "ms to index 128k"], rows)


if __name__ == "__main__":
    run_parts(__doc__, [lookups, long_texts, draft_model, heads, eagle])
