"""From TOML data to typed attrs records, with errors that name the key and the nearest valid word."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from reprlib import repr as short
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import attrs

from runner_core.profile.schema import Name
from runner_strategies import Refusal

Record = TypeVar("Record")
WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Name: "a name"}


def canonical(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def unknown(what: str, name: str, valid: Collection[str]) -> Refusal:
    nearest = get_close_matches(name[:100], valid, n=1, cutoff=0.5)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return Refusal(f"unknown {what} {short(name)}; {hint}valid: {', '.join(sorted(valid)) or 'none'}")


def structure(kind: type[Record], data: object, path: str = "") -> Record:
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
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _convert(next(choice for choice in arguments if choice is not NoneType), value, path)
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else [value]
        return origin(_convert(arguments[0], item, path) for item in items)
    if origin is dict:
        return {key: _convert(arguments[1], item, f"{path}.{key}") for key, item in _table(value, path).items()}
    if origin is Literal:
        if (word := _convert(Name, value, path)) not in arguments:
            raise unknown(f"value for {path}:", word, arguments)
        return word
    if attrs.has(kind):
        return structure(kind, value, path)
    return _scalar(kind, value, path)


def _scalar(kind: Any, value: Any, path: str) -> Any:
    if kind is Name and isinstance(value, list | tuple):
        if len(value) != 1:
            raise Refusal(f"{path} takes exactly one name, but has {len(value)}: {short(value)}")
        value = value[0]
    if kind is Name and isinstance(value, str):
        return canonical(value)
    if kind is float and type(value) is int:
        return float(value)
    if kind is not Any and type(value) is not kind:
        raise Refusal(f"{path} must be {WORDS.get(kind, kind)}, not {short(value)}")
    return value
