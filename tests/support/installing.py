"""Plugins that are installed for one test only, as they would change what other tests refuse."""

import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from runner_core.bridge.config.third_party import register_plugins

EXAMPLE = Path(__file__).parents[2] / "plugins/example"


@contextmanager
def installed(groups, source=None):
    """`groups` is as `project.entry-points` in pyproject.toml."""
    with TemporaryDirectory() as site, pytest.MonkeyPatch.context() as patch:
        (metadata := Path(site, "temporary-0.dist-info")).mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: temporary\nVersion: 0\n")
        with (metadata / "entry_points.txt").open("w") as file:
            for group, entries in groups.items():
                print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)
        patch.setattr(sys, "path", [site, *([str(source)] if source else []), *sys.path])
        register_plugins()  # vLLM does this once in a process, which may have been earlier
        yield


def installed_plugins(module, **classes):
    return installed({"runner_core.plugins": {name: f"{module}:{kind}" for name, kind in classes.items()}})


def installed_example():
    return installed(tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"], EXAMPLE)
