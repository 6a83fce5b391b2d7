"""Docs that repeat the code are equal to it."""

import ast
import sys
from importlib import import_module
from pathlib import Path

from pages import api_reference, hook_reference

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "plugins/example/runner_example"


def test_the_hook_reference_is_current():
    assert hook_reference.PAGE.read_text() == hook_reference.page(), "run `make pages`"


def test_the_api_reference_is_current():
    is_current = api_reference.PAGE.read_text() == api_reference.page()  # pytest is slow to compare long texts
    assert is_current, "run `make pages`"


def test_every_public_name_has_a_docstring():
    lacking = list(api_reference.undocumented())
    assert not lacking, f"a field's docstring is a string on the line after it. These have none: {', '.join(lacking)}"


def test_the_tutorial_shows_the_examples_proposer():
    code = (EXAMPLE / "propose.py").read_text()
    assert f"```python\n{code}```" in (ROOT / "docs/plugins.md").read_text()
    assert len(code.splitlines()) < 30


def test_the_example_imports_only_public_names():
    public = {f"{package}.{name}" for package in api_reference.PACKAGES for name in import_module(package).__all__}
    nodes = [node for path in EXAMPLE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {
        f"{node.module}.{alias.name}" for node in nodes if type(node) is ast.ImportFrom for alias in node.names
    }
    packages = {name.partition(".")[0] for name in imported - public}
    assert packages - sys.stdlib_module_names == {"runner_example", "attrs", "numpy", "torch"}
