from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Literal

import attrs
import pytest

from runner_core.profile.reading import builtin_profiles, load_profile
from runner_core.profile.structure import structure
from runner_strategies import Refusal

TIDY = """version = 1
backend = "cpu"

[strategies]
classify = ["decode"]
graph_update = "host_params"

[graph]
mode = "full_decode_only"
sizes = [4]

[plugins.cpu]
threads = 2
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        (path := tmp_path / "my.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_profile(path)

    return write_and_load


def test_values(load):
    profile = load(TIDY)
    assert (profile.backend, profile.graph.mode, profile.graph.sizes) == ("cpu", "full_decode_only", (4,))
    assert (profile.strategies.classify, profile.strategies.graph_update) == (("decode",), "host_params")
    assert profile.plugins == {"cpu": {"threads": 2}}
    assert load_profile(profile.as_data()) == profile


@pytest.mark.parametrize(
    "content",
    [
        TIDY.encode("utf-8-sig"),
        TIDY.encode("utf-16"),
        TIDY.encode("utf-16-be"),
        TIDY.replace("\n", "\r\n"),
        TIDY.replace("\n", "\r\n").encode("utf-16"),
        TIDY.upper(),
        TIDY.replace("_", "-"),
        TIDY.replace('["decode"]', '"decode"').replace("[4]", "4"),
        TIDY.replace('"host_params"', '["host_params"]'),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "notepad", "upper", "hyphens", "one-for-list", "list-for-one"],
)
def test_as_people_save_it(load, content):
    assert load(content) == load(TIDY)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version = 1\n\n[graph\n", "line 3"),
        ('version = 1\nbackend = "cpu', "line 2"),
        (b"version = 1\n# caf\xe9\n", "line 2 is not utf-8"),
        ("version = 2", "version 2 is not known"),
        ("[grahp]", "unknown key 'grahp'; did you mean 'graph'"),
        ("[graph]\nsize = [1]", r"unknown key in \[graph\] 'size'; did you mean 'sizes'"),
        ('[graph]\nmode = "ful_decode"', "did you mean 'full_decode_only'"),
        ('[strategies]\nattention = "gqaa"', "unknown plugin 'gqaa'; did you mean 'gqa'"),
        ("[plugins.cpu]\nthread = 1", r"\[plugins.cpu\] 'thread'; did you mean 'threads'"),
        ("[plugins.cpuu]", "unknown plugin 'cpuu'"),
        ('[plugins.cpu]\nthreads = "2"', "plugins.cpu.threads must be a whole number, not '2'"),
        ("[plugins.cpu]\nthreads = true", "must be a whole number"),
        ("[plugins.cpu]\nthreads = -1", r"\[plugins.cpu\]: 'threads' must be >= 0"),
        ("[graph]\nsizes = [0]", "between 1 and"),
        ("[graph]\nsizes = []", "must hold 1 to"),
        ("[graph]\nsizes = [1.5]", "graph.sizes must be a whole number"),
        ("graph = 3", "graph must be a table"),
        ('[strategies]\ngraph_update = ["static_buffers", "host_params"]', "takes exactly one name, but has 2"),
        ('[strategies]\nclassify = ["decode", "Decode"]', "lists 'decode' twice"),
        ('[strategies]\nclassify = "gqa"', "'gqa' has the role attention"),
        ('backend = "cpu"\nBackend = "reference"', "twice"),
        ('[strategies]\nclassify = "os:system"', "unknown plugin 'os:system'"),
        ('[strategies]\nclassify = "unimportable"', "'unimportable' is installed but does not import"),
        ("#" * (1 << 20) + "\n", "at most 1 MiB"),
        ("x = " + "[" * 9000, "nested too deeply|line 1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_profile_names_the_file_and_the_cause(load, content, message):
    with pytest.raises(Refusal, match=f"my.toml: .*({message})"):
        load(content)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.toml", "absent.toml: .*No such file"),
        ("eagre", "did you mean 'eager'"),
        ("/", "directory"),
        (3, "a path"),
    ],
)
def test_a_profile_that_is_not_there(source, message):
    with pytest.raises(Refusal, match=message):
        load_profile(source)


@pytest.mark.parametrize("name", builtin_profiles())
def test_builtin_profiles_load_by_any_spelling(name):
    assert load_profile(name.upper().replace("_", "-")) == load_profile(builtin_profiles()[name]) != load_profile({})


class Speed(Enum):
    SLOW = "slow"
    VERY_FAST = "very-fast"


def option(kind, value):
    return structure(attrs.make_class("Options", {"x": attrs.field(type=kind)}), {"x": value}, "plugins.p").x


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (int | str, 3, 3),
        (int | str, "auto", "auto"),
        (Literal["auto"] | float, 2, 2.0),
        (Literal[4, 8], 8, 8),
        (Literal["NZ"], "nz", "NZ"),
        (Path, "~/a b", Path.home() / "a b"),
        (Path | None, Path("a"), Path("a")),
        (Path | None, None, None),
        (list[Path], "a", [Path("a")]),
        (tuple[str, int], ["a", 1], ("a", 1)),
        (Sequence[int], [1, 2], (1, 2)),
        (frozenset[str], ["a"], frozenset("a")),
        (Speed, "very_fast", Speed.VERY_FAST),
    ],
)
def test_types_of_options(kind, given, expected):
    found = option(kind, given)
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (int | str, 1.5, "plugins.p.x must be a whole number, not 1.5; or plugins.p.x must be text"),
        (Path, 3, "must be a path"),
        (Path, "", "must be a path"),
        (Literal[1, 8], True, "valid: 1, 8"),
        (tuple[str, int], ["a"], "takes 2 values"),
        (Speed, "fast", "did you mean 'very-fast'"),
    ],
)
def test_an_option_of_the_wrong_type(kind, given, message):
    with pytest.raises(Refusal, match=message):
        option(kind, given)


def test_later_profiles_win_key_by_key_and_lists_are_replaced():
    first = {"graph": {"mode": "full", "sizes": [1, 2]}, "plugins": {"ngram": {"tokens": 2, "min_match": 1}}}
    second = {"Graph": {"sizes": 4}, "strategies": {"classify": "decode"}, "plugins": {"NGram": {"Min-Match": 2}}}
    assert load_profile(["cuda", first, "pd-decode", second, "npu"]) == load_profile(
        {
            "backend": "npu",
            "strategies": {"classify": ["decode"]},
            "graph": {"mode": "full", "sizes": [4]},
            "disaggregation": {"role": "decode"},
            "plugins": {"ngram": {"tokens": 2, "min_match": 2}},
        }
    )


def test_commas_separate_profiles_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNNER_PROFILE", "npu, eager")
    assert (load_profile().backend, load_profile().graph.mode) == ("npu", "none")
    assert load_profile(["ngram"]).backend is None
    Path("npu, eager").write_text('backend = "reference"')
    assert load_profile().backend == "reference"
    with pytest.raises(Refusal, match="has an empty name"):
        load_profile("npu,")


def test_an_error_names_the_one_file_or_all_that_set_the_options(tmp_path):
    (first := tmp_path / "first.toml").write_text('backend = "npo"')
    with pytest.raises(Refusal, match=r"first\.toml: unknown plugin 'npo'"):
        load_profile([first, "cuda"])
    first.write_text("[plugins.ngram]\ntokens = 99")
    assert load_profile([first, {"plugins": {"ngram": {"tokens": 2}}}]).plugins == {"ngram": {"tokens": 2}}
    with pytest.raises(Refusal, match=r"first\.toml \+ .*ngram\.toml: .*'tokens' must be <="):
        load_profile([first, "ngram"])
