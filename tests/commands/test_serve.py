import base64
import io
import os
import re
import signal
import subprocess
from unittest.mock import ANY, Mock
from urllib.error import HTTPError
from urllib.request import urlopen

import openai
import psutil
import pytest
import torch
from PIL import Image

from support.checkpoints import SMOLLM, tiny, with_tokenizer
from support.engines import load_class_here
from support.forking import ForkedServer
from support.marks import slow
from support.multimodal import tiny_multimodal
from support.oracle import logits_of, prompts
from support.processes import BIN, SITE, Server
from support.quantized import rewritten


def test_plain_vllm_serve():
    command = BIN / "vllm", "serve", SMOLLM, "--worker-cls", "runner_core.Worker", "--host", "127.0.0.1"
    with Server(*command, "--max-num-seqs", "4") as server:
        chat = server.wait().client.chat.completions
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"model": SMOLLM, "messages": messages, "temperature": 0, "max_tokens": 7}
        assert chat.create(**options).choices[0].message.content == "The capital of France is Paris."
        with pytest.raises(openai.BadRequestError):
            chat.create(**options, logit_bias={"999999": 1})
        chunks = chat.create(**options, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of France is Paris."

        [core] = [member for member in server.family() if "EngineCore" in " ".join(member.cmdline())]
        core.kill()
        assert server.process.wait(60) == 1


@pytest.mark.parametrize("kind", [ForkedServer, slow(Server)])
def test_our_serve_listens_on_loopback_and_passes_flags_on(kind):
    flags = "--served-model-name", "tiny", "--tokenizer", SMOLLM, "--max-num-seqs", "2", "--dtype", "float32"
    # A third party's proposer, which the engine's own process must come to know of too.
    flags += "--profile", "host-params", "--speculative-config", '{"method": "scripted"}'
    with kind(BIN / "runner-core", "serve", tiny("llama"), *flags, PYTHONPATH=str(SITE)) as server:
        prompt = prompts(9)[0]
        answer = server.wait().client.completions.create(
            model="tiny", prompt=prompt, temperature=0, max_tokens=5, extra_body={"return_token_ids": True}
        )
        assert server.listens_on() == {"127.0.0.1"}
    tokens = answer.choices[0].token_ids
    assert tokens == logits_of(tiny("llama"), prompt + tokens)[8:-1].argmax(-1).tolist()


def test_a_stop_is_clean_though_a_process_on_the_port_has_just_ended(monkeypatch):
    with subprocess.Popen(["true"]) as ended:
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)  # it stays a zombie
        flags = "--skip-tokenizer-init", "--max-num-seqs", "2", "--dtype", "float32"
        with monkeypatch.context() as patch:
            patch.setattr(psutil, "net_connections", lambda: [Mock(laddr=Mock(port=ANY), pid=ended.pid)])
            server = ForkedServer(BIN / "runner-core", "serve", tiny("llama"), *flags)
        with server:
            server.wait().process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0


def test_a_request_without_an_answer_gets_its_status_and_cause_and_the_server_lives():
    model = with_tokenizer(rewritten(tiny("llama"), lambda t: t["model.embed_tokens.weight"][1].fill_(torch.inf)))
    flags = "--served-model-name", "tiny", "--max-num-seqs", "2", "--dtype", "float32"
    variables = {"VLLM_COMPUTE_NANS_IN_LOGITS": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with ForkedServer(BIN / "runner-core", "serve", model, *flags, **variables) as server:
        client, prompt = server.wait().client, prompts(9)[0]

        def complete(prompt=prompt, stream=False, **extra):
            options = {"model": "tiny", "temperature": 0, "max_tokens": 5, "stream": stream}
            return client.completions.create(prompt=prompt, extra_body=extra, **options)

        with pytest.raises(openai.BadRequestError, match="repetition_penalty must be from"):
            complete(repetition_penalty=1e39)
        with pytest.raises(openai.BadRequestError, match="forbid every token"):
            complete(allowed_token_ids=[9], bad_words=["\x06"])
        with pytest.raises(openai.InternalServerError, match="cannot be answered: the model's logits hold NaN"):
            complete([5, 1, 7])
        with pytest.raises(openai.APIError, match="logits hold NaN"):
            list(complete([5, 1, 7], stream=True))
        with pytest.raises(HTTPError) as refusal:
            urlopen(f"{server.url}/sleep", data=b"")
        assert b"does not support sleep mode" in refusal.value.read()

        tokens = complete(return_token_ids=True).choices[0].token_ids
        assert tokens == logits_of(tiny("llama"), prompt + tokens)[8:-1].argmax(-1).tolist()
        metrics = urlopen(f"{server.url}/metrics").read().decode()
        assert re.search(r"^vllm:corrupted_requests_total\S* 2\.0$", metrics, re.MULTILINE)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


def test_serve_answers_text_and_rejects_an_image():
    _, checkpoint = tiny_multimodal("qwen3_5")
    load_class_here("Qwen3_5ForConditionalGeneration")
    Image.new("RGB", (32, 32)).save(png := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    flags = "--language-model-only", "--enforce-eager", "--dtype", "float32", "--max-num-seqs", "2"
    with ForkedServer(BIN / "runner-core", "serve", checkpoint, *flags) as server:

        def ask(part):
            messages = [{"role": "user", "content": [part]}]
            return server.client.chat.completions.create(model=checkpoint, messages=messages, max_tokens=1)

        server.wait()
        with pytest.raises(openai.BadRequestError, match="At most 0 image"):
            ask({"type": "image_url", "image_url": {"url": url}})
        assert ask({"type": "text", "text": "Hello"}).usage.completion_tokens == 1
