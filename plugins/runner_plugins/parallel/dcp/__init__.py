"""The `dcp` plugin. `shard` says which rank stores a position, and `reader` attends across the ranks."""

from runner_plugins.parallel.dcp.reader import ShardedReader
from runner_plugins.parallel.dcp.shard import Shard
from runner_strategies import CacheAccess, Plugin, hookimpl


class DCP(Plugin):
    """Decode context parallelism: each rank stores an interleaved share of the KV cache."""

    role = "context_parallel"
    axis = "decode_context"

    @hookimpl
    def split_cache(self, access: CacheAccess, interleave: int | None) -> CacheAccess | None:
        if interleave is None:
            return None
        group = self.ranks.decode_context
        shard = Shard(group.rank, group.size, interleave)
        reader = ShardedReader(access.reader, self.backend, shard, group, self.ranks.prefill_context)
        return CacheAccess(access.writer, reader, (*access.placements, reader.place))
