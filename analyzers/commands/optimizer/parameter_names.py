"""Names the parameters that an optimizer knows only by position, where that is safe.

A wrong name is worse than none.
"""

from collections import Counter
from collections.abc import Sequence

from tfdebug.analyzers.model.adapters import without_adapter_name
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import RUNNING_STATS, Role, names_frequencies
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_KEEPS_ORDER = {"torch"}
"""The formats that store a model's tensors in the order in which it defines them."""

_ORDERS = (
    """embed_tokens | self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj
    self_attn.q_norm self_attn.k_norm mlp.gate_proj mlp.up_proj mlp.down_proj input_layernorm post_attention_layernorm
    pre_feedforward_layernorm post_feedforward_layernorm | norm lm_head score""",
    "wte wpe | ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj | ln_f lm_head score",
    """word_embeddings position_embeddings token_type_embeddings embeddings.LayerNorm | attention.self.query
    attention.self.key attention.self.value attention.output.dense attention.output.LayerNorm intermediate.dense
    output.dense output.LayerNorm | pooler.dense classifier""",
)
"""The order of definition in three families of layouts: before the blocks, within each, and after them."""


def infer_names(
    groups: Sequence[Sequence[Shape | None]], weights: Checkpoint, anatomy: Anatomy
) -> list[list[Tensor | None]]:
    """Returns the weight that each parameter must be, for groups of parameters that are given by their shapes.

    A group keeps the model's order, but may skip any weights. A parameter is named only if the earliest and the latest
    way to fit the group into that order agree on it. Without an order, only a shape that occurs once gives a name.
    """
    unique = {tensor.boxes: tensor for tensor in reversed(weights.tensors)}  # the first of tied names
    candidates = [t for t in weights.tensors if (not t.boxes or unique[t.boxes] is t) and _is_parameter(t, anatomy)]
    formats = {stored.format for stored in weights.files} - {"shard index"}
    ordered = candidates if formats <= _KEEPS_ORDER else _in_known_order(candidates, anatomy)
    uses = Counter(shape for group in groups for shape in group)
    holders = Counter(tensor.shape for tensor in candidates)
    by_shape = {tensor.shape: tensor for tensor in candidates if holders[tensor.shape] == uses[tensor.shape] == 1}
    named = []
    for shapes in groups:
        earliest = _fit(shapes, ordered)
        latest = _fit(shapes[::-1], ordered[::-1])[::-1]
        if len(earliest) < len(shapes):
            named.append([None if shape is None else by_shape.get(shape) for shape in shapes])
        else:
            named.append([first if first is last else None for first, last in zip(earliest, latest, strict=True)])
    claims = Counter(tensor.name for group in named for tensor in group if tensor)
    return [[tensor if tensor and claims[tensor.name] == 1 else None for tensor in group] for group in named]


def _is_parameter(tensor: Tensor, anatomy: Anatomy) -> bool:
    role = anatomy.group_of(anatomy.index_of[tensor.name]).role
    return role not in (*RUNNING_STATS, Role.MASK, Role.INDEX) and not names_frequencies(tensor.name)


def _fit(shapes: Sequence[Shape | None], order: Sequence[Tensor]) -> list[Tensor]:
    """Gives each shape the next tensor in `order` that has it. The result is short if they do not all fit."""
    remaining = iter(order)
    found = []
    for shape in shapes:
        if (tensor := next((each for each in remaining if shape in (None, each.shape)), None)) is None:
            break
        found.append(tensor)
    return found


def _in_known_order(tensors: list[Tensor], anatomy: Anatomy) -> list[Tensor]:
    """Returns the tensors in their order of definition, or nothing unless one layout accounts for every one.

    safetensors sorts its tensors by name, so their order in the file does not tell.
    """
    for layout in _ORDERS:
        sections = [section.split() for section in layout.split("|")]
        places = [_place(tensor, anatomy.numbers[anatomy.index_of[tensor.name]], sections) for tensor in tensors]
        known = [place for place in places if place is not None]
        if len(set(known)) == len(tensors):
            return [tensor for _, tensor in sorted(zip(known, tensors, strict=True), key=lambda pair: pair[0])]
    return []


def _place(tensor: Tensor, numbers: tuple[int, ...], sections: list[list[str]]) -> tuple[int, ...] | None:
    """Returns a sort key for the tensor's place in a layout; None if it has no place there."""
    module, _, leaf = without_adapter_name(tensor.name).rpartition(".")
    within = (".lora_B" in module, leaf == "bias")
    module = "." + module.removesuffix(".lora_A").removesuffix(".lora_B")
    for section, parts in enumerate(sections):
        block_numbers = 1 if section == 1 else 0  # the second section lies within the blocks
        if len(numbers) == block_numbers and leaf in ("weight", "bias"):
            lead = f".{numbers[0]}." if numbers else "."
            for order, part in enumerate(parts):
                if module.endswith(lead + part):
                    return (section, *numbers, order, *within)
    return None
