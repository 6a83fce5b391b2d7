"""What one trial does, how trials are drawn, and how a failing one is made smaller."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from attrs import NOTHING, evolve, fields, frozen

from runner_strategies import GraphMode

Family = Literal["gqa", "mla", "sfa"]
MAX_LEN, LONG_PROMPT = 40, 30
MAX_REQUESTS = 4
MODES: tuple[GraphMode, ...] = "full_decode_only", "full", "full_decode_only", "piecewise", "none"


def _call(record: Any) -> str:
    """The constructor call that makes the record, without defaults."""
    values = ((field.name, getattr(record, field.name), field.default) for field in fields(type(record)))
    return f"{type(record).__name__}({', '.join(f'{k}={v!r}' for k, v, default in values if v != default)})"


@frozen(repr=False)
class Request:
    prompt: int  # tokens
    output: int
    arrives: int = 0  # at this step
    cached: int = 0  # tokens that another request has left in the cache
    received: bool = False  # from a connector: all but the last token
    preempted_after: int = 0  # this many output tokens; 0 for never
    reuses_id: bool = False  # of the request before it, as soon as that has finished

    __repr__ = _call


@frozen(repr=False)
class Case:
    family: Family
    requests: tuple[Request, ...]
    chunk: int = 64  # tokens in a step
    graphs: GraphMode = "none"
    update: str | None = None
    proposer: str | None = None
    drafts: int = 1
    adaptive: bool = False
    overlapped: bool = False  # the scheduler learns of rejected drafts a step late
    interleave: int = 1
    context: int = 0  # instead of a schedule, measure the memory of one chunk at the end of this many tokens

    __repr__ = _call


def draw(
    index: int, families: Sequence[Family], updates: Sequence[str | None], proposers: Sequence[str | None], lead: int
) -> Case:
    """The choices take turns, and the schedule is random with `index` as its seed."""
    rng = random.Random(index)

    def request() -> Request:
        prompt = rng.choice([1, 2, 3, 4, 5, 9, 13, 17, 22, 30, MAX_LEN - 3, MAX_LEN - 1])
        output = min(rng.randint(2, 12), MAX_LEN - prompt)
        prompt += lead * (prompt >= LONG_PROMPT)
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
    return [{f.name: f.default} for f in fields(type(record)) if f.default not in (NOTHING, getattr(record, f.name))]


def simpler(case: Case, keep: str | None) -> Iterator[Case]:
    """Cases one step smaller, the boldest first. The field `keep` names what is being checked."""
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
            if smaller.cached < smaller.prompt and smaller.received < smaller.prompt:
                yield evolve(case, requests=(*requests[:index], smaller, *requests[index + 1 :]))
