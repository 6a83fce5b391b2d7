"""Published models for images, embeddings and reranking, and adapters that come and go, through real servers."""

import base64
import io
import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import (
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
)

from support.adapters import adapter
from support.checkpoints import SMOLLM, tiny
from support.engines import load_class_here
from support.forking import ForkedServer
from support.marks import slow
from support.multimodal import SMOLVLM
from support.oracle import logits_of, prompts
from support.processes import BIN, runner_core

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What colour is the circle?"
DOCUMENTS = ["Paris is the capital of France.", "Bananas are yellow.", "Berlin has many museums, and a river. " * 12]


def serving(model, *flags, **environment):
    usual = "--dtype", "float32", "--max-num-seqs", "2", "--cudagraph-capture-sizes", "2"
    return ForkedServer(BIN / "runner-core", "serve", model, *usual, *flags, **environment)


def post(server, route, **body):
    request = Request(server.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return urlopen(request).read()


def red_circle():
    image = Image.new("RGB", (96, 64), "white")
    ImageDraw.Draw(image).ellipse((24, 8, 72, 56), "red")
    return image


def as_png(image):
    image.save(png := io.BytesIO(), "png")
    return png.getvalue()


@pytest.mark.parametrize("tiling", [{"size": {"longest_edge": 512}}, slow({})], ids=["one tile", "as published"])
def test_smolvlm_gives_transformers_tokens(tiling):
    load_class_here("Idefics3ForConditionalGeneration")
    flags = "--max-model-len", "2048", "--limit-mm-per-prompt.image", "1", "--mm-processor-kwargs", json.dumps(tiling)
    with serving(SMOLVLM, *flags) as server:

        def ask(*files):
            urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
            parts = [
                *({"type": "image_url", "image_url": {"url": url}} for url in urls),
                {"type": "text", "text": QUESTION},
            ]
            options = {"temperature": 0, "max_tokens": 8, "extra_body": {"return_token_ids": True}}
            return server.client.chat.completions.create(
                model=SMOLVLM, messages=[{"role": "user", "content": parts}], **options
            )

        processor = AutoProcessor.from_pretrained(SMOLVLM, **tiling)
        turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        inputs = processor(
            text=processor.apply_chat_template(turn, add_generation_prompt=True),
            images=[red_circle()],
            return_tensors="pt",
        )
        oracle = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        [expected] = oracle.generate(**inputs, max_new_tokens=8, do_sample=False).tolist()
        server.wait()
        png = as_png(red_circle())
        for files, message in (
            ([png[:60]], "Failed to load image"),
            ([as_png(Image.new("1", (20_000, 20_000)))], "exceed"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                ask(*files)
        answer = ask(png)
    assert answer.prompt_token_ids + answer.choices[0].token_ids == expected
    assert "red" in answer.choices[0].message.content.lower()


@pytest.mark.slow
def test_generate_with_an_image(tmp_path):
    red_circle().save(tmp_path / "circle.jpg")
    result = runner_core("generate", QUESTION, "--image", tmp_path / "circle.jpg", "--max-tokens", "12")
    assert result.returncode == 0, result.stderr
    assert "red" in result.stdout.lower()


@torch.no_grad()
def test_embeddings():
    load_class_here("BertModel")
    with serving(EMBEDDER) as server:
        model, tokenizer = AutoModel.from_pretrained(EMBEDDER), AutoTokenizer.from_pretrained(EMBEDDER)
        means = torch.cat(
            [model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in DOCUMENTS]
        )
        answer = server.wait().client.embeddings.create(model=EMBEDDER, input=DOCUMENTS)
    found = torch.tensor([entry.embedding for entry in answer.data])
    torch.testing.assert_close(found, torch.nn.functional.normalize(means), atol=1e-5, rtol=0)


@torch.no_grad()
def test_reranking():
    load_class_here("BertForSequenceClassification")
    with serving(RERANKER) as server:
        model, query = AutoModelForSequenceClassification.from_pretrained(RERANKER), "What is France's capital?"
        pairs = AutoTokenizer.from_pretrained(RERANKER)([query] * 3, DOCUMENTS, padding=True, return_tensors="pt")
        results = json.loads(post(server.wait(), "/rerank", model=RERANKER, query=query, documents=DOCUMENTS))[
            "results"
        ]
    scores = {result["index"]: result["relevance_score"] for result in results}
    assert scores == pytest.approx(dict(enumerate(model(**pairs).logits[:, 0].tolist())), abs=1e-3)


def test_adapters_sleep_and_a_reload_over_http():
    load_class_here("LlamaForCausalLM")
    own, prompt, new = adapter(tiny("llama")), prompts(20)[0], tiny("llama", 1)
    flags = "--tokenizer", SMOLLM, "--served-model-name", "bare", "--enable-lora", "--enable-sleep-mode"
    with serving(tiny("llama"), *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", VLLM_SERVER_DEV_MODE="1") as server:

        def assert_answers_like(oracle, name):
            options = {"temperature": 0, "max_tokens": 5, "extra_body": {"return_token_ids": True}}
            tokens = server.client.completions.create(model=name, prompt=prompt, **options).choices[0].token_ids
            assert tokens == logits_of(oracle, prompt + tokens)[19:-1].argmax(-1).tolist()

        post(server.wait(), "/v1/load_lora_adapter", lora_name="own", lora_path=own.folder)
        with pytest.raises(HTTPError) as refusal:
            post(server, "/v1/load_lora_adapter", lora_name="wide", lora_path=adapter(tiny("llama"), r=17).folder)
        assert b"rank 17 is greater than max_lora_rank 16" in refusal.value.read()
        post(server, "/sleep?level=1")
        post(server, "/wake_up")
        assert_answers_like(own.oracle, "own")
        post(server, "/v1/unload_lora_adapter", lora_name="own")
        assert_answers_like(tiny("llama"), "bare")
        post(server, "/collective_rpc", method="reload_weights", kwargs={"weights_path": new})
        assert_answers_like(new, "bare")
