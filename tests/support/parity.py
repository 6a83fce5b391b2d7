"""Requests that the proxy must answer as a plain server does, and a form in which answers can be compared."""

import json
import urllib.error
import urllib.request

import pytest

from support.processes import KEY

FLAGS = "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-request-id-headers"
TAG_IN_TEXT = "Use <tool_call> tags to call tools"
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
MESSAGES = [{"role": "user", "content": "What is the weather like in Oslo?"}]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
SAMPLED = {"temperature": 1.0, "seed": 3}
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}", "Origin": "http://127.0.0.1"}


def completion(**options):
    return "/v1/completions", {"prompt": "one", "max_tokens": 6, "temperature": 0, **options}


def chat(**options):
    return "/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 6, "temperature": 0, **options}


def saying(text, **options):
    """A grammar makes the random model say the text."""
    return chat(**{"tools": TOOLS, "structured_outputs": {"choice": [text]}, "max_tokens": 120, **options})


def messages(**options):
    return "/v1/messages", {"model": "tiny", "messages": MESSAGES, "max_tokens": 6, "temperature": 0, **options}


def responses(**options):
    return "/v1/responses", {"model": "tiny", "input": "one", "max_output_tokens": 16, "temperature": 0, **options}


# Each is a path, a body and perhaps headers. Those that must fail have names that begin with "bad".
REQUESTS = {
    "tag in text": saying(TAG_IN_TEXT),
    "call": saying(CALL),
    "call cut off": saying(CALL, max_tokens=40),
    "streamed call": saying(CALL, **USAGE),
    "named tool": chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}),
    "long logprobs": completion(prompt="word " * 8, max_tokens=80, ignore_eos=True, logprobs=2),
    "chat logprobs": chat(logprobs=True, top_logprobs=2, return_token_ids=True, return_prompt_text=True),
    "streamed chat": chat(stream=True, logprobs=True, return_prompt_text=True),
    "streamed ids": completion(return_token_ids=True, **USAGE),
    "choices": completion(prompt=["one", "three"], n=2, return_token_ids=True, **SAMPLED),
    "chat choices": chat(n=3, **SAMPLED),
    "streamed choices": chat(n=2, return_token_ids=True, **SAMPLED, **USAGE),
    "number as text": completion(n="2", **SAMPLED),
    "our word as a stop": completion(
        structured_outputs={"choice": ["is recomputed now"]}, stop="recomputed", max_tokens=30
    ),
    "truncated": completion(prompt="a long prompt " * 30, truncate_prompt_tokens=20),
    "echo": completion(echo=True, logprobs=1, stream=True),
    "batch": ("/v1/chat/completions/batch", {"messages": [MESSAGES] * 2, "max_tokens": 4, "temperature": 0}),
    "messages": messages(),
    "streamed messages": messages(stream=True),
    "count": ("/v1/messages/count_tokens", {"model": "tiny", "messages": MESSAGES}),
    "responses": responses(),
    "streamed responses": responses(stream=True),
    "tokenize": ("/tokenize", {"messages": MESSAGES}),
    "detokenize": ("/detokenize", {"tokens": [70, 71]}),
    "version": ("/version", None),
    "bad origin": ("/v1/chat/completions", None, {"Access-Control-Request-Method": "POST"}),
    "bad temperature": completion(temperature=-1),
    "bad length": chat(max_tokens=-1, stream=True),
    "bad min_tokens": completion(min_tokens=7),
    "bad stream options": completion(stream_options={"include_usage": True}),
    "bad type": chat(seed="x"),
    "bad count": completion(n=0),
    "bad greedy choices": completion(n=2),
    "bad model": chat(model="other"),
    "bad key": (*completion(), {"Authorization": "Bearer wrong"}),
    "bad priority": (*completion(), {"X-Vllm-Priority": str(2**70)}),
    "bad messages": messages(model="other"),
    "bad previous response": responses(previous_response_id="resp_1"),
    "bad stored response": ("/v1/responses/resp_1", None),
}
# These differ between any two requests, or between any two servers.
INCIDENTAL = {"created", "created_at", "completed_at", "system_fingerprint", "signature", "input_tokens_details"}
GROWING = {"text", "content", "reasoning", "arguments", "tokens", "token_ids", "token_logprobs", "top_logprobs"}


def observe(server, path, body, headers=None):
    headers = {**HEADERS, "X-Request-Id": "chosen", **(headers or {})}
    method = "OPTIONS" if "Access-Control-Request-Method" in headers else None
    request = urllib.request.Request(server.url + path, body and json.dumps(body).encode(), headers, method=method)
    try:
        response = urllib.request.urlopen(request, timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
    if response.headers.get_content_type() == "text/event-stream":
        text = _joined(text)
    elif response.headers.get_content_type() == "application/json":
        text = _essential(json.loads(text))
    ignored = "date", "server", "content-length", "connection"
    kept = {name.lower(): value for name, value in response.headers.items() if name.lower() not in ignored}
    return {"status": response.status, "headers": kept, "body": text}


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def _essential(value):
    """Drops what is incidental, and every id that does not come from the request's header."""
    if isinstance(value, dict):
        random = {key for key in ("id", "item_id") if "chosen" not in str(value.get(key))}
        return {key: _essential(item) for key, item in value.items() if key not in INCIDENTAL | random}
    return list(map(_essential, value)) if isinstance(value, list) else value


def _joined(stream):
    """A stream's events merged into one, since where they are cut depends on timing."""
    lines = [line.removeprefix("data: ") for line in stream.splitlines() if line.startswith("data: ")]
    merged = {"done": lines[-1] == "[DONE]"}
    for event in (_essential(json.loads(line)) for line in lines if line != "[DONE]"):
        event.pop("sequence_number", None)
        _merge(merged.setdefault(event.get("type", "chunks"), {}), event)
    return merged


def _merge(merged, part):
    for key, value in part.items():
        if key in ("choices", "tool_calls"):
            for item in value:
                _merge(merged.setdefault(key, {}).setdefault(item["index"], {}), item)
        elif isinstance(value, dict):
            merged[key] = merged.get(key) or {}
            _merge(merged[key], value)
        elif key in GROWING | {"delta", "thinking", "text_offset"} and merged.get(key):
            merged[key] += value or type(merged[key])()
        elif value is not None:
            merged[key] = value
