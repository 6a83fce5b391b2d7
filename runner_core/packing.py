"""The weight-packing policy."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor

from runner_strategies import AnyWeight, Backend, Origin, Packing, Refusal, Weight


def distinct_bytes(tensors: Iterable[Tensor]) -> int:
    """Counts shared memory once, also on the meta device, where tensors have no address."""
    return sum({(t.untyped_storage()._cdata, t.storage_offset()): t.nbytes for t in tensors}.values())


class Packer:
    """Packs the weights that the policy names, and keeps track of all that are in use."""

    def __init__(self, backend: Backend, packing: Packing) -> None:
        self.backend = backend
        self.largest_packed = 0  # bytes; a weight is held twice while it is packed
        self.origins: WeakKeyDictionary[AnyWeight, Origin | None] = WeakKeyDictionary()  # of each prepared weight
        self._packing = packing
        self._packed: WeakKeyDictionary[Weight, AnyWeight] = WeakKeyDictionary()

    @property
    def prepared_bytes(self) -> int:
        return distinct_bytes(tensor for weight in self.origins for tensor in weight.tensors)

    def prepare(self, weight: Weight, *, always_pack: bool = False) -> AnyWeight:
        if not weight.is_simple and (self.backend.overrides(Backend.linear) or self.backend.overrides(Backend.experts)):
            raise Refusal(
                f"{type(self.backend).__name__} overrides linear or experts, so it would misread weights with narrow "
                "values, zero points or quantised inputs; it must declare them with runner_strategies.kernel"
            )
        wanted = self._packing == "always" or (self._packing == "quantized" and weight.scales is not None)
        prepared = (self._packed.get(weight) or self.backend.pack(weight)) if wanted or always_pack else weight
        if prepared is not weight:  # two paths that want it packed share one copy
            self._packed[weight] = prepared
            self.largest_packed = max(self.largest_packed, weight.values.nbytes)
        self.origins[prepared] = weight.origin
        return prepared
