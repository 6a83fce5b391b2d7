"""The causal convolution of decoding requests. vLLM's kernel cannot leave a window in each draft's own block."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["query_starts", "sources", "targets"])
def convolve(
    out: tl.tensor, x: tl.tensor, filters: tl.tensor, bias: tl.tensor, windows: tl.tensor,
    query_starts: tl.tensor, sources: tl.tensor, targets: tl.tensor, channels: int,
    token_stride: int, channel_stride: int, block_stride: int, time_stride: int, window_channel_stride: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one request's tokens in turn, for LANES channels."""
    request = tl.program_id(0)
    rows, lanes = tl.arange(0, ROWS)[:, None], tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    has_lane = lanes < channels
    in_tile = (rows < WIDTH) & has_lane
    windows += lanes * window_channel_stride
    source = tl.load(sources + request).to(tl.int64)
    is_old = (rows < WIDTH - 1) & has_lane & (source >= 0)
    # The latest inputs lie in a ring, so that none moves when a token comes.
    ring = tl.load(windows + source * block_stride + rows * time_stride, is_old, 0.0).to(tl.float32)
    tl.debug_barrier()  # a target may be the source
    start = tl.load(query_starts + request)
    for token in range(start, tl.load(query_starts + request + 1)):
        order = (rows + WIDTH - (token - start) % WIDTH) % WIDTH  # 0 is the oldest
        newest = tl.load(x + tl.cast(token, tl.int64) * token_stride + lanes * channel_stride, has_lane, 0.0).to(
            tl.float32
        )
        ring = tl.where(order == WIDTH - 1, newest, ring)
        result = tl.sum(ring * tl.load(filters + order * channels + lanes, in_tile, 0.0), 0, keep_dims=True)
        if bias is not None:
            result += tl.load(bias + lanes, has_lane, 0.0)
        if SILU:
            result *= tl.sigmoid(result)
        tl.store(out + token * channels + lanes, result.to(out.dtype.element_ty), has_lane)
        target = tl.load(targets + token).to(tl.int64)
        is_kept = in_tile & (order > 0) & (target >= 0)
        tl.store(
            windows + target * block_stride + (order - 1) * time_stride, ring.to(windows.dtype.element_ty), is_kept
        )
