"""Makes the released example importable. Today's example has the same names, so this must not outlast a test."""

import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

EXAMPLE = Path(__file__).parent / "example"
PROJECT = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
PLUGINS = PROJECT["entry-points"]["runner_core.plugins"]


def _unload_example():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "runner_example"}


@contextmanager
def released_example():
    """Of two distributions with one name, Python reads the entry points of the first on its path."""
    with TemporaryDirectory() as site, pytest.MonkeyPatch.context() as patch:
        (metadata := Path(site, "runner_core_example-0.1.0.dist-info")).mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PROJECT['name']}\nVersion: 0.1.0\n")
        entries = "".join(f"{name} = {target}\n" for name, target in PLUGINS.items())
        (metadata / "entry_points.txt").write_text(f"[runner_core.plugins]\n{entries}")
        patch.setattr(sys, "path", [site, str(EXAMPLE), *sys.path])
        others = _unload_example()
        try:
            yield
        finally:
            _unload_example()
            sys.modules.update(others)
