import openai
import pytest

from support.checkpoints import SMOLLM, tiny
from support.oracle import logits_of, prompts
from support.processes import BIN, SITE, Server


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


def test_our_serve_listens_on_loopback_and_passes_flags_on():
    flags = "--served-model-name", "tiny", "--tokenizer", SMOLLM, "--max-num-seqs", "2", "--dtype", "float32"
    # A third party's proposer, which the engine's own process must come to know of too.
    flags += "--profile", "host-params", "--speculative-config", '{"method": "scripted"}'
    with Server(BIN / "runner-core", "serve", tiny("llama"), *flags, PYTHONPATH=str(SITE)) as server:
        prompt = prompts(9)[0]
        answer = server.wait().client.completions.create(
            model="tiny", prompt=prompt, temperature=0, max_tokens=5, extra_body={"return_token_ids": True}
        )
        assert server.listens_on() == {"127.0.0.1"}
    tokens = answer.choices[0].token_ids
    assert tokens == logits_of(tiny("llama"), prompt + tokens)[8:-1].argmax(-1).tolist()
