"""Whatever a file holds, the reader gives a profile that reads back equal, or a refusal that names the file."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_core.profile.reading import builtin_profiles, load_profile
from runner_strategies import Refusal

SIZES = st.lists(st.integers(1, 65536), min_size=1, max_size=5)


def table(**keys):
    return st.fixed_dictionaries({}, optional=keys)


def some_of(*names):
    return st.lists(st.sampled_from(names), unique=True)


VALID = table(
    version=st.just(1),
    backend=st.sampled_from(["auto", "cpu", "reference"]),
    strategies=table(
        classify=some_of("decode", "pd_recompute"),
        attention=some_of("gqa", "mla", "sfa"),
        context_parallel=some_of("pcp", "dcp"),
        proposer=st.sampled_from(["mtp", "draft_model"]),
    ),
    graph=table(mode=st.sampled_from(["none", "full_decode_only"]), sizes=SIZES, verify=st.integers(0, 1000)),
    experts=table(shared=st.just("data_parallel")),
    plugins=table(eagle=table(model=st.text(), tokens=st.integers(0, 8), adaptive=st.booleans())),
)
WORDS = st.sampled_from(
    ["version", "backend", "strategies", "graph", "plugins", "sizes", "verify", "mode", "mla", "cpu"]
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.text(), inner, max_size=3),
)


def toml(data, spell, path=()):
    plain = [(key, value) for key, value in data.items() if not isinstance(value, dict)]
    text = "".join(f"{spell(key)} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in plain)
    for key in (key for key, value in data.items() if isinstance(value, dict)):
        text += f"[{'.'.join(map(spell, (*path, key)))}]\n" + toml(data[key], spell, (*path, key))
    return text.replace("\x7f", "\\u007f")


def values(data, path=()):
    for key, value in data.items():
        if isinstance(value, dict):
            yield from values(value, (*path, key))
        else:
            yield (*path, key), tuple(value) if isinstance(value, list | tuple) else value


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "my.toml"


@given(
    VALID,
    st.sampled_from([str, str.upper, lambda key: key.replace("_", "-")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_valid_profile_loads_whole(path, data, spell, encoding, newline):
    path.write_text(toml(data, spell), encoding, newline=newline)
    loaded = load_profile(path)
    assert dict(values(loaded.as_data())) == {("version",): 1, **dict(values(data))}
    assert load_profile(json.loads(json.dumps(loaded.as_data()))) == loaded


def loads_or_is_refused(source, name):
    try:
        profile, message = load_profile(source), name
    except Refusal as refusal:
        profile, message = None, str(refusal)
    assert name in message
    assert profile is None or load_profile(profile.as_data()) == profile


@settings(max_examples=300)
@given(st.dictionaries(WORDS, ANYTHING, max_size=2))
def test_any_data(data):
    loads_or_is_refused(data, "profile")


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(builtin_profiles().values())), st.integers(0, 200), st.integers(0, 5), st.binary(max_size=5)
)
def test_any_damage_to_a_file(path, original, start, length, noise):
    content = original.read_bytes()
    path.write_bytes(content[:start] + noise + content[start + length :])
    loads_or_is_refused(path, "my.toml")
