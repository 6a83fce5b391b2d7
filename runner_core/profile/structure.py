"""From TOML data to typed attrs records, with errors that name the key and the nearest valid word."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from enum import Enum, EnumType
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path
from reprlib import repr as short
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import attrs

from runner_core.profile.schema import Name
from runner_strategies import Refusal

Record = TypeVar("Record")
WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Name: "a name", Path: "a path"}
COLLECTIONS: dict[Any, Any] = {tuple: tuple, list: list, set: set, frozenset: frozenset, Sequence: tuple}


def canonical(name: str) -> str:
    """The spelling in which names are compared: lower case, with underscores for hyphens."""
    return name.strip().lower().replace("-", "_")


def unknown(what: str, name: str, valid: Collection[str]) -> Refusal:
    """The error for a name that is not among the valid ones. It suggests the nearest."""
    nearest = get_close_matches(name[:100], valid, n=1, cutoff=0.5)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return Refusal(f"unknown {what} {short(name)}; {hint}valid: {', '.join(sorted(valid)) or 'none'}")


def structure(kind: type[Record], data: object, path: str = "") -> Record:
    """Builds an attrs class from a table. `path` is the table's place in the profile, for error messages."""
    table = _table(data, path or "a profile")
    types = get_type_hints(kind)
    valid = attrs.fields_dict(kind)  # type: ignore[arg-type]
    values = {}
    for key, value in table.items():
        if key not in valid:
            raise unknown(f"key in [{path}]" if path else "key", key, valid)
        values[key] = _convert(types[key], value, f"{path}.{key}".lstrip("."))
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise Refusal(f"in [{path}]: {error.args[0]}" if path else str(error.args[0])) from error


def _table(data: object, path: str) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        raise Refusal(f"{path} must be a table, not {short(data)}")
    table: dict[str, Any] = {}
    for key, value in data.items():
        if (name := canonical(str(key))) in table:
            raise Refusal(f"{path} has the key {short(name)} twice, in two spellings")
        table[name] = value
    return table


def _convert(kind: Any, value: Any, path: str) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return _first_fit(arguments, value, path)
    if origin in COLLECTIONS:
        return COLLECTIONS[origin](_items(origin, arguments, value, path))
    if origin in (dict, Mapping):
        of_items = arguments[1] if arguments else Any
        return {key: _convert(of_items, item, f"{path}.{key}") for key, item in _table(value, path).items()}
    if origin is Literal:
        return _one_of({choice: choice for choice in arguments}, value, path)
    if isinstance(kind, EnumType):
        return _one_of({member.value: member for member in cast(Iterable[Enum], kind)}, value, path)
    if attrs.has(kind):
        return structure(kind, value, path)
    return _scalar(kind, value, path)


def _first_fit(choices: Sequence[Any], value: Any, path: str) -> Any:
    if value is None and NoneType in choices:
        return None
    first, *others = (choice for choice in choices if choice is not NoneType)
    if not others:
        return _convert(first, value, path)
    problems = []
    for choice in (first, *others):
        try:
            return _convert(choice, value, path)
        except Refusal as refusal:
            problems.append(str(refusal))
    raise Refusal("; or ".join(problems))


def _items(origin: Any, kinds: Sequence[Any], value: Any, path: str) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    if origin is tuple and len(set(kinds) - {...}) > 1:  # As in tuple[str, int], each item has its own type.
        if len(items) != len(kinds):
            raise Refusal(f"{path} takes {len(kinds)} values, not {short(value)}")
        return [_convert(kind, item, path) for kind, item in zip(kinds, items, strict=True)]
    return [_convert(kinds[0] if kinds else Any, item, path) for item in items]


def _one_of(choices: Mapping[Any, Any], value: Any, path: str) -> Any:
    for choice, meaning in choices.items():
        if type(choice) is type(value) and choice == value:
            return meaning
    words = {canonical(choice): meaning for choice, meaning in choices.items() if isinstance(choice, str)}
    word = _scalar(Name, value, path) if words else str(value)
    if word not in words:
        raise unknown(f"value for {path}:", word, list(map(str, choices)))
    return words[word]


def _scalar(kind: Any, value: Any, path: str) -> Any:
    if kind is Name and isinstance(value, list | tuple):
        if len(value) != 1:
            raise Refusal(f"{path} takes exactly one name, but has {len(value)}: {short(value)}")
        value = value[0]
    if kind is Name and isinstance(value, str):
        return canonical(value)
    if isinstance(value, PathLike):  # A caller in Python may pass a Path, but a profile must stay plain data.
        value = fspath(value)
    if kind is Path and isinstance(value, str) and value:
        return Path(expanduser(value))
    if kind is float and type(value) is int:
        return float(value)
    if kind is not Any and type(value) is not kind:
        raise Refusal(f"{path} must be {WORDS.get(kind, kind)}, not {short(value)}")
    return value
