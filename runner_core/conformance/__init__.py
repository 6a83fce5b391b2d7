"""The conformance kit: seeded schedules on a toy model, against a plain recomputation. Needs no vLLM."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from attrs import asdict, evolve, frozen

from runner_core import registry
from runner_core.conformance.cases import Case, Family, draw, simpler
from runner_core.conformance.operations import wrong_operations
from runner_core.conformance.pair import Pair
from runner_core.conformance.rig import SCRIPTED, Subject
from runner_core.conformance.trial import failure_of
from runner_core.profile.reading import ProfileSource, load_profile
from runner_core.profile.schema import Profile
from runner_core.profile.structure import canonical
from runner_core.selection import choose_backend
from runner_strategies import Group, Refusal

SCHEDULES = 9
SHRINKING_SECONDS = 15
FAMILIES: tuple[Family, ...] = "gqa", "mla", "sfa"


@frozen
class Report:
    name: str
    case: Case | None = None  # the smallest that fails
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __str__(self) -> str:
        if self.passed:
            return f"{self.name}: passed"
        return f"{self.name}: FAILED: {self.failure}" + (f"\n  smallest failing case: {self.case}" if self.case else "")


def _families(subject: Subject) -> Sequence[Family]:
    if subject.kind.role != "attention":
        return FAMILIES
    served = [f for f in FAMILIES if "none of strategies" not in (failure_of(subject, Case(f, ()), Group()) or "")]
    if not served:
        raise Refusal(f"plugin '{subject.name}' serves none of the kit's models, which are {', '.join(FAMILIES)}")
    return served


def _cases(subject: Subject) -> list[Case]:
    role = subject.kind.role
    updates = [subject.name] if role == "graph_update" else [None, "host_params"]
    drafting = "ngram" if subject.sizes.lead else SCRIPTED  # which would ask the oracle too often for long texts
    proposers = [subject.name] if role == "proposer" else [drafting, "mtp", None]
    families = _families(subject)
    long_contexts = [Case(family, (), chunk=16, context=1024) for family in families if role == "attention"]
    return [draw(index, families, updates, proposers, subject.sizes.lead) for index in range(SCHEDULES)] + long_contexts


def _search(subject: Subject, run: Callable[[Case], str | None]) -> Report:
    if subject.kind.role == "backend":
        backend = subject.kind(registry.options_for(subject.name, subject.profile, subject.kind))
        if wrong := list(wrong_operations(backend, registry.load("reference")(None))):
            return Report(subject.name, failure="\n  ".join(["these operations differ from the reference:", *wrong]))
    for case in _cases(subject):
        if failure := run(case):
            return _shrunk(Report(subject.name, case, failure), subject, run)
    return Report(subject.name)


def _shrunk(report: Report, subject: Subject, run: Callable[[Case], str | None]) -> Report:
    keep = {"proposer": "proposer", "graph_update": "update"}.get(subject.kind.role)
    deadline = time.monotonic() + SHRINKING_SECONDS
    while report.case:
        candidates = (case for case in simpler(report.case, keep) if time.monotonic() < deadline)
        smaller = next((Report(report.name, case, failure) for case in candidates if (failure := run(case))), None)
        if smaller is None:
            break
        report = smaller
    return report


def _subject(plugin: str | type, profile: Profile) -> Subject:
    name = canonical(plugin if isinstance(plugin, str) else plugin.__name__)
    kind = registry.load(name) if isinstance(plugin, str) else registry.checked(name, plugin)
    return Subject(name, kind, evolve(profile, backend=name) if kind.role == "backend" else profile)  # type: ignore[arg-type]


def reports(plugins: Sequence[str | type], backend: str | None, source: ProfileSource) -> Iterator[Report]:
    profile = load_profile(source)
    if backend is not None:
        profile = load_profile({**profile.as_data(), "backend": backend})
    if not plugins:
        named: list[Any] = [value for value in asdict(profile.strategies).values() if value]
        plugins = [name for value in named for name in ([value] if isinstance(value, str) else value)]
        plugins.insert(0, choose_backend(profile)[0])
    for subject in [_subject(plugin, profile) for plugin in plugins]:
        if getattr(subject.kind, "axis", None):
            with closing(Pair(subject)) as pair:
                yield _search(subject, pair.failure_of)
        else:
            yield _search(subject, partial(failure_of, subject, group=Group()))


def check(*plugins: str | type, backend: str | None = None, profile: ProfileSource = None) -> None:
    """Fails a test with the smallest failing case of each plugin, given by name or as a class.

    Without any, it checks the backend and the plugins that the profile names.
    """
    __tracebackhide__ = True
    if failed := [str(report) for report in reports(plugins, backend, profile) if not report.passed]:
        raise AssertionError("\n".join(failed))
