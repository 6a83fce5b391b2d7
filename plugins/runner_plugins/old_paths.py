"""Keeps the import paths of release 0.1 working. Each is another name for the same module."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "gqa": "attention.gqa",
    "mla": "attention.mla",
    "sfa": "attention.sfa",
    "dcp": "parallel.dcp",
    "pcp": "parallel.pcp",
    "decode": "classify.decode",
    "pd_recompute": "classify.pd_recompute",
    "ngram": "proposers.ngram",
    "drafting": "proposers",
}


def _new_path(name: str) -> str | None:
    package, _, path = name.partition(".")
    first, dot, rest = path.partition(".")
    return f"{package}.{MOVED[first]}{dot}{rest}" if package == "runner_plugins" and first in MOVED else None


class OldPaths(MetaPathFinder, Loader):
    """An import hook. It imports nothing until an old path is asked for, so vLLM stays out of plain plugins."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _new_path(name) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(str(_new_path(module.__name__)))
