"""The `check` command, which tests plugins or a backend against the reference."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from runner_core import registry
from runner_core.cli.parser import CHECK_STAGES
from runner_core.profile.reading import load_profile
from runner_core.profile.schema import Profile
from runner_core.selection import choose_backend
from runner_strategies import Refusal


def check(options: Namespace, flags: list[str]) -> None:
    profile = load_profile(options.profile)
    if options.backend is not None:
        profile = load_profile({**profile.as_data(), "backend": options.backend})
    if options.plugins and options.report is not None:
        raise Refusal("--report checks a backend and the profile's plugins; name the backend with --backend")
    if options.report is not None or (not options.plugins and names_an_accelerator(profile)):
        passed = _check_hardware(profile, options.report)
    else:
        passed = _check_plugins(options.plugins, profile)
    if not passed:
        sys.exit(1)


def names_an_accelerator(profile: Profile) -> bool:
    """Whether the profile's backend runs on another device than the CPU."""
    if profile.backend in (None, "auto"):
        return False
    platform = registry.load(str(profile.backend), "backend").platform
    return platform is None or platform.device_type != "cpu"


def _check_plugins(plugins: Sequence[str], profile: Profile) -> bool:
    from runner_core.conformance import reports

    passed = True
    for report in reports(plugins, None, profile.as_data()):
        print(report, flush=True)
        passed &= report.passed
    return passed


def _check_hardware(profile: Profile, stages: Sequence[str] | None) -> bool:
    """Progress goes to stderr, so that stdout holds only the report. An interrupted check still prints that."""
    from runner_core.conformance.hardware.device import Device
    from runner_core.conformance.hardware.report import Finding, Outcome, render
    from runner_core.conformance.hardware.stages import HardwareCheck

    name, findings = choose_backend(profile)[0], []
    hardware = HardwareCheck(Device(name, load_profile({**profile.as_data(), "backend": name})))
    try:
        for finding in hardware.run(stages or CHECK_STAGES):
            print(finding, file=sys.stderr, flush=True)
            findings.append(finding)
    except BaseException as error:
        findings.append(Finding("the rest", "all", "FAILED", Outcome(detail=f"stopped by {error!r}")))
        raise
    finally:
        hardware.close()
        print(render(name, findings))
    return all(finding.status != "FAILED" for finding in findings)
