"""Describes the public surface of the packages that Python finds, and compares two such descriptions.

As a script, it prints the description of the checkout that it is given. `freeze.py` runs it on a release.
"""

import inspect
import json
import re
import sys
import tomllib
from argparse import _SubParsersAction
from enum import EnumType
from importlib import import_module
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Literal, get_args, get_origin

PACKAGES = "runner_strategies", "runner_graph", "runner_core"
IMPLEMENTED_BY_PLUGINS = "CacheReader", "CacheWriter"  # protocols, in which a new method would be a new duty

ASSIGNED = r"self\.(\w+)(?=(?:, [\w.]+)*(?:: [^=\n]+)? = )"  # an instance attribute


def _parameters(function):
    """In order. `*` before a name means keyword-only, and `=` after it means optional."""
    marks = {"KEYWORD_ONLY": "*{}", "POSITIONAL_ONLY": "/{}", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(each.kind.name, "{}").format(each.name) + "=" * (each.default is not each.empty)
        for each in inspect.signature(function).parameters.values()
    ]


def _member(cls, name):
    value = inspect.getattr_static(cls, name, None)
    if isinstance(value, classmethod | staticmethod):
        return {"kind": "class method", "parameters": _parameters(getattr(cls, name))}
    if inspect.isfunction(value):
        return {"kind": "method", "parameters": _parameters(value)[1:]}
    return {"kind": "attribute"}  # a field may become a property, and the reverse


def _class(cls):
    ours = [base for base in cls.__mro__ if base is cls or base.__module__.startswith("runner_")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    names.update(name for base in ours for name in re.findall(ASSIGNED, inspect.getsource(base)))
    names = sorted(name for name in names if not name.startswith("_") or name == "__call__")
    abstract = names if cls.__name__ in IMPLEMENTED_BY_PLUGINS else getattr(cls, "__abstractmethods__", ())
    return {
        "kind": "class",
        "parameters": [] if getattr(cls, "_is_protocol", False) else _parameters(cls.__init__)[1:],
        "abstract": sorted(abstract),
        "members": {name: _member(cls, name) for name in names},
    }


def describe(value):
    """A class, function, enum or type alias, as plain data."""
    if isinstance(value, EnumType):
        return {"kind": "enum", "values": [f"{member.name}={member.value}" for member in value]}
    if get_origin(value) is Literal:
        return {"kind": "value", "values": list(get_args(value))}
    if inspect.isclass(value):
        return _class(value)
    if inspect.isfunction(value):
        return {"kind": "function", "parameters": _parameters(value)}
    return {"kind": "value"}


def _group(members):
    return {"kind": "group", "members": members}


def _hooks():
    groups = [group for group in vars(import_module("runner_strategies.hooks")).values() if inspect.isclass(group)]
    specs = {name: hook for group in groups for name, hook in vars(group).items() if hasattr(hook, "runner_core_spec")}
    # An implementation may take any subset of the arguments, so a new one breaks nothing.
    return _group({name: {"kind": "hook", "values": _parameters(hook)[1:]} for name, hook in specs.items()})


def _entry_point(group, name, target):
    if group != "runner_core.plugins":
        return {"kind": "entry point"}
    plugin = EntryPoint(name, target, group).load()
    return {"kind": f"{plugin.role} plugin", "values": list(inspect.signature(plugin.Options).parameters)}


def _entry_points(root):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    return _group(
        {
            group: _group({name: _entry_point(group, name, target) for name, target in entries.items()})
            for group, entries in groups.items()
        }
    )


def _command(parser):
    positional = [action for action in parser._actions if not action.option_strings]
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    return {
        "kind": "command",
        "parameters": [action.dest + "=" * (action.nargs in ("?", "*")) for action in positional]
        + [f"*{flag}" + "=" * (not action.required) for flag, action in flags.items()],
        "members": {flag: {"kind": f"flag with nargs={action.nargs}"} for flag, action in flags.items()},
    }


def _commands():
    parser = import_module("runner_core.cli.parser").make_parser()
    (commands,) = (action.choices for action in parser._actions if isinstance(action, _SubParsersAction))
    return _group({name: _command(command) for name, command in commands.items()})


def surface(root):
    """The public names, hooks, entry points and commands of the checkout at `root`."""
    parts = {"hooks": _hooks(), "entry points": _entry_points(root), "commands": _commands()}
    for package in map(import_module, PACKAGES):
        assert Path(package.__file__).is_relative_to(root), f"{package.__name__} comes from another checkout"
        parts[package.__name__] = _group({name: describe(getattr(package, name)) for name in package.__all__})
    return _group(parts)


def _broken_calls(old, new):
    """Why a call that suited the old parameters may not suit the new ones."""

    def positional(parameters):
        return [each.strip("/=") for each in parameters if not each.startswith("*")]

    def by_name(parameters):
        return {each.strip("*/=") or each: each for each in parameters}

    if positional(new)[: len(positional(old))] != positional(old):
        yield f"its positional parameters were {positional(old)}, and are now {positional(new)}"
    old, new = by_name(old), by_name(new)
    for name, was in old.items():
        if name not in new:
            yield f"it no longer takes {name}"
        elif new[name].startswith("/") and not was.startswith("/"):
            yield f"{name} is no longer a keyword"
    for name, now in new.items():
        if not now.endswith(("=", "*")) and old.get(name, "=").endswith("="):
            yield f"{name} is now required"


def breaks(old, new, path=()):
    """Each way in which code that was written for the old description could fail on the new one."""
    where = ".".join(path)
    if new is None or new["kind"] != old["kind"]:
        yield f"{where}: this {old['kind']} is {'gone' if new is None else 'now: ' + new['kind']}"
        return
    for problem in _broken_calls(old.get("parameters", []), new.get("parameters", [])):
        yield f"{where}: {problem}"
    yield from (f"{where}: {value} is gone" for value in old.get("values", []) if value not in new.get("values", []))
    yield from (f"{where}: {name} is now abstract" for name in new.get("abstract", []) if name not in old["abstract"])
    for name, member in old.get("members", {}).items():
        yield from breaks(member, new["members"].get(name), (*path, name))


if __name__ == "__main__":
    text = json.dumps(surface(Path(sys.argv[1])), indent=1)
    print(re.sub(r"\[[^]]*\]|\{[^{}]*\}", lambda leaf: json.dumps(json.loads(leaf[0])), text))  # one leaf a line
