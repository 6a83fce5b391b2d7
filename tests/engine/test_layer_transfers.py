"""A connector is called for each layer while the pass runs. The fixture loads a layer only when it is waited for."""

import pytest

from ascend.marks import emulated
from fixture_connectors import LayerByLayer
from runner_backends.cpu import CpuBackend
from runner_core.bridge.config.connectors import works_layer_by_layer
from runner_plugins.attention.gqa import GQALayer
from support.checkpoints import tiny
from support.drafters import assert_drafts_match, record_drafts, served
from support.engines import engine, greedy
from support.oracle import assert_matches, logprob_errors, prompts
from support.transfers import connector, decode_profile


def note_calls(monkeypatch, e):
    """Each call for a layer, with the number of the target's layers that have written the request's first block."""
    calls, pages = [], e.worker._access.pages

    def noting(kind, method):
        def noted(self, name, *arguments, **keywords):
            calls.append((kind, int(name.split(".")[2]), sum(not layer[1:].isnan().all() for layer in pages)))
            return method(self, name, *arguments, **keywords)

        return noted

    monkeypatch.setattr(LayerByLayer, "wait_for_layer_load", noting("wait", LayerByLayer.wait_for_layer_load))
    monkeypatch.setattr(LayerByLayer, "save_kv_layer", noting("save", LayerByLayer.save_kv_layer))
    return calls


IN_TURN = [(kind, layer, layer + (kind == "save")) for layer in range(3) for kind in ("wait", "save")]


@pytest.mark.parametrize("mode", ["none", "piecewise", "full"])
def test_each_layer_is_awaited_and_saved_in_its_turn_in_every_chunk(mode, tmp_path, monkeypatch):
    model, profile = tiny("llama", num_hidden_layers=3), {"graph": {"mode": mode, "token_sizes": [64]}}
    for role, chunks in (("kv_producer", 2), ("kv_consumer", 1)):
        with monkeypatch.context() as patch, engine(model, profile, kv_transfer_config=connector(tmp_path, role)) as e:
            calls = note_calls(patch, e)
            outputs = e.generate(prompts(100), greedy(1))
            assert_matches(model, outputs)
            assert e.stats["graph_replays"] == chunks * (mode != "none")
        assert calls[:6] == IN_TURN
        assert [call[:2] for call in calls] == [call[:2] for call in IN_TURN] * chunks
    assert outputs[0].num_cached_tokens == 99


def test_an_indexer_and_a_drafter_are_loaded_before_use_and_converted_after_their_load(tmp_path, monkeypatch):
    pair, profile = served("mtp-sfa")
    with engine(pair.target, profile, kv_transfer_config=connector(tmp_path, "kv_producer")) as e:
        e.generate(prompts(40), greedy(1))
    loaded = []
    monkeypatch.setattr(CpuBackend, "adopt_blocks", lambda _, cache, at: loaded.append(cache.keys[at[0]].isfinite()))
    with engine(pair.target, decode_profile(profile), kv_transfer_config=connector(tmp_path, "kv_consumer")) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, outputs := e.generate(prompts(40), greedy(6)))
        assert_drafts_match(pair, made)
    assert outputs[0].num_cached_tokens == 39
    assert [bool(block.all()) for block in loaded] == [True] * 3


def test_a_layer_whose_adapter_goes_around_attend_is_loaded_before_the_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(
        GQALayer, "attend", property(lambda layer, attend=GQALayer.attend: attend.__get__(layer), lambda *_: None)
    )
    for role in ("kv_producer", "kv_consumer"):
        with engine(tiny("llama"), kv_transfer_config=connector(tmp_path, role)) as e:
            assert_matches(tiny("llama"), outputs := e.generate(prompts(40), greedy(3)))
    assert outputs[0].num_cached_tokens == 39


@emulated
def test_a_devices_whole_graph_has_every_layer_loaded_first(tmp_path):
    model, flags = tiny("qwen3", head_dim=64, num_hidden_layers=3), {"dtype": "bfloat16", "block_size": 128}
    profile, found = {"backend": "npu", "strategies": {}, "graph": {"sizes": [1]}}, []
    for role, own in (("kv_producer", profile), ("kv_consumer", decode_profile(profile))):
        transfer = connector(tmp_path, role)
        with pytest.MonkeyPatch.context() as patch, engine(model, own, kv_transfer_config=transfer, **flags) as e:
            found.append(note_calls(patch, e))
            assert logprob_errors(model, e.generate(prompts(40), greedy(1))).abs().max() < 0.3
            assert e.stats["graph_replays"] == (role == "kv_consumer")
    assert found[0] == IN_TURN
    assert [kind for kind, *_ in found[1]] == ["wait"] * 3 + ["save"] * 3


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("NixlConnector", {}, False),
        ("MooncakeConnector", {}, False),
        ("MooncakeConnector", {"transfer_mode": "layerwise"}, True),
        ("MultiConnector", {"connectors": [{"kv_connector": "OffloadingConnector"}]}, False),
        ("MultiConnector", {"connectors": [{"kv_connector": "NixlConnector"}, {"kv_connector": "Theirs"}]}, True),
    ],
)
def test_graphs_get_no_callbacks_for_a_connector_that_sends_whole_requests(name, settings, expected, tmp_path):
    transfer = connector(tmp_path, "kv_both")
    transfer.kv_connector, transfer.kv_connector_extra_config = name, settings
    assert works_layer_by_layer(transfer) == expected
