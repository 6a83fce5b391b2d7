"""Frozen, thawed and busy mock servers. The proxy's clock runs twenty times as fast as it does in use."""

import asyncio
import gc

import pytest

from runner_core.proxy import attempts, probe, upstream
from support.mock_vllm import mock_cluster, until

pytestmark = pytest.mark.anyio
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
any_part = pytest.mark.parametrize("part", ["all", "engine"])
any_role = pytest.mark.parametrize("role", ["prefill", "decode"])


@pytest.fixture
def fast_clock(monkeypatch):
    for module in (attempts, probe):
        for name, value in list(vars(module).items()):
            if name.endswith("_SECONDS"):
                monkeypatch.setattr(module, name, value / 20)
    monkeypatch.setattr(probe, "FRONT_END_PATIENCE_SECONDS", 60)  # so that no request passes by giving up
    gc.disable()  # with vLLM imported, a collection takes longer than a probe may
    yield
    gc.enable()


@pytest.fixture
async def c(fast_clock):
    async with mock_cluster() as c:
        yield c


def freeze_at(server, index, part):
    async def freeze(token):
        if token == index:
            server.freeze(part)

    server.before_token = freeze


async def more_probes(server, count):
    before = len(server.probes)
    await until(lambda: len(server.probes) >= before + count)


def test_the_limits_add_up_to_less_than_ten_seconds():
    noticing = attempts.QUIET_SECONDS + attempts.CHECK_SECONDS + probe.ENGINE_SECONDS
    assert probe.INTERVAL_SECONDS + max(noticing, probe.FRONT_END_SECONDS) + attempts.CHECK_SECONDS < 10


@streamed_or_not
@any_part
@any_role
async def test_a_request_in_flight_is_finished_elsewhere_and_a_thawed_server_is_used_again(c, role, part, stream):
    frozen = getattr(c, role)[0]
    freeze_at(frozen, 3 if role == "decode" else 0, part)
    assert await c.text(stream=stream) == "abcdefgh"
    await until(lambda: frozen.cancelled)
    await asyncio.gather(*(c.text(stream=stream) for _ in range(4)))
    assert len(frozen.requests) == 1
    frozen.before_token = None
    frozen.thaw()
    await until(lambda: not c.records[frozen].silence)
    await asyncio.gather(*(c.text(stream=stream) for _ in range(4)))
    assert len(frozen.requests) > 1


@streamed_or_not
@any_part
async def test_a_prefill_server_freezes_during_the_transfer(c, part, stream):
    async def wait_for_the_cache(token):
        c.prefill[0].freeze(part)
        await c.prefill[0].engine.wait()

    c.decode[0].before_token = wait_for_the_cache
    assert await c.text(stream=stream) == "abcdefgh"
    assert c.decode[1].requests[0][2]["kv_transfer_params"] == {"remote_port": c.listeners[c.prefill[1]].port}


@any_part
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_other_routes_avoid_a_frozen_server_too(c, path, part):
    c.prefill[0].freeze(part)
    assert await c.text(path) == "abcdefgh"


async def test_a_server_that_is_asleep_is_avoided(c):
    async def never(token):
        await asyncio.Event().wait()

    c.decode[0].asleep, c.decode[0].before_token = True, never
    assert await c.text() == "abcdefgh"


@streamed_or_not
async def test_a_slow_server_that_answers_probes_keeps_its_request_to_itself(c, stream, monkeypatch):
    monkeypatch.setattr(probe, "FRONT_END_SECONDS", 60)
    monkeypatch.setattr(upstream, "READ_SECONDS", 60 if stream else 0.5)  # no limit for a whole answer

    async def queue(token):
        await more_probes(c.decode[0], 0 if token else 10)

    c.decode[0].before_token = queue
    assert await c.text(stream=stream) == "abcdefgh"
    assert "/health_generate" in c.decode[0].probes
    assert (c.decode[0].cancelled, c.decode[1].requests) == (0, [])


@streamed_or_not
@any_role
async def test_a_server_in_a_long_step_keeps_its_request_and_can_still_win(c, role, stream):
    busy, other = getattr(c, role)
    freeze_at(busy, 3 if role == "decode" else 0, "engine")

    async def be_slower(token):
        busy.thaw()
        await asyncio.Event().wait()

    other.before_token = be_slower
    assert await c.text(stream=stream) == "abcdefgh"
    await until(lambda: other.cancelled)
    assert (len(busy.requests), busy.cancelled, c.records[busy].failed_at < 0) == (1, 0, True)


async def test_long_steps_count_as_silence_only_until_they_are_usual(c, monkeypatch):
    monkeypatch.setattr(probe, "FRONT_END_SECONDS", 60)
    server, record = c.prefill[0], c.records[c.prefill[0]]

    async def long_step():
        """Whether the server counts as silent at its end."""
        record.awaited_at = float("inf")
        server.freeze("engine")
        await more_probes(server, 3)
        server.thaw()
        return bool(record.silence)

    steps = [await long_step() for _ in range(5)]
    assert (steps[0], steps[-1]) == (True, False)
    record.awaited_at = -float("inf")
    await more_probes(server, 5)
    assert await long_step()


async def test_an_idle_engine_is_not_made_to_run_its_model(c):
    await more_probes(c.decode[0], 3)
    assert c.decode[0].probes[-1] == "/health"


@any_part
async def test_a_lone_server_is_waited_for(fast_clock, part):
    async with mock_cluster(1, 1) as c:
        freeze_at(c.decode[0], 3, part)
        answer = asyncio.create_task(c.text(stream=True))
        await until(lambda: c.records[c.decode[0]].silence)
        await more_probes(c.decode[0], 2)
        c.decode[0].thaw()
        assert await answer == "abcdefgh"
        assert len(c.decode[0].requests) == 1


@pytest.mark.parametrize(("part", "reason"), [("all", "it has"), ("engine", "its engine has")])
async def test_waiting_ends_with_an_error_that_names_the_cause(c, monkeypatch, part, reason):
    monkeypatch.setattr(probe, {"all": "FRONT_END", "engine": "ENGINE"}[part] + "_PATIENCE_SECONDS", 0.5)
    for server in c.decode:
        server.freeze(part)
    status, [answer] = await c.events()
    assert status == 503
    assert answer["error"]["message"].endswith(f"a decode server failed: {reason} stopped answering")


@any_role
async def test_health_needs_one_server_of_each_kind(c, role):
    async def statuses():
        return [(await c.client.get(path)).status for path in ("/health", "/health_generate")]

    first, second = getattr(c, role)
    first.freeze()
    assert await statuses() == [200, 200]
    second.freeze("engine")
    assert await statuses() == [200, 503]
    second.freeze()
    assert await statuses() == [503, 503]
    assert (await (await c.client.get("/health")).json())["error"]["message"] == f"no {role} server is healthy"
