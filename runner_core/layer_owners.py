"""Which attention plugin owns each layer of a model."""

from attrs import frozen


@frozen
class LayerOwners:
    claims: dict[int, str]  # by the decoder layer's index
    rest: str | None  # the owner of every other layer; None if all are claimed
    states: str | None = None  # the owner of the recurrent layers, wherever they are, unless those two take them

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.claims.values(), self.rest, self.states])))

    def of(self, index: int) -> str | None:
        return self.claims.get(index, self.rest)
