"""How many tokens or classes a model chooses among, from its headers and its config."""

from msgspec import Struct

from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.config import ModelConfig, config_of
from tfdebug.analyzers.model.roles import Role, leaf_of, names_a_task_head
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor


class Outputs(Struct, frozen=True):
    vocabulary: int | None = None
    """The number of tokens that it embeds or predicts. None for an adapter, whose base has them."""
    classes: tuple[int, ...] = ()
    """What the number of classes may be. It is 1 for a single output, which tells two classes apart or is a number."""
    predicts_next_token: bool = False
    """Whether it is a causal language model, or nothing says that it is not."""


def find_outputs(checkpoint: Checkpoint, anatomy: Anatomy) -> Outputs:
    """Returns the sizes of a model's outputs."""
    component = anatomy.components[0]
    config = ModelConfig(config_of(component, checkpoint))
    tables = [_output_size(anatomy.tensors[index]) for index in (*anatomy.heads, *anatomy.token_tables)]
    vocabulary = None if component.is_adapter else next(iter((*tables, *config.vocabulary_sizes)), None)
    lone = (group for group in anatomy.groups if group.role is Role.MATRIX and len(group.members) == 1)
    heads = [anatomy.tensors[group.members[0]] for group in lone if names_a_task_head(group.pattern.lower())]
    is_causal = config.is_causal_language_model
    if is_causal is None:
        is_causal = vocabulary is not None and bool(anatomy.heads or not heads)
    if not is_causal and not component.is_adapter:  # the last layer, as saved or by name
        for tensors in (checkpoint.tensors, anatomy.tensors):
            heads += [tensor for tensor in tensors if len(tensor.shape) > 1][-1:]
    sizes = () if is_causal else (*config.class_counts, *map(_output_size, heads))
    return Outputs(vocabulary, tuple(dict.fromkeys(filter(None, sizes))), is_causal)


def _output_size(matrix: Tensor) -> int:
    """Returns a layer's number of outputs. Keras and Flax hold them last."""
    is_last = leaf_of(matrix.name) == "kernel" or ("/vars/" in matrix.name and "embedding" not in matrix.name)
    return (matrix.shape or (0,))[-1 if is_last else 0]
