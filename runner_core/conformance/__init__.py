"""The conformance kit: seeded schedules on a toy model, against a plain recomputation. Needs no vLLM."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from inspect import getmembers, isfunction
from typing import Any

from attrs import evolve, frozen

from runner_core import registry
from runner_core.conformance.cases import RECURRENT, Case, Family, draw, simpler
from runner_core.conformance.operations import predates_kernels, wrong_operations
from runner_core.conformance.pair import Pair
from runner_core.conformance.rig import SCRIPTED, Subject
from runner_core.conformance.trial import failure_of
from runner_core.profile.reading import ProfileSource, load_profile
from runner_core.profile.schema import Profile
from runner_core.profile.structure import canonical
from runner_core.selection import RECURRENT_LAYERS, choose_backend
from runner_strategies import Group, Refusal
from runner_strategies.hooks import PROJECT

SCHEDULES = 9
SHRINKING_SECONDS = 15
FAMILIES: tuple[Family, ...] = "gqa", "mla", "sfa"


@frozen
class Report:
    """What the kit found for one plugin or backend."""

    name: str
    case: Case | None = None  # the smallest that fails
    failure: str | None = None
    skipped: str | None = None  # why the kit could not check it

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __str__(self) -> str:
        if self.skipped:
            return f"{self.name}: not checked: {self.skipped}"
        if self.passed:
            return f"{self.name}: passed"
        return f"{self.name}: FAILED: {self.failure}" + (f"\n  smallest failing case: {self.case}" if self.case else "")


def _families(subject: Subject) -> Sequence[Family]:
    """The toy models to run. An attention plugin gets those for which start-up gives it a layer."""
    if subject.kind.role != "attention":
        return FAMILIES
    offered = (*FAMILIES, *RECURRENT) if subject.kind.supports(RECURRENT_LAYERS) else FAMILIES
    served = [f for f in offered if "Refusal: none of" not in (failure_of(subject, Case(f, ()), Group()) or "")]
    if not served:
        raise Refusal(f"plugin '{subject.name}' serves none of the kit's models, which are {', '.join(offered)}")
    return served


def cases_for(subject: Subject) -> list[Case]:
    """The seeded schedules for the subject's role, and for an attention plugin the checks of its scratch memory."""
    role = subject.kind.role
    updates = [subject.name] if role == "graph_update" else [None, "host_params"]
    drafting = "ngram" if subject.sizes.lead else SCRIPTED  # scripted drafts of long texts ask the oracle too often
    proposers = [subject.name] if role == "proposer" else [drafting, "mtp", None]
    families = _families(subject)
    long_contexts = [Case(family, (), chunk=16, context=1024) for family in families if role == "attention"]
    cases = [draw(index, families, updates, proposers, subject.sizes.lead) for index in range(SCHEDULES)]
    if role in ("backend", "proposer"):
        hybrids = RECURRENT[: max(SCHEDULES // 3, 1)]
        cases += [draw(index, hybrids, updates, proposers, subject.sizes.lead) for index in range(len(hybrids))]
    return cases + long_contexts


def _search(subject: Subject, run: Callable[[Case], str | None]) -> Report:
    cases = cases_for(subject)
    if subject.kind.role == "backend":
        backend = subject.kind(registry.options_for(subject.name, subject.profile, subject.kind))
        if wrong := list(wrong_operations(backend, registry.load("reference")(None))):
            return Report(subject.name, failure="\n  ".join(["these operations differ from the reference:", *wrong]))
        cases = [case for case in cases if not (case.family in RECURRENT and predates_kernels(backend))]
    for case in cases:
        if failure := run(case):
            return _shrunk(Report(subject.name, case, failure), subject, run)
    return Report(subject.name)


def _shrunk(report: Report, subject: Subject, run: Callable[[Case], str | None]) -> Report:
    """Simplifies the failing case for as long as it still fails, or until the time is up."""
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


def _works_only_through_vllm(kind: Any) -> bool:
    has_hooks = any(hasattr(member, f"{PROJECT}_impl") for _, member in getmembers(kind, isfunction))
    is_for_layers = kind.role == "format" or hasattr(kind, "dispatch_experts")
    return bool(is_for_layers or (kind.role == "feature" and not has_hooks))


def reports(plugins: Sequence[str | type], backend: str | None, source: ProfileSource) -> Iterator[Report]:
    """Checks one plugin after another. Without any, it checks the backend and the plugins that the profile names."""
    profile = load_profile(source)
    if backend is not None:
        profile = load_profile({**profile.as_data(), "backend": backend})
    if not plugins:
        plugins = [name for name, role in registry.names_in(profile) if role != "backend"]
        plugins.insert(0, choose_backend(profile)[0])
    for subject in [_subject(plugin, profile) for plugin in plugins]:
        if _works_only_through_vllm(subject.kind):
            yield Report(subject.name, skipped="it only loads or converts vLLM's layers, and the kit has none")
        elif getattr(subject.kind, "axis", None):
            with closing(Pair(subject)) as pair:
                yield _search(subject, pair.failure_of)
        else:
            yield _search(subject, partial(failure_of, subject, group=Group()))


def check(*plugins: str | type, backend: str | None = None, profile: ProfileSource = None) -> None:
    """Runs the conformance kit on plugins, given by name or as classes. For use in a test.

    It raises `AssertionError` with the smallest failing case of each. Without any plugin, it checks the backend and
    the plugins that the profile names.
    """
    __tracebackhide__ = True
    results = list(reports(plugins, backend, profile))
    for report in results:
        if report.skipped:
            warnings.warn(str(report), stacklevel=2)
    if failed := [str(report) for report in results if not report.passed]:
        raise AssertionError("\n".join(failed))
