"""Which graphs to capture, and which of them a batch fits."""

from collections.abc import Iterable
from functools import cached_property

from attrs import evolve, frozen

from runner_strategies import GraphMode

# Requests in decode graphs.
DEFAULT_SIZES = (*range(1, 9), *range(12, 33, 4), *range(40, 65, 8), *range(80, 129, 16), 160, 192, 224, 256)
# Tokens in graphs that take prefill. The wide steps are for devices on which padding is cheap.
DEFAULT_TOKEN_SIZES = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512)
WIDE_TOKEN_SIZES = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)
EVERY_QUERY_LEN_UP_TO = 10


def query_lens(longest: int) -> list[int]:
    """The query lengths for which decode graphs are planned. Only every third long one is, which keeps graphs few."""
    return [n for n in range(1, longest + 1) if n <= EVERY_QUERY_LEN_UP_TO or (longest - n) % 3 == 0]


@frozen(order=True)
class Shape:
    """The size that a batch is padded to, which is also the key of a graph. Shapes sort by tokens first."""

    tokens: int
    """The total number of tokens. Queries are packed, so their lengths may differ."""
    requests: int
    """The number of requests."""
    mixed: bool = False
    """For a graph, whether it takes prefill as well as decode. For a batch, whether it has any prefill."""

    def __str__(self) -> str:
        return f"for {self.tokens} tokens of {self.requests} requests" + (", with prefill" if self.mixed else "")


def _capped(sizes: Iterable[int], limit: int) -> set[int]:
    return {min(size, limit) for size in sizes}


@frozen(kw_only=True)
class GraphPlan:
    """The shapes for which one model's graphs are captured, and the choice among them for each batch."""

    mode: GraphMode
    """The graph mode, named as in vLLM's `cudagraph_mode`."""
    shapes: tuple[Shape, ...] = ()
    """The shape of each graph, smallest first."""
    min_tokens: int = 1
    """The fewest tokens that the model accepts. A smaller pass is padded, even if it runs eagerly."""
    decode_width: int = 1
    """The longest query that the decode graphs were planned for: a token and its drafts."""

    @cached_property
    def _by_preference(self) -> list[Shape]:
        return sorted(self.shapes, key=self.is_piecewise)

    @classmethod
    def make(
        cls,
        mode: GraphMode,
        *,
        sizes: Iterable[int],
        token_sizes: Iterable[int],
        widths: Iterable[int],
        max_requests: int,
        max_tokens: int,
        min_tokens: int = 1,
    ) -> "GraphPlan":
        """Plans a decode graph for each size and width, and a mixed graph for each token size.

        - `sizes` are numbers of requests.
        - `widths` are query lengths of a decoding request: 1, and more with drafts.
        - `token_sizes` are numbers of tokens. The mode "full_decode_only" ignores them.
        - `max_requests` and `max_tokens` are the scheduler's limits, at which all sizes are capped.

        Decode graphs with the same number of tokens become one, with the larger number of requests.
        """
        if mode == "none":
            return cls(mode=mode, min_tokens=min_tokens)
        widths, request_counts = list(widths), _capped(sizes, max_requests)
        requests_for: dict[int, int] = {}
        for width in widths:
            for size in request_counts:
                tokens = max(min(size * width, max_tokens), min_tokens)
                requests_for[tokens] = max(min(size, tokens), requests_for.get(tokens, 0))
        shapes = [Shape(tokens, requests) for tokens, requests in requests_for.items()]
        if mode != "full_decode_only":
            mixed = {max(tokens, min_tokens) for tokens in _capped(token_sizes, max_tokens)}
            shapes += [Shape(tokens, min(tokens, max_requests), True) for tokens in mixed]
        return cls(mode=mode, shapes=tuple(sorted(shapes)), min_tokens=min_tokens, decode_width=max(widths, default=1))

    def is_piecewise(self, shape: Shape) -> bool:
        """Whether attention stays outside the graph of this shape."""
        return self.mode == "piecewise" or (self.mode == "full_and_piecewise" and shape.mixed)

    def eager(self, needed: Shape) -> Shape:
        """Returns the shape that a batch is padded to when it runs without a graph."""
        return evolve(needed, tokens=max(needed.tokens, self.min_tokens))

    def choose(self, needed: Shape) -> Shape | str:
        """Returns the smallest graph that holds a batch of this shape, and a whole one before a piecewise one.

        If there is none, it returns the reason: "graphs_off", "prefill" or "too_large".
        """
        if self.mode == "none":
            return "graphs_off"
        if needed.mixed and self.mode == "full_decode_only":
            return "prefill"
        for shape in self._by_preference:
            if shape.tokens >= needed.tokens and shape.requests >= needed.requests and shape.mixed >= needed.mixed:
                return shape
        return "too_large"
