"""The conformance kit's test cases: what one holds, how they are generated, and how a failing one is shrunk."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from attrs import NOTHING, evolve, fields, frozen

from runner_strategies import GraphMode

Family = Literal["gqa", "mla", "sfa", "gdn", "kda", "mamba2", "short_conv"]
RECURRENT: tuple[Family, ...] = "gdn", "kda", "mamba2", "short_conv"  # these have one such layer, and one of gqa
MAX_LEN, LONG_PROMPT = 40, 30
MAX_REQUESTS = 4
MODES: tuple[GraphMode, ...] = "full_decode_only", "full", "full_and_piecewise", "piecewise", "none"


def _short_repr(record: Any) -> str:
    """Returns the constructor call that makes the record, without the arguments that have their default."""
    values = ((field.name, getattr(record, field.name), field.default) for field in fields(type(record)))
    arguments = ", ".join(f"{name}={value!r}" for name, value, default in values if value != default)
    return f"{type(record).__name__}({arguments})"


@frozen(repr=False)
class Request:
    """One request of a case, and what happens to it."""

    prompt: int
    """The number of prompt tokens."""
    output: int
    """The number of tokens to generate."""
    arrives: int = 0
    """The step at which it arrives."""
    cached: int = 0
    """The number of prompt tokens that it finds in the prefix cache."""
    received: bool = False
    """Whether a KV connector has delivered the cache for all but its last prompt token."""
    preempted_after: int = 0
    """It is preempted once, after this many output tokens. 0 means never."""
    reuses_id: bool = False
    """Whether it takes the id of the request before it, as soon as that one has finished."""

    __repr__ = _short_repr


@frozen(repr=False)
class Case:
    """One trial: an engine's settings, and the requests that run through it."""

    family: Family
    """The kind of attention, or of recurrent layer, that the toy model has."""
    requests: tuple[Request, ...]
    """The requests to run."""
    chunk: int = 64
    """The most tokens in one step."""
    graphs: GraphMode = "none"
    """The graph mode."""
    update: str | None = None
    """The name of the graph-update plugin, or None for the default."""
    proposer: str | None = None
    """The name of the proposer, or None for no drafts."""
    drafts: int = 1
    """The most drafts for a request in one step."""
    adaptive: bool = False
    """Whether the runner may ask for fewer drafts than that."""
    overlapped: bool = False
    """Whether to imitate async scheduling, in which the scheduler learns of rejected drafts one step late."""
    interleave: int = 1
    """The number of positions that each decode-context rank stores in turn."""
    context: int = 0
    """If it is not 0, no requests run. The case measures the memory of one chunk at the end of this many tokens."""

    __repr__ = _short_repr


def draw(
    index: int, families: Sequence[Family], updates: Sequence[str | None], proposers: Sequence[str | None], lead: int
) -> Case:
    """Returns case number `index`, which seeds its requests. Its settings cycle through the given choices.

    `lead` tokens are added to long prompts, so that they span several blocks on a backend whose blocks are large.
    """
    rng = random.Random(index)

    def request() -> Request:
        prompt = rng.choice([1, 2, 3, 4, 5, 9, 13, 17, 22, 30, MAX_LEN - 3, MAX_LEN - 1])
        output = min(rng.randint(2, 12), MAX_LEN - prompt)
        if prompt >= LONG_PROMPT:
            prompt += lead
        return Request(
            prompt,
            output,
            arrives=rng.choice([0, 0, 1, 3, 5]),
            cached=rng.choice([0, 0, rng.randrange(prompt)]),
            received=prompt > 1 and rng.random() < 0.2,
            preempted_after=rng.choice([0, 0, rng.randrange(output)]),
            reuses_id=rng.random() < 0.2,
        )

    return Case(
        families[index % len(families)],
        tuple(request() for _ in range(6)),
        chunk=rng.choice([7, 16, 16, 64]) + lead // 5 * 4,
        graphs=MODES[index % len(MODES)],
        update=updates[index // 2 % len(updates)],
        proposer=proposers[index // len(families) % len(proposers)],
        drafts=3,
        adaptive=index % 4 == 3,
        overlapped=index % 2 == 0,
        interleave=rng.choice([1, 2, 4]),
    )


def _back_to_defaults(record: Any) -> list[dict[str, Any]]:
    """Returns one change for each field that differs from its default, which resets that field."""
    return [{f.name: f.default} for f in fields(type(record)) if f.default not in (NOTHING, getattr(record, f.name))]


def simpler(case: Case, keep: str | None) -> Iterator[Case]:
    """Yields cases that are one step simpler, with the largest simplifications first.

    The field named `keep` selects the plugin under test, so it is never reset.
    """
    requests = case.requests
    for index in range(len(requests) if len(requests) > 1 else 0):
        yield evolve(case, requests=requests[:index] + requests[index + 1 :])
    yield from (evolve(case, **change) for change in _back_to_defaults(case) if keep not in change)
    for index, request in enumerate(requests):
        changes = _back_to_defaults(request)
        for name in ("output", "prompt"):
            value = getattr(request, name)
            changes += [{name: less} for less in sorted({1, value // 2, value - 1}) if 0 < less < value]
        for smaller in (evolve(request, **change) for change in changes):
            if smaller.cached < smaller.prompt and (smaller.prompt > 1 or not smaller.received):
                yield evolve(case, requests=(*requests[:index], smaller, *requests[index + 1 :]))
