"""The optional parts of a connector's contract, and each device's connector."""

import inspect
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import MooncakeConnectorWorker
from vllm.platforms import current_platform

import runner_core
from fixture_connectors import LayerByLayer
from runner_backends.cpu import CpuBackend
from runner_backends.npu import NpuBackend
from runner_core.bridge.config import connectors
from runner_core.bridge.step import connector as driving
from runner_core.bridge.worker import Worker
from runner_core.speculation import Speculator
from runner_strategies import Refusal
from support.checkpoints import tiny
from support.drafters import served
from support.engines import engine, greedy
from support.oracle import prompts
from support.transfers import connector


@pytest.fixture
def on_ascend(monkeypatch):
    monkeypatch.setattr(type(current_platform), "description", NpuBackend.platform, raising=False)


def test_on_cuda_nixl_gets_no_host_buffer(monkeypatch):
    monkeypatch.setattr(current_platform, "device_type", "cuda")
    transfer = runner_core.engine_args("pd-decode")["kv_transfer_config"]
    assert (transfer.kv_connector, transfer.kv_buffer_device) == ("NixlConnector", "cuda")


def test_on_ascend_the_default_is_mooncake_with_its_own_protocol(on_ascend, monkeypatch):
    monkeypatch.setattr(connectors, "find_spec", lambda name: None)
    with pytest.raises(Refusal, match="or Mooncake built for ascend"):
        runner_core.engine_args(["npu", "pd-prefill"])
    monkeypatch.setattr(connectors, "find_spec", lambda name: name == "mooncake")
    transfer = runner_core.engine_args(["npu", "pd-prefill"])["kv_transfer_config"]
    connectors.fit_connectors(transfer, NpuBackend.platform)
    assert (transfer.kv_connector, transfer.kv_role) == ("MooncakeConnector", "kv_producer")
    assert transfer.kv_connector_extra_config == {"mooncake_protocol": "ascend"}


def test_on_ascend_nested_connectors_are_fitted_too():
    def fitted(*children):
        extra = {"connectors": list(children)}
        transfer = KVTransferConfig(kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=extra)
        connectors.fit_connectors(transfer, NpuBackend.platform)
        return [child["kv_connector_extra_config"] for child in transfer.kv_connector_extra_config["connectors"]]

    plain = {"kv_connector": "MooncakeConnector"}
    over_tcp = {**plain, "kv_connector_extra_config": {"mooncake_protocol": "tcp"}}
    assert [settings["mooncake_protocol"] for settings in fitted(plain, over_tcp)] == ["ascend", "tcp"]
    with pytest.raises(Refusal, match="NIXL has no transport for npu memory"):
        fitted(plain, {"kv_connector": "NixlConnector"})


@pytest.mark.parametrize(
    ("ranks", "peer_ranks", "latent", "is_refused"),
    [(2, 2, False, False), (2, 4, False, True), (2, 1, False, True), (4, 8, False, False), (2, 4, True, False)],
)
def test_mooncake_asks_before_it_divides_heads(ranks, peer_ranks, latent, is_refused, on_ascend, monkeypatch):
    """Its worker needs Mooncake's own package, so this one is not constructed."""
    worker = object.__new__(type("Unstarted", (MooncakeConnectorWorker,), {"__del__": lambda _: None}))
    worker.tp_size, worker.use_mla, worker.transfer_topo = ranks, latent, SimpleNamespace(total_num_kv_heads=4)
    nested = SimpleNamespace(sub_connectors=[SimpleNamespace(connector_worker=worker)], supports_transfer_polling=False)
    monkeypatch.setattr(driving, "_create", lambda *_: nested)
    driving.Connector(None, None)
    refusal = worker._validate_head_resharding_layout(peer_ranks, [])
    assert ("need the same --tensor-parallel-size" in (refusal or "")) == is_refused
    assert "self._validate_head_resharding_layout(" in inspect.getsource(MooncakeConnectorWorker)


def test_the_cache_is_allocated_in_the_connectors_pool(tmp_path, monkeypatch):
    sizes, allocate = [], CpuBackend.allocate

    @contextmanager
    def pool(_):
        with monkeypatch.context() as inside:
            inside.setattr(CpuBackend, "allocate", lambda self, size: sizes.append(size) or allocate(self, size))
            yield

    monkeypatch.setattr(LayerByLayer, "get_mem_pool_context", pool)
    with engine(tiny("llama"), kv_transfer_config=connector(tmp_path, "kv_producer")) as e:
        assert sizes == [e.stats["memory"]["kv_cache"]]


@pytest.fixture
def polling(tmp_path, monkeypatch):
    """An engine that polls once after each step, as vLLM's worker process does. Yields what each poll will find."""
    arriving, reported, sample, execute = [], [], Worker.sample_tokens, Worker.execute_model

    def finished(_, requests):
        if isinstance(found := arriving.pop() if arriving and polling_now else None, Exception):
            raise found
        return None, found

    def execute_with_transfers_pending(worker, step):
        step.has_pending_kv_transfers = True
        return execute(worker, step)

    def sample_then_poll(worker, grammar):
        nonlocal polling_now
        output = sample(worker, grammar)
        assert worker.next_kv_transfer_poll_time() is not None
        polling_now = True
        worker.poll_kv_transfers()
        polling_now = False
        result = output.get_output()
        assert worker.next_kv_transfer_poll_time() is None
        reported.append(result.kv_connector_output.finished_recving)
        result.kv_connector_output.finished_recving = None  # the scheduler knows no such request
        return result

    polling_now = False
    monkeypatch.setattr(LayerByLayer, "supports_transfer_polling", True)
    monkeypatch.setattr(LayerByLayer, "get_finished", finished)
    monkeypatch.setattr(Worker, "execute_model", execute_with_transfers_pending)
    monkeypatch.setattr(Worker, "sample_tokens", sample_then_poll)
    with engine(tiny("llama"), kv_transfer_config=connector(tmp_path, "kv_consumer"), async_scheduling=True) as e:
        yield e, arriving, reported


def test_a_transfer_that_ends_during_a_step_is_reported_with_that_step(polling):
    e, arriving, reported = polling
    arriving.append({"another"})
    e.generate(prompts(5), greedy(2))
    assert reported == [{"another"}, None]
    arriving.append(OSError("the link is down"))
    with pytest.raises(OSError, match="the link is down"):
        e.generate(prompts(5), greedy(3))


@pytest.fixture
def device_queue(monkeypatch):
    """Notes each download that is queued, and each that is waited for."""
    events, download = [], CpuBackend.download

    def noted(backend, tensor):
        events.append("queued")
        place, wait = len(events) - 1, download(backend, tensor)
        return lambda: events.append(place) or wait()

    monkeypatch.setattr(CpuBackend, "download", noted)
    return events


def test_a_prefill_server_answers_only_once_the_drafters_cache_is_written(device_queue, tmp_path, monkeypatch):
    propose, (pair, profile) = Speculator.propose, served("mtp-mla")
    monkeypatch.setattr(Speculator, "propose", lambda *parts: (propose(*parts), device_queue.append("drafted")))
    with engine(pair.target, profile, kv_transfer_config=connector(tmp_path, "kv_producer")) as e:
        device_queue.clear()
        e.generate(prompts(5), greedy(1))
    assert max(event for event in device_queue if isinstance(event, int)) > device_queue.index("drafted")


def test_the_health_probe_waits_for_the_device(device_queue):
    with engine(tiny("llama")) as e:
        device_queue.clear()
        assert e.on_ranks("probe_forward") == [None]
    assert device_queue == ["queued", 0]
