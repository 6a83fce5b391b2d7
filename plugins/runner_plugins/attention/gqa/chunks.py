"""Chunked attention for kernels that know no chunks: each chunk of a query becomes a request of its own."""

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import pad

from runner_strategies import Ints, Lengths, Sequences


@frozen
class Chunking:
    """Chunks that are whole blocks, so that each has a run of columns in the block table."""

    chunk: int
    block_size: int

    def split(self, sequences: Sequences, tokens: int) -> Sequences:
        """The same tokens, in requests that hold only their own chunk's keys. Padding requests come last.

        The shapes depend only on those of the batch, so a graph can take the result.
        """
        starts, kv_lens, requests = sequences.query_starts, sequences.kv_lens, len(sequences.block_table)
        if not requests:
            return sequences
        # A query may begin at the end of a chunk, and so reach a second with its second token.
        count = requests if starts.longest_run == 1 else max(min(2 * requests + tokens // self.chunk, tokens), 1)
        ends, lengths, owners, chunks = self._pieces(starts.device, kv_lens.device, count)
        known: tuple[Ints | None, Ints | None] = None, None
        if starts.known is not None and kv_lens.known is not None:
            on_host = self._pieces(torch.from_numpy(starts.known), torch.from_numpy(kv_lens.known), count)
            known = on_host[0].numpy(), on_host[1].numpy()
        width, table = self.chunk // self.block_size, sequences.block_table
        columns = chunks[:, None] * width + torch.arange(min(width, table.shape[1]), device=table.device)
        table = table[owners].gather(1, columns.clamp(max=table.shape[1] - 1))
        return Sequences(
            Lengths(ends, known[0], starts.longest_run), Lengths(lengths, known[1]), table, sequences.slots
        )

    def _pieces(self, starts: Tensor, kv_lens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The new query starts and KV lengths, and each piece's request and chunk."""
        dtype, starts, kv_lens = starts.dtype, starts.int(), kv_lens.int()  # some devices divide int64 slowly
        query_lens = starts[1:] - starts[:-1]
        last_chunks = (kv_lens - 1) // self.chunk
        counts = (last_chunks - (kv_lens - query_lens) // self.chunk + 1) * (query_lens > 0)
        piece_ends = counts.cumsum(0, dtype=torch.int32)
        index = torch.arange(count, dtype=torch.int32, device=starts.device)
        owners, is_real = (index[:, None] >= piece_ends[:-1]).sum(1), index < piece_ends[-1]
        chunks = (last_chunks[owners] - (piece_ends[owners] - 1 - index)) * is_real
        keys_left = kv_lens[owners] - chunks * self.chunk
        lengths = keys_left.clamp(max=self.chunk)
        ends = torch.where(is_real, starts[1:][owners] - (keys_left - lengths), starts[-1])
        return pad(ends, (1, 0)).to(dtype), (lengths * is_real).to(dtype), owners, chunks.long()
