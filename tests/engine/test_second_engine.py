"""A second engine in a process behaves like a first, whenever the first one ends."""

import gc
import weakref

import pytest
from vllm import LLM
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

from support import garbage
from support.checkpoints import tiny
from support.engines import Engine, arguments_for, engine
from support.oracle import assert_matches, prompts
from support.transfers import connector

PROMPTS = prompts(5, 40)


@pytest.fixture(autouse=True)
def vllm_freezes_as_for_a_user(monkeypatch):
    monkeypatch.setattr(gc, "freeze", garbage.freeze)
    monkeypatch.setattr(gc, "unfreeze", garbage.unfreeze)


def test_one_that_replaces_another_under_the_same_name():
    llm = LLM(**arguments_for(tiny("llama")))
    first = weakref.ref(Engine(llm).runner)
    llm = LLM(**arguments_for(tiny("llama")))
    gc.unfreeze()
    gc.collect()
    assert first() is None
    assert_matches(tiny("llama"), Engine(llm).generate(PROMPTS))
    llm.llm_engine.engine_core.shutdown()


def test_different_models_side_by_side_and_after_each_other():
    with engine(tiny("llama")) as dense:
        with engine(tiny("deepseek_v3")) as with_experts:
            for _ in range(2):
                assert_matches(tiny("llama"), dense.generate(PROMPTS))
                assert_matches(tiny("deepseek_v3"), with_experts.generate(PROMPTS))
            with engine(tiny("llama"), dtype="bfloat16"):
                pass
            assert_matches(tiny("deepseek_v3"), with_experts.generate(PROMPTS))
        assert_matches(tiny("llama"), dense.generate(PROMPTS))


def test_each_has_its_own_connector(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    first = LLM(**arguments_for(tiny("llama"), kv_transfer_config=connector(old, "kv_both", "ExampleConnector")))
    with engine(tiny("llama"), kv_transfer_config=connector(new, "kv_both", "ExampleConnector")) as second:
        first.llm_engine.engine_core.shutdown()
        assert_matches(tiny("llama"), second.generate(PROMPTS))
    assert list(new.rglob("*.safetensors"))
    assert not list(old.rglob("*.safetensors"))


def test_an_engine_leaves_nothing_behind():
    extra = {}
    with engine(tiny("llama"), additional_config=extra) as e:
        config, weights = e.llm.llm_engine.vllm_config, weakref.ref(e.worker.get_model())
    gc.collect()
    assert weights() is None
    assert _ROPE_DICT == config.compilation_config.static_forward_context == extra == {}
