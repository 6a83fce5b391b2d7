import re
import sys

import pytest

from runner_core.cli import main
from support.checkpoints import new_folder, tiny
from support.engines import load_class_here
from support.images import picture, tiny_vision
from support.processes import run, runner_core


def test_generate_prints_only_the_answers_then_a_line_of_speed():
    result = runner_core("generate", "What is the capital of France?", "Repeat: [bold]7[/x]", "--max-tokens", "12")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("The capital of France is Paris.")
    assert result.stdout.count("\n\n") >= 2
    *progress, summary = result.stderr.splitlines()
    assert progress == ["Importing vLLM ...", "Loading HuggingFaceTB/SmolLM2-135M-Instruct ..."]
    assert re.fullmatch(
        r"\d+ tokens in .* tokens/s; cpu backend; [1-9]\d* of \d+ steps replayed from a graph.*", summary
    )


@pytest.mark.parametrize("arguments", [["--help"], ["generate", "--help"], ["plugins"]], ids=" ".join)
def test_help_and_plugins_do_not_import_vllm(arguments):
    result = run(sys.executable, "-X", "importtime", "-m", "runner_core", *arguments)
    assert result.returncode == 0
    assert result.stdout
    assert not re.search(r"\|\s+vllm\b", result.stderr)


def test_a_bad_profile_is_one_line_from_a_real_process(tmp_path):
    (tmp_path / "my.toml").write_text("[graph]\nmode = none\n")
    result = runner_core("serve", "any-model", "--profile", "my.toml", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "runner-core: my.toml: Invalid value (at line 2, column 8)\n"


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command in this process, where vLLM is imported already."""
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "PYTHONWARNINGS", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        monkeypatch.setenv(name, "")  # so that what the command sets is undone
        monkeypatch.delenv(name)
    load_class_here("LlamaForCausalLM")
    return lambda *arguments: (main(arguments), *capsys.readouterr())


def test_plugins_lists_a_broken_one_beside_the_rest(command):
    status, out, _ = command("plugins")
    assert status == 0
    assert re.search(r"attention +gqa +Multi-head", out)
    assert re.search(r"backend +cpu +threads, instructions", out)
    assert re.search(r"broken +unimportable .*does not import", out)
    assert "Built-in profiles:" in out


def test_explain_needs_no_weights(command):
    (folder := new_folder()).joinpath("config.json").symlink_to(f"{tiny('llama')}/config.json")
    status, out, _ = command(
        "explain", str(folder), "--profile", "host-params", "--profile", "ngram", "--enforce-eager"
    )
    assert status == 0
    for line in (
        "attention +gqa +LlamaForCausalLM caches",
        "graph_update +host_params +named in the profile",
        "graph +none +--enforce-eager",
        "classify +decode +the default",
        "proposer +ngram",
        "context_parallel +none",
    ):
        assert re.search(line, out)


def test_generate_shows_images_and_names_a_file_that_is_none(command, tmp_path):
    vision, image = tiny_vision("qwen3_vl"), tmp_path / "a.png"
    load_class_here("Qwen3VLForConditionalGeneration")
    arguments = "generate", "hi", "--model", vision.checkpoint, "--image", str(image), "--max-tokens", "6"
    arguments += "--dtype", "float32", "--enforce-eager", "--limit-mm-per-prompt.video", "0"
    picture(1).save(image)
    status, out, err = command(*arguments)
    assert status == 0, err
    inputs = vision.processor(text=f"{vision.placeholder}hi", images=[picture(1)], return_tensors="pt")
    tokens = vision.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert out == vision.processor.decode(tokens, skip_special_tokens=True) + "\n\n"
    image.write_text("no picture")
    status, _, err = command(*arguments)
    assert status == 2
    assert f"--image {image} cannot be read as an image" in err


def test_bench(command):
    small = "--requests", "1", "2", "--prompt-tokens", "8", "--new-tokens", "40", "--rounds", "1"
    status, out, _ = command("bench", tiny("llama"), *small, "--skip-tokenizer-init", "--max-num-seqs", "2")
    assert status == 0
    assert [line.rsplit(maxsplit=1)[0] for line in out.splitlines()[1:4]] == ["decode, 1", "decode, 2", "prefill"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["generate", "hi", "--model", "{tiny}", "--cpu-offload-gb", "1"],
            "runner-core does not support weight offloading",
        ),
        (["generate", "hi", "--image", "{empty}/a.png"], "--image {empty}/a.png: there is no such file"),
        (["serve", "{tiny}", "--kv-cache-dtype", "fp8_e5m2"], "runner-core does not support a KV cache in fp8_e5m2"),
        (["explain", "{tiny}", "--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["explain", "{tiny}", "--max-model-len", "99999"], "User-specified max_model_len (99999) is greater"),
        (["explain", "{empty}"], "Invalid repository ID or local directory"),
        (["bench", "--profile", "absent.toml"], "absent.toml: cannot read the profile"),
        (["proxy", "{tiny}", "--profile", "npu"], "a local pair runs only on the CPU, as on npu each server needs"),
    ],
    ids=["offloading", "image", "kv-dtype", "flag", "length", "no-model", "profile", "local-pair"],
)
def test_bad_input_is_one_message(command, arguments, message):
    folders = {"tiny": tiny("llama"), "empty": new_folder()}
    *arguments, message = (part.format(**folders) for part in (*arguments, message))
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert f"runner-core: {message}" in err
    assert "Traceback" not in err
