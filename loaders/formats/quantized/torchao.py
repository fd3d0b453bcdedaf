"""Decodes torchao's quantized weights."""

from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.tensor import Tensor


def from_subclass(class_name: str, outer: Tensor, attributes: dict[str, Tree]) -> Tensor:
    """Describes a pickled tensor subclass of torchao. `outer` has its shape, and is returned if it is not decoded."""
    return outer
