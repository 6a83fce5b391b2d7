"""The README's plugin does what it says."""

import re
from pathlib import Path

from support.checkpoints import tiny
from support.engines import engine, greedy
from support.installing import installed
from support.oracle import prompts, reference_model

README = Path(__file__).parents[2] / "README.md"


def test_its_plugin_holds_back_the_end_of_the_text(tmp_path):
    [code] = [block for block in re.findall(r"```python\n(.*?)```", README.read_text(), re.S) if "hookimpl" in block]
    (tmp_path / "readme_plugin.py").write_text(code)
    model, entry = tiny("llama"), {"runner_core.plugins": {"keep_talking": "readme_plugin:KeepTalking"}}
    end = reference_model(model).config.eos_token_id

    def answers(profile, bias):
        with engine(model, profile) as e:
            found = e.generate(prompts(3, 100), greedy(12, logit_bias={end: bias}))
            assert bool(e.stats["drafted"]) == bool(profile)
        return [output.outputs[0].token_ids for output in found]

    strategies = {"features": ["keep_talking"], "proposer": "ngram"}
    with installed(entry, tmp_path):
        held_back = answers({"strategies": strategies, "plugins": {"ngram": {"min_match": 1}}}, 8)
    assert held_back == answers({}, 3) != answers({}, 8)
