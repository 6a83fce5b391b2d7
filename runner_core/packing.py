"""The weight-packing policy."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from runner_strategies import AnyWeight, Backend, Packing, Weight


def distinct_bytes(tensors: Iterable[Tensor]) -> int:
    """Counts shared memory once, also on the meta device, where tensors have no address."""
    return sum({(t.untyped_storage()._cdata, t.storage_offset()): t.nbytes for t in tensors}.values())


class Packer:
    def __init__(self, backend: Backend, packing: Packing) -> None:
        self.backend = backend
        self.largest_packed = 0  # bytes; a weight is held twice while it is packed
        self._packing = packing
        self._prepared: WeakSet[AnyWeight] = WeakSet()
        self._packed: WeakKeyDictionary[Weight, AnyWeight] = WeakKeyDictionary()

    @property
    def prepared_bytes(self) -> int:
        return distinct_bytes(t for weight in self._prepared for t in (weight.values, weight.scales) if t is not None)

    def prepare(self, weight: Weight, *, always_pack: bool = False) -> AnyWeight:
        wanted = self._packing == "always" or (self._packing == "quantized" and weight.scales is not None)
        prepared = (self._packed.get(weight) or self.backend.pack(weight)) if wanted or always_pack else weight
        if prepared is not weight:  # two paths that want it packed share one copy
            self._packed[weight] = prepared
            self.largest_packed = max(self.largest_packed, weight.values.nbytes)
        self._prepared.add(prepared)
        return prepared
