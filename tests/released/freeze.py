"""Writes this folder's data from the released commit: its example plugins, its profiles and its public surface.

The data is a record of that release. When a test that reads it fails, mend the source and leave the data alone.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

COMMIT = "ddf1b16"
HERE = Path(__file__).parent
SOURCE_FOLDERS = ".", "strategies", "graph", "backends", "plugins"


def checksums():
    """Of the files that were copied from the release."""
    paths = sorted(path for folder in ("example", "profiles") for path in (HERE / folder).rglob("*"))
    files = [path for path in paths if path.suffix in (".py", ".toml")]
    return {path.relative_to(HERE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def _surface_of(release):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(release / folder) for folder in SOURCE_FOLDERS),
        "VLLM_PLUGINS": "",  # the installed entry points name today's modules
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    return subprocess.check_output([sys.executable, HERE / "surface.py", release], env=environment)


def freeze(release):
    archive = subprocess.check_output(["git", "archive", COMMIT], cwd=HERE.parents[1])
    subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
    shutil.copytree(release / "plugins/example", HERE / "example", dirs_exist_ok=True)
    shutil.copytree(release / "runner_core/profile/builtin", HERE / "profiles/builtin", dirs_exist_ok=True)
    documented = re.search(r"```toml\n(.*?)```", (release / "docs/profiles.md").read_text(), re.DOTALL)[1]
    (HERE / "profiles/documented.toml").write_text(documented)
    (HERE / "checksums.json").write_text(json.dumps(checksums(), indent=1) + "\n")
    (HERE / "surface.json").write_bytes(_surface_of(release))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        freeze(Path(folder).resolve())
