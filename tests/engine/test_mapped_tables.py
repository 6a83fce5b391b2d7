"""Embeddings and output layers are read from the checkpoint's file while it loads, and never afterwards."""

import shutil
from pathlib import Path

import pytest

from runner_core.bridge.model.operands import VllmLoader
from runner_plugins.layers.dense import vllm_adapter as dense_adapter
from support.checkpoints import tiny
from support.engines import engine
from support.marks import slow
from support.online import rounded_beforehand
from support.oracle import assert_matches, prompts

VOCAB = 256  # vLLM pads a table to a multiple of 64 rows, and a padded one is copied
EAGER = {"graph": {"mode": "none"}}


def _file_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[-1]
    return "unmapped"


def _assert_outlives_its_file(model, oracle, profile, folder):
    file = shutil.copytree(model, folder / "model") / "model.safetensors"
    with engine(str(file.parent), {**EAGER, **profile}) as e:
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
        assert_matches(oracle, e.generate(prompts(3, 40)))


@pytest.mark.parametrize(
    ("weights", "tied"),
    [({}, False), ({"packing": "never"}, True), ({"quantize": "int8"}, True), slow({"packing": "never"}, False)],
)
def test_a_loaded_model_outlives_its_file(weights, tied, tmp_path):
    model = tiny("llama", vocab_size=VOCAB, tie_word_embeddings=tied)
    oracle = rounded_beforehand(model, "int8") if "quantize" in weights else model
    _assert_outlives_its_file(model, oracle, {"weights": weights}, tmp_path)


def test_so_does_a_table_that_no_plugin_takes(monkeypatch, tmp_path):
    with_weight = dense_adapter._with_weight

    def leaving_embeddings(plugin, layer, loader):
        return None if type(layer).__name__ == "VocabParallelEmbedding" else with_weight(plugin, layer, loader)

    monkeypatch.setattr(dense_adapter, "_with_weight", leaving_embeddings)
    model = tiny("llama", vocab_size=VOCAB, tie_word_embeddings=False)
    _assert_outlives_its_file(model, model, {}, tmp_path)


def test_so_does_a_table_that_a_plugin_takes_and_keeps_as_it_is(monkeypatch, tmp_path):
    monkeypatch.setattr(VllmLoader, "shared_weight", VllmLoader.take_weight)
    model = tiny("llama", vocab_size=VOCAB, tie_word_embeddings=False)
    _assert_outlives_its_file(model, model, {}, tmp_path)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of mapped files")
def test_tables_are_packed_straight_from_the_file(monkeypatch):
    prepare, sources = VllmLoader.prepare, []

    def noting_source(loader, weight, **options):
        if weight.origin.layer.endswith(("embed_tokens", "lm_head")):
            sources.append(Path(_file_at(weight.values.data_ptr())).name)
        return prepare(loader, weight, **options)

    monkeypatch.setattr(VllmLoader, "prepare", noting_source)
    with engine(tiny("llama", vocab_size=VOCAB, tie_word_embeddings=False), EAGER):
        assert sources == ["model.safetensors"] * 2
