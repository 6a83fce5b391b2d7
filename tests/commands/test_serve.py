import openai
import psutil
import pytest

from support.checkpoints import SMOLLM, tiny
from support.oracle import logits_of, prompts
from support.processes import BIN, server


def client(port):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def test_plain_vllm_serve():
    command = BIN / "vllm", "serve", SMOLLM, "--worker-cls", "runner_core.Worker", "--host", "127.0.0.1"
    with server(*command, "--max-num-seqs", "4") as (_, port):
        api, messages = client(port), [{"role": "user", "content": "What is the capital of France?"}]
        options = {"model": SMOLLM, "messages": messages, "temperature": 0, "max_tokens": 7}
        assert api.chat.completions.create(**options).choices[0].message.content == "The capital of France is Paris."
        with pytest.raises(openai.BadRequestError):
            api.chat.completions.create(**options, logit_bias={"999999": 1})
        chunks = api.chat.completions.create(**options, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of France is Paris."


def test_our_serve_listens_on_loopback_and_passes_flags_on():
    flags = "--profile", "host-params", "--served-model-name", "tiny", "--tokenizer", SMOLLM, "--max-num-seqs", "2"
    with server(BIN / "runner-core", "serve", tiny("llama"), *flags, "--dtype", "float32") as (process, port):
        prompt = prompts(9)[0]
        answer = client(port).completions.create(
            model="tiny", prompt=prompt, temperature=0, max_tokens=5, extra_body={"return_token_ids": True}
        )
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        listening = {c.laddr.ip for member in family for c in member.net_connections() if c.status == "LISTEN"}
    tokens = answer.choices[0].token_ids
    assert tokens == logits_of(tiny("llama"), prompt + tokens)[8:-1].argmax(-1).tolist()
    assert listening == {"127.0.0.1"}
