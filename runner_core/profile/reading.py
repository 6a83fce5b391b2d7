"""Finding and parsing a profile."""

import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner_core.profile.schema import Profile
from runner_core.profile.structure import canonical, structure, unknown
from runner_core.registry import check_plugins
from runner_strategies import Refusal

MAX_BYTES = 1 << 20
BUILTIN = Path(__file__).parent / "builtin"

ProfileSource = str | os.PathLike[str] | Mapping[str, Any] | None


def builtin_profiles() -> dict[str, Path]:
    """The file of each built-in profile, by name."""
    return {path.stem: path for path in sorted(BUILTIN.glob("*.toml"))}


def load_profile(source: ProfileSource = None) -> Profile:
    """Reads a path, a built-in name or parsed data. Without a source, it reads what RUNNER_PROFILE names."""
    if source is None:
        source = os.environ.get("RUNNER_PROFILE") or {}
    if not isinstance(source, str | os.PathLike | Mapping):
        raise Refusal(f"a profile is a path, a built-in name or a table, not {source!r}")
    path = None if isinstance(source, Mapping) else _locate(os.fspath(source))
    try:
        profile = structure(Profile, source if path is None else _parse(path))
        check_plugins(profile)
    except Refusal as error:
        raise Refusal(f"{path or 'profile'}: {error}") from error
    return profile


def _locate(name: str) -> Path:
    path, builtin = Path(os.path.expanduser(name)), builtin_profiles()
    if canonical(name) in builtin and not os.path.isfile(path):
        return builtin[canonical(name)]
    if not os.path.exists(path) and not path.suffix and path.name == name:
        raise unknown("profile", name, builtin)
    return path


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read the profile: {error.strerror}") from error
    if len(raw) > MAX_BYTES:
        raise Refusal("a profile may be at most 1 MiB")
    try:
        text = raw.decode(json.detect_encoding(raw))
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Refusal(f"line {line} is not {error.encoding} text; save the file as UTF-8") from error
    except ValueError as error:
        raise Refusal(str(error).replace("at end of document", f"at line {len(text.splitlines())}")) from error
    except RecursionError as error:
        raise Refusal("its values are nested too deeply") from error
