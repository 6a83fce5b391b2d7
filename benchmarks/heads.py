"""Draft heads for SmolLM2-360M, which are trained once and then kept in the cache folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import questions
from harness import CACHE, LARGER, ours, run

FOLDER, OVERLAY = CACHE / "heads", CACHE / "speculators"
EPOCHS = {"eagle3": 4, "dspark": 3, "dflash": 2}
ANSWER_TOKENS = 112


def _write_answers(path):
    """The target writes them in int8, which is faster. The heads learn from the states of the unquantised model."""
    asked, in_int8 = questions.for_training(), {"weights": {"quantize": "int8", "activations": "checkpoint"}}
    with ours(LARGER, in_int8, max_model_len=256, max_num_seqs=128) as engine:
        answers = engine("generate", prompts=asked, max_tokens=ANSWER_TOKENS)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(list(zip(asked, answers, strict=True))))


def trained(name):
    """The head's folder."""
    if not (FOLDER / name / "model.safetensors").exists():
        if not (answers := FOLDER / "answers.json").exists():
            _write_answers(answers)
        here, uv = Path(__file__).parent, Path(sys.executable).with_name("uv")
        pins = here.parent / "requirements-speculators.txt"
        run(uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", OVERLAY, "-r", pins)
        command = sys.executable, here / "train_heads.py", LARGER, FOLDER, name, f"--epochs={EPOCHS[name]}"
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(OVERLAY)})
    return str(FOLDER / name)
