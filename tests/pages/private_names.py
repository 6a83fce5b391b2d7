"""Finds where our source uses a private name that it does not define, and reads the table in docs/internals.md.

The scan does not know types. It relies on our own habit of keeping a private name within its class or file.
"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/internals.md"
SOURCE_FOLDERS = "runner_core", "strategies", "graph", "backends", "plugins"
BY_NAME = {"getattr": 1, "setattr": 1, "hasattr": 1, "delattr": 1, "import_module": 0}  # the argument with the name
PLAIN_DECORATORS = {"classmethod", "staticmethod", "property"}
OF_PYTHON = {"_asdict", "_fields", "_make", "_replace", "_missing_"}


def _is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None and name not in OF_PYTHON


def _is_own(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def _in_class_bodies(tree):
    """(name, statement) for each method and class attribute."""
    for statement in (each for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for each in node.body):
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            yield statement.name, statement
        for target in getattr(statement, "targets", None) or [getattr(statement, "target", None)]:
            if isinstance(target, ast.Name):
                yield target.id, statement


def _defined(tree):
    stores = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {name for name, _ in _in_class_bodies(tree)} | {node.attr for node in stores if _is_own(node.value)}


def _texts(node):
    """Strings that name an attribute or a module."""
    candidates = []
    if isinstance(node, ast.Call) and (place := BY_NAME.get(ast.unparse(node.func))) is not None:
        candidates = node.args[place : place + 1]
    elif isinstance(node, ast.Dict):
        candidates = node.keys
    elif isinstance(node, ast.Subscript):
        candidates = [node.slice]
    return [each.value for each in candidates if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def _borrowed(tree, defined_anywhere, read_anywhere):
    defined_here = _defined(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            yield from (part for path in paths if not path.startswith("runner_") for part in path.split("."))
        elif isinstance(node, ast.Attribute):
            ours = defined_anywhere if _is_own(node.value) else defined_here
            if node.attr not in ours or ast.unparse(node.value) == "super()":
                yield node.attr
        yield from (part for text in _texts(node) for part in text.split(".") if part not in defined_here)
    # A private member that we define and never read is there for a base class of theirs.
    for name, statement in _in_class_bodies(tree):
        decorators = {ast.unparse(each) for each in getattr(statement, "decorator_list", ())}
        if name not in read_anywhere and decorators <= PLAIN_DECORATORS:
            yield name


def scan(sources):
    """{(file, private name)} for a mapping from files to their text."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    read = {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes if _is_read(node)}
    defined = set().union(*map(_defined, trees.values()))
    return {
        (path, name) for path, tree in trees.items() for name in _borrowed(tree, defined, read) if _is_private(name)
    }


def _is_read(node):
    return isinstance(getattr(node, "ctx", None), ast.Load)


def sources():
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py") if "build" not in path.parts]
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in paths}


def rows():
    """(names, places, tests) for each row of the page's table. A place is the end of a file's path."""
    table = [line.split(" | ") for line in PAGE.read_text().splitlines() if re.match(r"\| [^*]", line)][1:]
    for what, where, _, tests in table:
        quoted = [re.findall("`(.*?)`", cell) for cell in (what, where, tests)]
        yield {name for code in quoted[0] for name in re.findall(r"\w+", code) if _is_private(name)}, *quoted[1:]
