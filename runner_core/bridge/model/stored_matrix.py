"""One rank's share of a quantised weight: the shapes of its tensors, and the `Weight` that they make."""

from collections.abc import Mapping
from math import gcd

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_strategies import InputTransform, Refusal, StoredTensor, Weight, WeightScheme

Shape = tuple[int, int]  # outputs and inputs


def _elements(tensor: StoredTensor, shape: Shape) -> Shape:
    return -(-shape[0] // (tensor.outputs or shape[0])), -(-shape[1] // (tensor.inputs or shape[1]))


@frozen(kw_only=True)
class StoredMatrix:
    """A weight that may join several of the checkpoint's along its outputs."""

    scheme: WeightScheme
    parts: tuple[int, ...]  # the outputs of each, on this rank
    inputs: int
    splits_outputs: bool = False  # whether other ranks hold other outputs
    pads_outputs: bool = False  # as a vocabulary does, so that no block of rows lines up with the checkpoint's
    input_share: tuple[int, int] = (0, 1)  # this rank's index among those that divide the inputs, and their number
    prefix: str = ""  # of the parameters' names

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.prefix + name for name in (*self.scheme.tensors, *self.scheme.whole))

    @property
    def _edges(self) -> Shape:
        """A block must divide these, or it would belong to two parts or two ranks. Anything divides 0."""
        parts = self.parts if self.splits_outputs else self.parts[:-1]
        return 1 if self.pads_outputs else gcd(*parts), self.inputs if self.input_share[1] > 1 else 0

    def held(self, name: str) -> StoredTensor:
        """How a tensor is held here. A single number is repeated for each output, and a cut block is refined."""
        tensor = self.scheme.tensors[name]
        if tensor.outputs is None:
            return evolve(tensor, outputs=1, inputs=None)
        outputs, inputs = self._edges
        refined = evolve(
            tensor, outputs=gcd(tensor.outputs, outputs), inputs=tensor.inputs and gcd(tensor.inputs, inputs)
        )
        if refined != tensor and not tensor.repeatable:
            widths = f"{list(self.parts)} outputs and {self.inputs} inputs"
            blocks = f"{tensor.outputs} x {tensor.inputs or self.inputs}"
            raise Refusal(f"a rank's share of a layer has {widths}, which splits {name}'s blocks of {blocks}")
        return refined

    def shape_of(self, name: str) -> Shape:
        return _elements(self.held(name), (sum(self.parts), self.inputs))

    def fitted(self, name: str, tensor: Tensor, shape: Shape) -> Tensor:
        """A tensor of one whole matrix of the checkpoint, checked and then repeated as `held` says."""
        stored, held = self.scheme.tensors[name], self.held(name)
        rows, columns = _elements(stored, shape)
        # Writers differ in whether they keep dimensions of size 1.
        if [size for size in tensor.shape if size != 1] != [size for size in (rows, columns) if size != 1]:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, and should have {[rows, columns]}")
        # Converting between other types would misread the values.
        are_wide_floats = all(kind.is_floating_point and kind.itemsize > 1 for kind in (tensor.dtype, stored.dtype))
        if tensor.dtype != stored.dtype and not (are_wide_floats or _holds(stored.dtype, tensor)):
            raise ValueError(f"{name} has the type {tensor.dtype}, and should have {stored.dtype}")
        tensor, (held_rows, held_columns) = tensor.reshape(rows, columns), _elements(held, shape)
        if held_rows != rows:
            tensor = tensor.repeat_interleave((stored.outputs or shape[0]) // (held.outputs or 1), 0)[:held_rows]
        if held_columns != columns:
            tensor = tensor.repeat_interleave((stored.inputs or 1) // (held.inputs or 1), 1)[:, :held_columns]
        return tensor

    def tensors(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters as the scheme's functions take them."""
        found = {name: parameters[self.prefix + name].view(-1, *self.shape_of(name)) for name in self.scheme.tensors}
        return found | {name: parameters[self.prefix + name] for name in self.scheme.whole}

    def read(self, parameters: Mapping[str, Tensor]) -> Weight:
        weight, edges = self.scheme.read(self.tensors(parameters)), self._edges
        if any(tensor.repeatable for tensor in self.scheme.tensors.values()):
            weight = evolve(weight, block=(gcd(weight.block[0], edges[0]), gcd(weight.block[1], edges[1])))
        if (rounding := weight.input_quantization) and rounding.group:
            weight = evolve(weight, input_quantization=evolve(rounding, group=gcd(rounding.group, edges[1])))
        if weight.input_transform:
            weight = evolve(weight, input_transform=self._share_of(weight.input_transform))
        return weight

    def _share_of(self, transform: InputTransform) -> InputTransform:
        """The part that gives this rank's inputs. If `left` is block-diagonal, that needs no other rank's inputs."""
        (rank, ranks), size = self.input_share, len(transform.left)
        if transform.inputs != self.inputs * ranks:
            raise Refusal(
                f"an input transform is for {transform.inputs} inputs, and its layer has {self.inputs * ranks}"
            )
        if size % ranks:
            raise Refusal(f"{ranks} tensor-parallel ranks do not divide the {size} rows of an input transform")
        own = slice(rank * size // ranks, (rank + 1) * size // ranks)
        # Every rank must decide alike, since gathering the inputs is a collective.
        diagonal = [row.chunk(ranks, 1)[index] for index, row in enumerate(transform.left.chunk(ranks))]
        is_local = torch.equal(torch.block_diag(*diagonal), transform.left)
        return evolve(transform, left=(diagonal[rank] if is_local else transform.left[:, own]).contiguous())


def _holds(dtype: torch.dtype, tensor: Tensor) -> bool:
    """Whether these are integers that keep their values in `dtype`."""
    return not tensor.is_floating_point() and torch.equal(tensor.to(dtype).long(), tensor.long())
