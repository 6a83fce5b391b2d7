"""Builds docs/api.md from the source of each name in the public packages' `__all__`.

The packages are imported to find where each name is defined. Signatures and docstrings are then read from the source,
because annotations keep their short names there, and Python discards the docstring of a field.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import EnumType
from functools import cache
from importlib import import_module
from itertools import zip_longest
from pathlib import Path

import attrs

PAGE = Path(__file__).parents[2] / "docs/api.md"
PACKAGES = "runner_strategies", "runner_graph", "runner_backends", "runner_core"
INTRODUCTION = """# API reference

`make pages` writes this from the docstrings. [Hooks](hooks.md) have a page of their own, and
[Writing a plugin](plugins.md) is the tutorial. A class lists only what it adds to its public bases.

<!-- fmt: off -->"""  # ruff formats code in Markdown, which would make the page differ from this script's output.
SHOWN_DECORATORS = "abstractmethod", "classmethod", "staticmethod", "operation", "contextmanager"
ONLY_MEMBERS = {"Worker": ["runner_stats"]}  # Its other methods are the interface that vLLM calls.
PROPERTIES = {"property", "cached_property"}
LINE_LENGTH = 110


@dataclass
class Entry:
    """A public name, or a member of a public class."""

    name: str
    signature: str
    doc: str | None
    is_attribute: bool = False
    members: list["Entry"] = field(default_factory=list)


@cache
def _tree(module):
    return ast.parse(Path(sys.modules[module].__file__).read_text())


def _class_body(cls):
    return next(
        node for node in _tree(cls.__module__).body if isinstance(node, ast.ClassDef) and node.name == cls.__name__
    ).body


def _call(name, parameters, returns=""):
    """One parameter to a line, if they do not fit on one."""
    line = f"{name}({', '.join(parameters)}){returns}"
    return (
        line if len(line) <= LINE_LENGTH else f"{name}(\n" + "".join(f"    {p},\n" for p in parameters) + f"){returns}"
    )


def _parameter(name, annotation, default):
    return name + (f": {annotation}" if annotation else "") + (f" = {default}" if default else "")


def _code(node):
    return node and ast.unparse(node)


def _parameters(function):
    spec = function.args

    def show(argument, default=None, stars=""):
        return _parameter(stars + argument.arg, _code(argument.annotation), _code(default))

    positional = [*spec.posonlyargs, *spec.args]
    shown = [show(*pair) for pair in zip_longest(positional[::-1], spec.defaults[::-1])][::-1]
    if spec.posonlyargs:
        shown.insert(len(spec.posonlyargs), "/")
    if spec.vararg or spec.kwonlyargs:
        shown.append(show(spec.vararg, stars="*") if spec.vararg else "*")
    shown += map(show, spec.kwonlyargs, spec.kw_defaults)
    shown += [show(spec.kwarg, stars="**")] if spec.kwarg else []
    return [each for each in shown if each not in ("self", "cls")]


def _decorators(function):
    return [ast.unparse(getattr(each, "func", each)) for each in function.decorator_list]


def _function(node):
    doc, decorators = ast.get_docstring(node), _decorators(node)
    if PROPERTIES.intersection(decorators):
        return Entry(node.name, _parameter(node.name, _code(node.returns), None), doc, is_attribute=True)
    marks = "".join(f"@{name}\n" for name in decorators if name in SHOWN_DECORATORS)
    returns = f" -> {_code(node.returns)}" if node.returns else ""
    return Entry(node.name, marks + _call(f"def {node.name}", _parameters(node), returns), doc)


def _default(value):
    """The value that an assignment gives, seen through attrs' `field`."""
    if not (isinstance(value, ast.Call) and _code(value.func) == "field"):
        return _code(value)
    given = {keyword.arg: _code(keyword.value) for keyword in value.keywords}
    return f"{given['factory']}()" if "factory" in given else given.get("default")


def _assignments(body):
    """(target, annotation, value, docstring) for each name that the statements assign."""
    for node, after in zip_longest(body, body[1:]):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            text = after.value.value if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant) else None
            doc = inspect.cleandoc(text) if isinstance(text, str) else None
            for target in getattr(node, "targets", None) or [node.target]:
                for each in getattr(target, "elts", [target]):
                    value = _default(node.value) if each is target else None
                    yield _code(each), _code(getattr(node, "annotation", None)), value, doc


def _defined_in(body) -> Iterator[Entry]:
    """The attributes and functions of a class or module, with the attributes that its constructor sets."""
    for name, annotation, value, doc in _assignments(body):
        yield Entry(name, _parameter(name, annotation, value), doc, is_attribute=True)
    for node in body:
        if isinstance(node, ast.FunctionDef) and not any(name.endswith(".setter") for name in _decorators(node)):
            yield _function(node)
            if node.name == "__init__":
                yield from _set_by_constructor(node)


def _set_by_constructor(function):
    types = {argument.arg: _code(argument.annotation) for argument in ast.walk(function) if type(argument) is ast.arg}
    for target, annotation, value, doc in _assignments(function.body):
        if (name := target.removeprefix("self.")) != target and name.isidentifier():
            yield Entry(name, _parameter(name, annotation or types.get(value), None), doc, is_attribute=True)


