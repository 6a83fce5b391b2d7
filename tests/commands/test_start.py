"""What `generate` leaves out in order to start sooner. test_cli.py checks its answers."""

import json
import sys
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoTokenizer

from runner_core.bridge.commands.engine import engine_flags
from runner_core.bridge.commands.generation import Generation
from runner_strategies import Refusal
from support.checkpoints import tiny, with_tokenizer
from support.engines import load_class_here
from support.oracle import reference_model
from support.processes import run

PROMPTS = ["Why is the sky blue?", "Why?"]
NEW_TOKENS = 20
WATCHED_COMMAND = """
import gc, json, os, sys
from runner_core.cli import main

sys.argv[1:] = "generate", "hi", "--max-tokens", "2"
status = main()
imported = [name for name in ("b12x", "ml_dtypes", "torch._inductor.compile_fx") if name in sys.modules]
variable = os.environ.get("TORCHDYNAMO_DISABLE")
gc.unfreeze()
print(json.dumps([status, imported, variable, gc.isenabled(), gc.get_freeze_count() > 0]))
"""


@pytest.fixture
def started():
    runs = []

    def start(*flags, profile=None):
        load_class_here("LlamaForCausalLM")
        arguments = engine_flags(with_tokenizer(tiny("llama")), profile, ["--dtype", "float32", *flags])
        runs.append(generation := Generation(arguments, PROMPTS, [], chat=False))
        generation.start(NEW_TOKENS)
        return generation

    yield start
    for generation in runs:
        generation.engine.engine_core.shutdown()


@pytest.mark.parametrize("profile", [None, pytest.param("ngram", marks=pytest.mark.slow)])
def test_an_engine_just_long_enough_gives_every_token(started, profile):
    generation, folder = started(profile=profile), with_tokenizer(tiny("llama"))
    tokenizer, texts, counts = AutoTokenizer.from_pretrained(folder), ["", ""], [0, 0]
    for index, text, count, _ in generation.stream(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True):
        texts[index] += text
        counts[index] += count
    assert counts == [NEW_TOKENS] * 2
    for prompt, text in zip(PROMPTS, texts, strict=True):
        ids = tokenizer.encode(prompt)
        for _ in range(NEW_TOKENS):
            ids.append(int(reference_model(tiny("llama"))(torch.tensor([ids])).logits[0, -1].argmax()))
        assert text == tokenizer.decode(ids[-NEW_TOKENS:], skip_special_tokens=True)
    assert generation.config.model_config.max_model_len == len(tokenizer.encode(PROMPTS[0])) + NEW_TOKENS
    assert generation.engine.collective_rpc("runner_stats")[0]["eager_steps"] == {"prefill": 1}


@pytest.mark.parametrize(
    ("flags", "profile"),
    [pytest.param(["-cc.cudagraph_mode=FULL"], None, marks=pytest.mark.slow), ([], {"graph": {"token_sizes": [64]}})],
    ids=["flag", "profile"],
)
def test_the_users_own_sizes_and_graphs_stay(started, flags, profile):
    generation = started("--max-model-len", "96", "--max-num-seqs", "3", *flags, profile=profile)
    assert list(generation.stream(max_tokens=2))
    assert (generation.config.model_config.max_model_len, generation.config.scheduler_config.max_num_seqs) == (96, 3)
    assert generation.engine.collective_rpc("runner_stats")[0]["eager_steps"] == {}


def test_generate_makes_no_copy_of_the_tokenizer(started, monkeypatch):
    kind = type(AutoTokenizer.from_pretrained(with_tokenizer(tiny("llama"))))
    monkeypatch.setattr(kind, "__deepcopy__", copies := Mock(), raising=False)
    started("--enforce-eager")
    copies.assert_not_called()


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--skip-tokenizer-init", "a prompt needs the tokenizer"), ("--data-parallel-size=2", "needs a server")],
)
def test_flags_that_generate_cannot_follow(started, flag, message):
    with pytest.raises(Refusal, match=message):
        started(flag)


def test_a_commands_process_skips_what_it_does_not_need():
    result = run(sys.executable, "-c", WATCHED_COMMAND)
    assert json.loads(result.stdout.splitlines()[-1]) == [0, [], None, True, True], result.stderr
