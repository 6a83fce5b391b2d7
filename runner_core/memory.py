"""How much memory the KV cache gets."""

from attrs import frozen

from runner_core.notices import warn
from runner_core.runner import Runner
from runner_core.sampling.logprobs import chunk_rows, scoring_bytes
from runner_core.sampling.penalties import Penalties
from runner_strategies import Backend, DeviceMemory, EngineTraits, Refusal

FREE_SHARE = 0.9  # of the memory that is free, what may be taken


@frozen(kw_only=True)
class Needs:
    """The bytes that everything else needs. The KV cache is sized from what is left."""

    weights: int  # in memory already
    weight_copies: int = 0  # the part of those that is not in the checkpoint
    graphs: int
    activations: int
    logits: int
    plugin_scratch: int
    penalties: int = 0

    @property
    def not_yet_allocated(self) -> int:
        return self.graphs + self.activations + self.logits + self.penalties + self.plugin_scratch

    def loading_excess(self, largest_packed: int, kv_cache: int) -> int:
        """How much more memory loading needs than serving. Loading holds one weight twice, but has no cache yet."""
        return max(0, largest_packed - self.not_yet_allocated - kv_cache)


def sampler_needs(engine: EngineTraits, backend: Backend) -> tuple[int, int]:
    """Returns the bytes for logits and their temporaries, and for the penalties' counts."""
    if not engine.generates:
        return 0, 0
    vocab_size = engine.model.vocab_size
    sampled = min(engine.max_requests * (engine.max_drafts + 1), engine.max_tokens)
    scratch = backend.sampling_bytes(max(sampled, min(chunk_rows(vocab_size), engine.max_tokens)), vocab_size)
    logits = 2 * 4 * sampled * vocab_size  # and a copy for logprobs
    counts = Penalties.BYTES_PER_TOKEN * vocab_size * engine.max_requests
    return logits + scratch + scoring_bytes(vocab_size, engine.max_tokens), counts


def measure_needs(runner: Runner, weights: int, weight_copies: int, *, has_weights: bool = True) -> Needs:
    """Assumes the worst case, in which every request asks for logprobs and penalties."""
    engine = runner.selection.engine
    measured = [path.measure(engine.max_tokens, has_weights=has_weights) for path in runner.paths]
    target_activations, *draft_activations = (eager for _, eager in measured)
    logits, penalties = sampler_needs(engine, runner.selection.backend)
    return Needs(
        weights=weights,
        weight_copies=weight_copies,
        graphs=sum(graphs for graphs, _ in measured),
        activations=target_activations + max(draft_activations, default=0),  # a drafter's passes run in turn
        logits=logits,
        penalties=penalties,
        plugin_scratch=sum(plugin.scratch_bytes() for plugin in runner.selection.plugins.values()),
    )


def kv_bytes(
    needs: Needs, memory: DeviceMemory, *, one_request: int, all_requests: int, exact: int | None, share: float | None
) -> int:
    """The KV cache's size. `exact` is --kv-cache-memory-bytes, and `share` is --gpu-memory-utilization."""
    available = int(memory.free * FREE_SHARE) - needs.not_yet_allocated
    if exact is not None:
        if exact > memory.free - needs.not_yet_allocated:
            raise Refusal(f"--kv-cache-memory-bytes asks for {_mib(exact)}, but {_describe(needs, memory)}")
        return exact
    if share is not None:
        asked = int(memory.total * share) - needs.weights - needs.not_yet_allocated
        if 0 < available < asked:
            capped = (
                f"--gpu-memory-utilization {share} is capped: the KV cache gets {_mib(available)}, not {_mib(asked)}"
            )
            warn(f"{capped}, as {_describe(needs, memory)}")
        available = min(available, asked)
    elif memory.modest_kv is not None:
        available = min(available, max(min(memory.modest_kv, all_requests), one_request))
    if available <= 0:
        limit = "" if share is None else f" within --gpu-memory-utilization {share}"
        raise Refusal(f"no memory is left for the KV cache{limit}: {_describe(needs, memory)}")
    return available


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"


def _describe(needs: Needs, memory: DeviceMemory) -> str:
    return (
        f"{_mib(memory.free)} of {_mib(memory.total)} are free after {_mib(needs.weights)} of weights, "
        f"and graphs, activations and scratch need {_mib(needs.not_yet_allocated)}"
    )