def _our_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("runner_")]


def _members(classes):
    """By name. A subclass's definition replaces its base's, but keeps the base's docstring if it has none."""
    members = {}
    for cls in reversed(classes):
        for entry in _defined_in(_class_body(cls)):
            if (earlier := members.get(entry.name)) and not entry.doc:
                entry.doc = earlier.doc
                entry = earlier if entry.signature == entry.name else entry
            members[entry.name] = entry
    return members


def _constructor(cls):
    if isinstance(cls, EnumType) or getattr(cls, "_is_protocol", False):
        return None
    bodies = [_class_body(base) for base in _our_bases(cls)]
    if attrs.has(cls):
        declared = {name: rest for body in reversed(bodies) for name, *rest, _ in _assignments(body)}
        fields = sorted((each for each in attrs.fields(cls) if each.init), key=lambda each: each.kw_only)
        parameters = [_parameter(each.alias, *declared[each.name]) for each in fields]
        if any(each.kw_only for each in fields):
            parameters.insert(sum(not each.kw_only for each in fields), "*")
        return _call(cls.__name__, parameters)
    methods = (node for body in bodies for node in body if isinstance(node, ast.FunctionDef))
    initializer = next((node for node in methods if node.name == "__init__"), None)
    return initializer and _call(cls.__name__, _parameters(initializer))


def _class(cls, public):
    inherited = {ancestor for base in cls.__mro__[1:] if base in public for ancestor in base.__mro__}
    members = _members([base for base in _our_bases(cls) if base not in inherited])
    foreign = [base for base in cls.__mro__ if base not in _our_bases(cls) and base is not object]
    from_bases = _members([base for base in _our_bases(cls) if base in inherited])
    shown = []
    for name, entry in members.items():
        if (name.startswith("_") and name != "__call__") or name not in ONLY_MEMBERS.get(cls.__name__, [name]):
            continue
        if not entry.doc and name in from_bases:  # The base explains it, so only a new value is worth showing.
            if not entry.is_attribute or " = " not in entry.signature:
                continue
            entry.doc = from_bases[name].doc
        shown.append(entry)
    nearest = [base for base in cls.__mro__[1:] if base in public or base in foreign]
    bases = [base.__name__ for base in nearest if not any(base in other.__mro__[1:] for other in nearest)]
    header = f"class {cls.__name__}" + (f"({', '.join(bases)})" if bases else "")
    docs = [vars(cls).get("__doc__"), members["__init__"].doc if "__init__" in members else None]
    doc = docs[0] and "\n\n".join(map(inspect.cleandoc, filter(None, docs)))
    return Entry(cls.__name__, "\n".join(filter(None, [header, _constructor(cls)])), doc, members=shown)


def _find(module, name):
    """A function's or variable's definition, found by following the imports that lead to it."""
    for node in ast.walk(_tree(module)):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _find(node.module, alias.name)
    return next(entry for entry in _defined_in(_tree(module).body) if entry.name == name)


@cache
def entries():
    """For each package, the entries of its public names."""
    packages = {name: import_module(name) for name in PACKAGES}
    values = {
        (key, name): getattr(each, name) for key, each in packages.items() for name in getattr(each, "__all__", ())
    }
    public = {value for value in values.values() if inspect.isclass(value)}
    found = {package: [] for package in PACKAGES}
    for (package, name), value in sorted(values.items(), key=lambda item: item[0][1].lower()):
        if inspect.isclass(value):
            found[package].append(_class(value, public))
        else:
            found[package].append(_find(value.__module__ if inspect.isfunction(value) else package, name))
    return found


def undocumented():
    """The public names and members that have no docstring."""
    for package, names in entries().items():
        for entry in names:
            yield from [f"{package}.{entry.name}"] * (not entry.doc)
            lacking = [member.name for member in entry.members if not member.doc]
            yield from (f"{package}.{entry.name}.{name}" for name in lacking)


def _row(entry):
    cells = f"`{entry.signature}`", " ".join((entry.doc or "").split())
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _paragraphs(entry, heading):
    yield from (heading, f"```python\n{entry.signature}\n```", entry.doc)
    if attributes := [member for member in entry.members if member.is_attribute]:
        yield "\n".join(["| Attribute | Meaning |", "|---|---|", *map(_row, attributes)])
    for method in (member for member in entry.members if not member.is_attribute):
        yield from _paragraphs(method, f"#### `{entry.name}.{method.name}`")


def page():
    paragraphs = [INTRODUCTION]
    for package, names in entries().items():
        index = ", ".join(f"[`{entry.name}`](#{entry.name.lower()})" for entry in names)
        paragraphs += [f"## `{package}`", inspect.getdoc(sys.modules[package]), index]
        for entry in names:
            paragraphs += _paragraphs(entry, f"### `{entry.name}`")
    return "\n\n".join(filter(None, paragraphs)) + "\n"
