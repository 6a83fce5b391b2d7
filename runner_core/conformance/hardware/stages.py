"""The stages of the hardware check. Every check runs in a child process, so that no failure hides a later check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from attrs import evolve

from runner_core import registry
from runner_core.conformance import cases_for, reports
from runner_core.conformance.bench import Bench
from runner_core.conformance.cases import Case
from runner_core.conformance.faults import Fault, Skipped
from runner_core.conformance.hardware import collectives, speeds
from runner_core.conformance.hardware.device import Device, KernelLog, require_fp8, wait_for
from runner_core.conformance.hardware.formats import FORMATS
from runner_core.conformance.hardware.operations import SERVED
from runner_core.conformance.hardware.report import Finding, Outcome, versions
from runner_core.conformance.hardware.sampling import SAMPLER
from runner_core.conformance.operations import CHECKS, checks_for, difference
from runner_core.conformance.processes import RankProcesses
from runner_core.conformance.rig import Subject, served_type
from runner_core.conformance.trial import run_case
from runner_core.versions import import_bridge
from runner_strategies import Group

TIMEOUT_SECONDS = 900  # for one check, which may have to compile
NO_VLLM = "vLLM is not installed"
MODELS = "Qwen3 with drafts", "DeepSeek V3", "DeepSeek V3 in FP8"
OPERATIONS = CHECKS | SERVED | FORMATS | SAMPLER

# These functions run in a child process.


def _versions(device: Device) -> Outcome:
    wait_for(backend := device.backend())
    return Outcome(versions=backend.versions())


def _probe(device: Device) -> None:
    wait_for(device.backend())


def _load_adapter(device: Device) -> None:
    device.backend(with_adapter=True)


def _operation(name: str, dtype: torch.dtype, with_adapter: bool, device: Device) -> Outcome:
    backend, reference = device.backend(dtype, with_adapter=with_adapter), registry.load("reference")(None)
    log = KernelLog(backend)
    failure = difference(name, OPERATIONS[name], backend, reference, dtype)
    if failure:
        raise Fault(f"{failure}, from {', '.join(sorted(log.ran)) or 'the portable default'}")
    return Outcome(kernels=log.ran, offered=log.offered)


def _schedule(subject: Subject, case: Case, device: Device) -> None:
    run_case(subject, case, Group())


def _plugin(name: str, device: Device) -> None:
    [report] = reports([name], device.name, device.profile.as_data())
    if report.skipped:
        raise Skipped(report.skipped)
    if not report.passed:
        raise Fault(str(report).removeprefix(f"{name}: FAILED: "))


def _model(name: str, ranks: int, device: Device) -> Outcome:
    backend = device.backend()
    if "FP8" in name:
        require_fp8(backend)
    run = import_bridge("commands.tiny_models").run
    return Outcome(detail=run(name, device.profile, served_type(backend), ranks))


@torch.inference_mode()
def _speed(name: str, with_adapter: bool, device: Device) -> Outcome:
    dtype = served_type(device.backend())
    backend = device.backend(dtype, with_adapter=with_adapter)
    work, log = speeds.prepare(name, Bench(backend, dtype, dtype)), KernelLog(backend)
    return Outcome(speed=speeds.measure(work, backend), kernels=log.ran)


class HardwareCheck:
    """Each stage is a method that yields findings. Making this raises `Refusal` if there is no device."""

    def __init__(self, device: Device) -> None:
        self._device, self._backend = device, device.backend()
        self._has_vllm = find_spec("vllm") is not None
        self._with_adapter = False
        self._process = RankProcesses(1, device.start, TIMEOUT_SECONDS)
        self._stage = ""

    def run(self, stages: Sequence[str]) -> Iterator[Finding]:
        """The findings of the set-up, and then of these stages."""
        for stage in ("setup", *dict.fromkeys(stages)):
            self._stage = stage
            yield from getattr(self, stage)()

    def close(self) -> None:
        self._process.close()

    def _find(
        self, name: str, function: Callable[[Any], Outcome | None], ranks: RankProcesses | None = None
    ) -> Finding:
        try:
            return Finding(self._stage, name, "passed", (ranks or self._process).call(function) or Outcome())
        except Skipped as skipped:
            return self._skip(name, str(skipped))
        except Fault as fault:
            self._restart_if_broken()
            return Finding(self._stage, name, "FAILED", Outcome(detail=str(fault)))

    def _skip(self, name: str, reason: str) -> Finding:
        return Finding(self._stage, name, "skipped", Outcome(detail=reason))

    def _restart_if_broken(self) -> None:
        """After a kernel has read a wrong address, a device refuses all further work from that process."""
        if self._process.are_running:
            try:
                self._process.call(_probe)
            except Fault:
                self._process.close()

    def setup(self) -> Iterator[Finding]:
        found = self._find("the device answers", _versions)
        yield evolve(found, outcome=evolve(found.outcome, versions=versions(self._backend) | found.outcome.versions))
        if self._backend.vllm_adapter and not self._has_vllm:
            yield self._skip("vLLM's kernels load", NO_VLLM)
        elif self._backend.vllm_adapter:
            yield (loaded := self._find("vLLM's kernels load", _load_adapter))
            self._with_adapter = loaded.status == "passed"

    def operations(self) -> Iterator[Finding]:
        """The kit's checks in every type, and those with a served model's operands in its type."""
        backend, served = self._backend, served_type(self._backend)
        # The backend's own kernels serve what the adapter's decline, so both are checked.
        kernel_sets = {"": True, ", without vLLM's kernels": False} if self._with_adapter else {"": False}
        for suffix, with_adapter in kernel_sets.items():
            for dtype in backend.dtypes:
                for name in (*checks_for(backend), *(SERVED | FORMATS | SAMPLER if dtype == served else ())):
                    check = partial(_operation, name, dtype, with_adapter)
                    yield self._find(f"{name}, in {str(dtype).removeprefix('torch.')}{suffix}", check)

    def graphs(self) -> Iterator[Finding]:
        """The kit's schedules in every graph mode, and then the profile's plugins."""
        name, profile = self._device.name, self._device.profile
        as_served = self._with_adapter or self._backend.device.type != "cpu"
        subject = Subject(name, registry.load(name), profile, as_served, self._with_adapter)
        for number, case in enumerate(cases_for(subject), 1):
            title = f"schedule {number}: {case.family}, graphs {case.graphs}, drafts {case.proposer or 'none'}"
            yield self._find(title, partial(_schedule, subject, case))
        for plugin in (plugin for plugin, role in registry.names_in(profile) if role != "backend"):
            yield self._find(f"the plugin {plugin}", partial(_plugin, plugin))

    def collectives(self) -> Iterator[Finding]:
        if (size := collectives.count_ranks(self._backend)) < 2:
            yield self._skip("all", "only one device is visible")
            return
        self._process.close()  # a device may admit only one process
        with closing(RankProcesses(size, partial(collectives.join, self._device, size), TIMEOUT_SECONDS)) as ranks:
            for name in collectives.COLLECTIVES:
                found = self._find(f"{name} on {size} ranks", partial(collectives.check_collective, name), ranks)
                yield found
                if found.status == "FAILED":
                    ranks.close()

    def model(self) -> Iterator[Finding]:
        """Each engine gets a process of its own."""
        if not self._has_vllm:
            yield self._skip("all", NO_VLLM)
            return
        for name, ranks in (*((name, 1) for name in MODELS), ("DeepSeek V3", 2)):
            self._process.close()
            title = name if ranks == 1 else f"{name} on {ranks} ranks"
            if ranks > collectives.count_ranks(self._backend):
                yield self._skip(title, "only one device is visible")
            else:
                yield self._find(title, partial(_model, name, ranks))
        self._process.close()

    def speeds(self) -> Iterator[Finding]:
        yield self._find(speeds.COPY, partial(_speed, speeds.COPY, False))
        for name in speeds.WORKLOADS:
            yield self._find(name, partial(_speed, name, self._with_adapter))
