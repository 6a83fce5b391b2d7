"""What the proxy passes on, drops and retries, seen from mock servers."""

import json

import pytest

from runner_core.handback import HANDED_BACK, REQUEST_FAULT, RESUME
from runner_core.proxy import attempts, upstream
from runner_core.proxy.app import PASSED_THROUGH, RELAYED
from support.mock_vllm import error_body, mock_cluster, until

pytestmark = pytest.mark.anyio
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
async def c(monkeypatch):
    monkeypatch.setattr(attempts, "PAUSE_SECONDS", 0)
    async with mock_cluster() as c:
        yield c


def received(servers):
    return [request for server in servers for request in server.requests]


@streamed_or_not
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    "error",
    [
        error_body(400, "too hot", "temperature"),
        error_body(429, "too many"),
        error_body(500, f"{REQUEST_FAULT}: its logits are NaN"),
        error_body(501, "not supported"),
    ],
    ids=lambda error: str(error["error"]["code"]),
)
async def test_a_requests_own_fault_is_passed_on_and_neither_retried_nor_blamed(c, role, error, stream):
    for server in getattr(c, role):
        server.error = error
    assert await c.events(stream=stream) == (error["error"]["code"], [error])
    assert len(received(getattr(c, role))) == 1
    assert all(record.failed_at < 0 for record in c.records.values())


async def test_a_requests_own_fault_in_mid_stream_ends_the_stream(c):
    error = error_body(500, f"{REQUEST_FAULT}: its logits are NaN")

    async def fail(token):
        c.decode[0].error = error if token == 2 else None

    c.decode[0].before_token = fail
    status, events = await c.events(stream=True)
    assert (status, [event["choices"][0]["text"] for event in events[:-1]], events[-1]) == (200, ["a", "b"], error)
    assert len(received(c.decode)) == 1
    assert c.records[c.decode[0]].failed_at < 0


@streamed_or_not
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_servers_fault_is_retried_elsewhere_and_then_named(c, role, stream):
    first, second = getattr(c, role)
    first.error = error_body(500, "out of order")
    assert [await c.text(stream=stream) for _ in range(3)] == ["abcdefgh"] * 3
    assert len(first.requests) == 1
    second.error = first.error
    status, [answer] = await c.events(stream=stream)
    assert status == 503
    assert f"gave up after 5 attempts; a {role} server failed" in answer["error"]["message"]
    assert "out of order" in answer["error"]["message"]


async def test_a_time_out_has_a_reason(c, monkeypatch):
    monkeypatch.setattr(upstream, "READ_SECONDS", 0.05)
    for server in c.prefill:
        server.freeze()
    _, [answer] = await c.events()
    assert answer["error"]["message"].endswith("a prefill server failed: it did not answer in time")


@streamed_or_not
async def test_hand_backs_leave_no_trace(c, stream):
    for server in c.decode:
        server.hand_back_after = 3
    _, events = await c.events(stream=stream)
    choices = [event["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == "abcdefgh"
    assert [value for choice in choices for value in choice["logprobs"]["token_logprobs"]] == list(range(-1, -9, -1))
    assert len({event["id"] for event in events}) == 1
    assert not any(event.get("kv_transfer_params") or event["choices"][0]["token_ids"] for event in events)
    assert [body.get("stream") for _, _, body in received(c.decode)] == [stream] * 3


async def test_usage_counts_each_prompt_once_and_keeps_its_details(c):
    _, [answer] = await c.events(prompt=["one", "two"], n=3)
    assert answer["usage"] == {
        "prompt_tokens": 10,
        "completion_tokens": 48,
        "total_tokens": 58,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 18},
    }


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": -1},
        {"min_tokens": "x"},
        {"stream_options": {"include_usage": True}},
        {"vllm_xargs": [1]},
        {"prompt": ["one", [2]]},
        {"n": 2, "temperature": 0},
    ],
    ids=str,
)
async def test_a_doubtful_request_reaches_one_server_unchanged(c, options):
    for server in c.prefill:
        server.error = error_body(400, "no")
    await c.events(**options)
    assert [body for _, _, body in received([*c.prefill, *c.decode])] == [{"prompt": "hi", **options}]


@pytest.mark.parametrize("stop", [HANDED_BACK, ["x", HANDED_BACK]])
async def test_a_stop_string_is_not_mistaken_for_a_hand_back(c, stop):
    for server in (*c.prefill, *c.decode):
        server.hand_back_after = 3  # vLLM reports a stop string in the same field
    assert await c.text(stop=stop) == "abc"


