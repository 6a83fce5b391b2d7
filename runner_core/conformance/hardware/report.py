"""What the hardware check found, as Markdown that can be pasted into a bug report."""

import platform
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

import torch
from attrs import field, frozen

from runner_core.conformance.hardware.speeds import COPY, Speed
from runner_strategies import Backend

LONGEST_DETAIL = 1000


@frozen(kw_only=True)
class Outcome:
    """What one check sends back."""

    detail: str = ""
    versions: dict[str, str] = field(factory=dict)
    kernels: set[str] = field(factory=set)  # that ran
    offered: set[str] = field(factory=set)  # that the backend has
    speed: Speed | None = None


@frozen
class Finding:
    """One check's line in the report."""

    stage: str
    name: str
    status: Literal["passed", "FAILED", "skipped"]
    outcome: Outcome

    def __str__(self) -> str:
        detail = " ".join(self.outcome.detail.split())
        if len(detail) > LONGEST_DETAIL:  # a compiler's error has its cause at the end
            detail = f"{detail[: LONGEST_DETAIL // 2]} ... {detail[-LONGEST_DETAIL // 2 :]}"
        return f"{self.stage}: {self.name}: {self.status}" + (f": {detail}" if detail else "")


def _installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def versions(backend: Backend) -> dict[str, str]:
    """The versions that need no device."""
    module = backend.platform and backend.platform.module
    packages = "runner-core", "vllm", "transformers", *([module] if module else [])
    system = {"system": platform.platform(), "python": platform.python_version(), "torch": str(torch.__version__)}
    return system | {package: _installed(package) for package in packages} | {"tensors on": backend.device.type}


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    for row in (headings, ["---"] * len(headings), *rows):
        yield f"| {' | '.join(map(str, row))} |"
    yield ""


def _results(findings: Sequence[Finding]) -> Iterator[str]:
    counts = Counter((finding.stage, finding.status) for finding in findings)
    stages, statuses = dict.fromkeys(stage for stage, _ in counts), ("passed", "FAILED", "skipped")
    rows = [(stage, *(counts[stage, status] for status in statuses)) for stage in stages]  # type: ignore[index]
    yield from _table(["Stage", "Passed", "Failed", "Skipped"], rows)
    notes = [f"- {finding}" for finding in findings if finding.outcome.detail]
    operations = [finding for finding in findings if finding.stage == "operations"]
    if operations and not any(finding.status == "FAILED" for finding in operations):
        offered = {kernel for finding in operations for kernel in finding.outcome.offered}
        unused = offered.difference(*(finding.outcome.kernels for finding in operations))
        rest = f"; not {', '.join(sorted(unused))}" if unused else ""
        notes.append(f"- operations: {len(offered) - len(unused)} of the backend's {len(offered)} kernels ran{rest}")
    yield from [*notes, ""] if notes else []


def _speeds(findings: Sequence[Finding]) -> Iterator[str]:
    timed = {finding.name: (speed, finding.outcome.kernels) for finding in findings if (speed := finding.outcome.speed)}
    bandwidth = timed[COPY][0].bytes / timed[COPY][0].seconds if COPY in timed else None
    rows = []
    for name, (speed, kernels) in timed.items():
        rate = share = ""
        if speed.bytes:
            rate = f"{speed.bytes / speed.seconds / 1e9:,.1f} GB/s"
            share = f"{speed.bytes / speed.seconds / bandwidth:.0%}" if bandwidth else ""
        elif speed.flops:
            rate = f"{speed.flops / speed.seconds / 1e9:,.0f} GFLOP/s"
        ran = ", ".join(sorted(kernels)) or ("torch" if name == COPY else "the portable default")
        rows.append((name, speed.sizes, f"{speed.seconds * 1e3:,.3f}", rate, share, ran))
    if rows:
        yield from _table(["Work", "Sizes", "ms", "Rate", "Of a copy's", "Kernels"], rows)


def render(name: str, findings: Sequence[Finding]) -> str:
    """The report for the backend of this name. Its last line is the verdict."""
    failed = sum(finding.status == "FAILED" for finding in findings)
    software = [pair for finding in findings for pair in finding.outcome.versions.items()]
    verdict = f"FAILED: {failed} of {len(findings)} checks" if failed else "passed"
    lines = [f"### runner-core check: {name}", "", *_table(["What", "Version"], software)]
    return "\n".join([*lines, *_results(findings), *_speeds(findings), f"{name}: {verdict}"])
