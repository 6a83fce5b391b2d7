"""The package installs into an empty environment and runs from another folder."""

import sys
from pathlib import Path

import pytest

from support.processes import BIN, run

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def checked(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


@pytest.fixture
def wheel(tmp_path):
    """Built from the source archive, which so has to be complete."""
    checked("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    checked(BIN / "uv", "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", tmp_path / "clone")
    return next((tmp_path / "dist").glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_and_generate(source, request, tmp_path):
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    checked(BIN / "uv", "venv", "--python", sys.executable, environment := tmp_path / "environment")
    checked(BIN / "uv", "pip", "install", "--python", environment, "--constraints", ROOT / "requirements.txt", package)
    question = "What is the capital of France?"
    result = checked(environment / "bin/runner-core", "generate", question, "--max-tokens", "7", cwd=tmp_path)
    assert result.stdout.strip() == "The capital of France is Paris."
    assert "cpu backend" in result.stderr
    site = next(environment.glob("lib/*/site-packages"))
    assert not {"graph", "plugins", "strategies", "backends"} & {path.name for path in site.iterdir()}
