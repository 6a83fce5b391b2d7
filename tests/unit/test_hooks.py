"""The forms that pluggy allows an implementation either work or are refused by name."""

import pytest

from runner_core.hooks import Hooks
from runner_strategies import CacheAccess, Refusal, hookimpl


class Defaults:
    @hookimpl
    def build_metadata(self, sequences, captured=None, own="kept"):
        return sequences, captured, own

    @hookimpl
    def propose(self, count=0):
        return count


class Renamed:
    @hookimpl(specname="split_cache", tryfirst=True)
    def add_a_letter(self, access):
        return CacheAccess(access.writer + "r", None)


class Plain:
    @hookimpl
    def split_cache(self, interleave, access):
        return interleave and CacheAccess(access.writer + "p", None)


class Twice(Renamed, Plain):
    pass


class Wrapper:
    @hookimpl(wrapper=True)
    def classify(self):
        return (yield)


def test_arguments_with_defaults_get_the_hooks_values():
    hooks = Hooks({"defaults": Defaults()})
    assert hooks.build_metadata("defaults", "batch", "sequences", True) == ("sequences", True, "kept")
    assert hooks.propose("verified", 3) == 3


def test_plugins_apply_in_the_profiles_order_and_may_abstain():
    hooks = Hooks({"plain": Plain(), "renamed": Renamed()})
    assert hooks.split_cache(CacheAccess("", None), 1).writer == "pr"
    assert hooks.split_cache(CacheAccess("", None), None).writer == "r"


@pytest.mark.parametrize(("plugin", "hook"), [(Twice, "split_cache"), (Wrapper, "classify")])
def test_what_would_be_ignored_is_refused(plugin, hook):
    with pytest.raises(Refusal, match=f"plugin 'odd' must implement {hook} once"):
        Hooks({"odd": plugin()})