@pytest.mark.parametrize("path", [*RELAYED, *PASSED_THROUGH])
async def test_no_route_takes_transfer_or_resume_parameters(c, path):
    ours = {"kv_transfer_params": {"remote_host": "chosen"}, "ec_transfer_params": "chosen", RESUME: ["chosen"]}
    assert await c.text(path, **ours, vllm_xargs={**ours, "other": 1}) == "abcdefgh"
    for _, _, body in received([*c.prefill, *c.decode]):
        assert "chosen" not in json.dumps(body)
        assert body["vllm_xargs"] == {"other": 1}


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages"])
async def test_headers_are_passed_on_both_ways_but_for_those_of_one_connection(c, path):
    passed = {"X-Request-Id": 'café "1"; %0d', "X-Vllm-Priority": "3", "traceparent": "00-1", "Authorization": "x"}
    response = await c.client.post(path, json={}, headers={**passed, "Connection": "X-Hop", "X-Hop": "1"})
    last = c.decode[0] if path in RELAYED else c.prefill[0]
    assert response.headers["X-Answered-By"] == str(c.listeners[last].port)
    for server in {c.prefill[0], last}:
        [(_, headers, _)] = server.requests
        assert {name: headers.get(name) for name in passed} == passed
        assert "X-Hop" not in headers
        assert headers["Host"] == f"127.0.0.1:{c.listeners[server].port}"


async def test_a_mooncake_transfer_has_one_id_on_both_servers(c):
    record = c.records[c.prefill[0]]
    record.bootstrap = record.url
    await c.text()
    sending, receiving = (body["kv_transfer_params"] for _, _, body in received([*c.prefill, *c.decode]))
    source = {"remote_engine_id": "an engine", "remote_bootstrap_addr": record.url}
    assert receiving == {"do_remote_prefill": True, "transfer_id": sending["transfer_id"], **source}


async def test_keep_alive_comments_are_passed_on(c):
    response = await c.client.post("/v1/completions", json={"stream": True, "keep_alive": True})
    assert (await response.text()).startswith(": keep-alive\n\ndata: {")


async def test_a_stored_response_is_found_on_its_server(c):
    c.prefill[1].stored.add("resp?1")
    for _ in range(2):
        assert (await c.client.get("/v1/responses/resp%3F1?starting_after=2")).status == 200
        assert c.prefill[1].requests[-1][0] == "/v1/responses/resp%3F1?starting_after=2"
        assert (await c.client.post("/v1/responses/resp%3F1/cancel")).status == 200
        assert await c.text("/v1/responses", previous_response_id="resp?1")
    assert await c.events("/v1/responses", previous_response_id="other") == (404, [error_body(404, "no such response")])


@streamed_or_not
async def test_a_route_that_one_server_answers_is_retried_until_it_has_begun(c, stream):
    await c.listeners[c.prefill[0]].close()
    assert await c.text("/v1/messages", stream=stream) == "abcdefgh"


@pytest.mark.parametrize(("path", "kind"), [("/v1/messages", "api_error"), ("/v1/responses", "server_error")])
async def test_a_stream_that_cannot_be_resumed_ends_with_an_error(c, path, kind):
    async def freeze(token):
        if token == 2:
            c.prefill[0].freeze()

    c.prefill[0].before_token = freeze
    response = await c.client.post(path, json={"stream": True})
    await response.content.readuntil(b'"b"')
    for connection in c.listeners[c.prefill[0]].runner.server.connections:
        connection.force_close()
    [error] = [line for line in (await response.text()).splitlines() if line.startswith("data: {")]
    assert json.loads(error[6:])["error"]["type"] == kind
    assert not c.prefill[1].requests


@streamed_or_not
async def test_a_client_that_leaves_is_cancelled_upstream_and_no_server_is_blamed(c, stream):
    async def leave(token):
        c.decode[0].freeze("engine")
        await c.client.session.close()

    c.decode[0].before_token = leave
    with pytest.raises(Exception, match=r"(?i)closed|disconnected"):
        await c.text(stream=stream)
    await until(lambda: c.decode[0].cancelled and not c.records[c.decode[0]].active)
    assert c.records[c.decode[0]].failed_at < 0
