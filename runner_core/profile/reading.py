"""Finding, parsing and combining profiles."""

import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner_core.profile.schema import Profile
from runner_core.profile.structure import canonical, structure, unknown
from runner_core.registry import check_plugins, load, names_in
from runner_strategies import Refusal

MAX_BYTES = 1 << 20
BUILTIN = Path(__file__).parent / "builtin"

OneProfile = str | os.PathLike[str] | Mapping[str, Any]
ProfileSource = OneProfile | Sequence[OneProfile] | None


def builtin_profiles() -> dict[str, Path]:
    """The file of each built-in profile, by name."""
    return {path.stem: path for path in sorted(BUILTIN.glob("*.toml"))}


def load_profile(source: ProfileSource = None) -> Profile:
    """Reads a path, a built-in name or parsed data, or combines several, of which later ones win.

    Without a source, it reads what RUNNER_PROFILE names.
    """
    if source is None:
        source = os.environ.get("RUNNER_PROFILE") or {}
    combined, labels = Profile().as_data(), []
    for part in _parts(source):
        labels.append(str(part) if isinstance(part, Path) else "profile")
        with _blaming(labels[-1]):
            profile = structure(Profile, _parse(part) if isinstance(part, Path) else part)
            for name, role in names_in(profile):
                load(name, role)
        combined = _overlay(combined, profile.as_data())
    with _blaming(" + ".join(labels)):  # a plugin's options may come from several profiles, so they are checked last
        profile = structure(Profile, combined)
        check_plugins(profile)
    return profile


def _parts(source: object) -> Iterator[Path | Mapping[str, Any]]:
    """Each file or table that a source names. Commas separate names, unless they belong to the name of a file."""
    for item in source if isinstance(source, list | tuple) else [source]:
        if isinstance(item, Mapping):
            yield item
        elif isinstance(item, str) and "," in item and not os.path.exists(os.path.expanduser(item)):
            if not all(names := [name.strip() for name in item.split(",")]):
                raise Refusal(f"the list of profiles {item!r} has an empty name")
            yield from map(_locate, names)
        elif isinstance(item, str | os.PathLike):
            yield _locate(os.fspath(item))
        else:
            raise Refusal(f"a profile is a path, a built-in name or a table, not {item!r}")


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{label}: {error}") from error


def _overlay(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key. Any other value, a list too, replaces the earlier one."""
    merged = dict(earlier)
    for key, value in later.items():
        are_tables = isinstance(value, dict) and isinstance(earlier.get(key), dict)
        merged[key] = _overlay(earlier[key], value) if are_tables else value
    return merged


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
