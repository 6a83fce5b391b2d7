"""Which graphs to capture, and which of them a batch fits."""

from collections.abc import Iterable

from attrs import evolve, frozen

from runner_strategies import GraphMode

DEFAULT_SIZES = (*range(1, 9), *range(12, 33, 4), *range(40, 65, 8), *range(80, 129, 16), 160, 192, 224, 256)
DEFAULT_TOKEN_SIZES = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512)
WIDE_TOKEN_SIZES = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)  # where padding is cheap


@frozen(order=True)
class Shape:
    """What a batch is padded to. Queries are packed, so their lengths may differ."""

    tokens: int
    requests: int
    mixed: bool = False  # takes prefill too

    def __str__(self) -> str:
        return f"for {self.tokens} tokens of {self.requests} requests" + ", with prefill" * self.mixed


def _up_to(sizes: Iterable[int], limit: int) -> set[int]:
    return {min(size, limit) for size in sizes}


@frozen(kw_only=True)
class GraphPlan:
    mode: GraphMode
    shapes: tuple[Shape, ...] = ()  # smallest first
    min_tokens: int = 1  # of any pass, in a graph or not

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
        """A decode graph for each size and query width; with prefill in graphs, one for each token size too."""
        if mode == "none":
            return cls(mode=mode, min_tokens=min_tokens)
        requests_for: dict[int, int] = {}
        for width in widths:
            for size in _up_to(sizes, max_requests):
                tokens = max(min(size * width, max_tokens), min_tokens)
                requests_for[tokens] = max(min(size, tokens), requests_for.get(tokens, 0))
        shapes = [Shape(tokens, requests) for tokens, requests in requests_for.items()]
        if mode != "full_decode_only":
            mixed = {max(tokens, min_tokens) for tokens in _up_to(token_sizes, max_tokens)}
            shapes += [Shape(tokens, min(tokens, max_requests), True) for tokens in mixed]
        return cls(mode=mode, shapes=tuple(sorted(shapes)), min_tokens=min_tokens)

    def eager(self, needed: Shape) -> Shape:
        """What a batch is padded to without a graph."""
        return evolve(needed, tokens=max(needed.tokens, self.min_tokens))

    def choose(self, needed: Shape) -> Shape | str:
        """The smallest graph that holds a batch of this shape, or the reason why none does."""
        if self.mode == "none":
            return "graphs_off"
        if needed.mixed and self.mode == "full_decode_only":
            return "prefill"
        for shape in self.shapes:
            if shape.tokens >= needed.tokens and shape.requests >= needed.requests and shape.mixed >= needed.mixed:
                return shape
        return "too_large"
