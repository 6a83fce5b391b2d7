"""The `check` command, which tests plugins or a backend against the reference."""

import sys
from argparse import Namespace


def check(options: Namespace, flags: list[str]) -> None:
    from runner_core.conformance import reports

    failed = False
    for report in reports(options.plugins, options.backend, options.profile):
        print(report, flush=True)
        failed |= not report.passed
    if failed:
        sys.exit(1)
