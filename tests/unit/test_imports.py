"""import-linter checks which modules are imported. These check the names, the example, and circles."""

import ast
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[2]
PUBLIC = "runner_strategies", "runner_graph", "runner_backends"


def imports_in(folder):
    """(file, module, name), where the name is None for `import module`."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((path, node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, alias.name, None) for alias in node.names)


def test_plugins_and_backends_take_only_exported_names():
    taken = [found for folder in ("plugins", "backends") for found in imports_in(folder) if found[1] in PUBLIC]
    assert len(taken) > 100
    assert [(path, name) for path, module, name in taken if name not in import_module(module).__all__] == []


def test_the_example_imports_only_the_public_packages():
    modules = {module for _, module, _ in imports_in("plugins/example")}
    ours = {module for module in modules if module.startswith(("runner_", "vllm")) and "example" not in module}
    assert ours == {"runner_strategies", "runner_backends"}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph(*PUBLIC, "runner_core", "runner_plugins", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 100  # it raises CycleError, which names the circle
