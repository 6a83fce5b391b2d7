"""What release 0.1 made public still works. tests/released holds the record of it."""

import inspect
import json
import tomllib
from abc import ABC, abstractmethod
from pathlib import Path

import pytest

import runner_core
from released import freeze
from released.install import EXAMPLE, PLUGINS, released_example
from released.surface import breaks, describe
from runner_core import registry
from runner_core.profile.reading import load_profile
from support.marks import few_schedules_then_all

PROFILES = freeze.HERE / "profiles"
BUILTIN = sorted(PROFILES.glob("builtin/*.toml"))


def test_the_record_is_unchanged():
    assert freeze.checksums() == json.loads((freeze.HERE / "checksums.json").read_text())


@few_schedules_then_all
@pytest.mark.parametrize("name", PLUGINS)
def test_the_example_conforms(name):
    with released_example():
        assert Path(inspect.getfile(registry.load(name))).is_relative_to(EXAMPLE)
        runner_core.check(name)


def settings(table, prefix=""):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, tuple(value) if isinstance(value, list) else value


@pytest.mark.parametrize(
    "path", [*BUILTIN, PROFILES / "documented.toml", EXAMPLE / "profile.toml"], ids=lambda p: p.stem
)
def test_a_profile_loads_whole(path):
    with released_example():
        loaded = load_profile(path)
    assert set(settings(tomllib.loads(path.read_text()))) <= set(settings(loaded.as_data()))


@pytest.mark.parametrize("path", BUILTIN, ids=lambda path: path.stem)
def test_a_builtin_name_keeps_its_settings(path):
    """Only the attention plugins may gain others at their end, which serve models that the first ones refuse."""
    released, today = (dict(settings(load_profile(source).as_data())) for source in (path, path.stem))
    if attention := released.get("strategies.attention"):
        today["strategies.attention"] = today["strategies.attention"][: len(attention)]
    assert released.items() <= today.items()


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda b=1, a=1, *, c=2: None, "positional parameters"),
        (lambda a, *, b=1, c=2: None, "positional parameters"),
        (lambda a, /, b=1, *, c=2: None, "a is no longer a keyword"),
        (lambda a, b=1: None, "no longer takes c"),
        (lambda a, b, *, c=2: None, "b is now required"),
        (lambda a, b=1, *, c=2, d: None, "d is now required"),
        (3, "now: value"),
    ],
)
def test_the_comparison_finds_a_broken_call(new, problem):
    found = list(breaks(describe(lambda a, b=1, *, c=2: None), describe(new)))
    assert [problem in each for each in found] == [True] * bool(problem)


def test_the_comparison_finds_a_lost_member_and_a_new_duty():
    class Old:
        def __init__(self):
            self.size = 1

    class New(ABC):
        def __init__(self):
            self.length = 1

        @abstractmethod
        def run(self): ...

    found = list(breaks(describe(Old), describe(New), ("Base",)))
    assert found == ["Base: run is now abstract", "Base.size: this attribute is gone"]
