"""LoRA adapters: their names, their factors in pairs, and how each library lays those out."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, Role
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.parameter_names import PEFT_LAYER, PEFT_MODEL
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_FACTOR_SUFFIX = re.compile(r"[._]lora[._].*", re.IGNORECASE)
_ADAPTER_NAME = re.compile(
    r"(?:(\.lora_(?:(?:embedding_)?[AB]|magnitude_vector))|\.modules_to_save)\.(?!weight$|bias$)[^.]+|\.default\b"
)
"""The name of a PEFT adapter: any name after a LoRA factor or `modules_to_save`, and `default` anywhere."""
_MLX_OR_GGUF_FACTOR = re.compile(r"\.lora_[ab]$")
_TRANSPOSED_FACTOR = re.compile(r"(?<!\.weight)\.lora_[ab]$|token_embd\.weight\.lora_a$|lora_embedding")
"""All of MLX's factors, and an embedding's in PEFT. GGUF's names end in the weight's, and it transposes only one."""


class FactorPair(Struct):
    """The factors that adapt one module, as indices into the model's tensors. Either may be absent."""

    module: str
    a: int | None = None
    b: int | None = None

    @property
    def indices(self) -> list[int]:
        return [index for index in (self.a, self.b) if index is not None]


def has_adapter_name(name: str) -> bool:
    """Whether a parameter's name holds its PEFT adapter's, as in a live model."""
    return bool(_ADAPTER_NAME.search(name))


def without_adapter_name(name: str) -> str:
    """Returns the name as PEFT saves it: `lora_A.weight` for the live model's `lora_A.default.weight`."""
    return _ADAPTER_NAME.sub(r"\1", name)


def bare_module(module: str) -> str:
    """Returns a module's name without what PEFT, or GGUF's naming by weight, adds to it."""
    layer = f".{PEFT_LAYER.attribute}"
    return module.removeprefix(PEFT_MODEL.prefix).replace(layer, "").removesuffix(".weight")


def ends_with_any(module: str, names: Iterable[object]) -> bool:
    """Whether a list in a PEFT config, such as `target_modules`, names this module."""
    return any(f".{module}".endswith(f".{name}") for name in names)


def is_embedding_factor(name: str) -> bool:
    """Whether this LoRA factor adapts an embedding, whose factors PEFT stores the other way round."""
    return "lora_embedding" in name


def find_pairs(anatomy: Anatomy, component: Component) -> list[FactorPair]:
    """Finds the A and B factors of each adapted module."""
    pairs: dict[str, FactorPair] = {}
    for group in anatomy.groups_in(component):
        if group.role not in ADAPTER_FACTORS:
            continue
        for index in group.members:
            module = _FACTOR_SUFFIX.sub("", anatomy.tensors[index].name)
            pair = pairs.setdefault(module, FactorPair(module))
            if group.role is Role.ADAPTER_A:
                pair.a = index
            else:
                pair.b = index
    return list(pairs.values())


def is_stored_transposed(factor: Tensor) -> bool:
    """Whether a factor is stored the other way round: A as inputs by rank, or B as rank by outputs."""
    return len(factor.shape) == 2 and bool(_TRANSPOSED_FACTOR.search(factor.name))


def is_stacked_factor(factor: Tensor) -> bool:
    """Whether this is MLX's or GGUF's factor for a layer's experts, with one matrix for each."""
    return len(factor.shape) == 3 and bool(_MLX_OR_GGUF_FACTOR.search(factor.name))


def ranks_of(anatomy: Anatomy, pair: FactorPair) -> Iterator[int]:
    """Yields the rank that each factor's shape implies."""
    for index, axis in ((pair.a, 0), (pair.b, 1)):
        if index is not None and len((factor := anatomy.tensors[index]).shape) > 1:
            yield factor.shape[1 - axis if is_stored_transposed(factor) else axis + is_stacked_factor(factor)]


def matrix_shape(anatomy: Anatomy, pair: FactorPair) -> Shape | None:
    """Returns the shape of the factors' product; None if one is absent or is no matrix."""
    if pair.a is None or pair.b is None:
        return None
    a, b = anatomy.tensors[pair.a], anatomy.tensors[pair.b]
    if min(len(a.shape), len(b.shape)) < 2:
        return None
    if is_stacked_factor(a):
        return *b.shape[:2], a.shape[2]
    return b.shape[is_stored_transposed(b)], *(a.shape[:1] if is_stored_transposed(a) else a.shape[1:])


def adapts_experts(module: str) -> bool:
    """Whether PEFT adapts all of a layer's experts here, with their factors side by side."""
    return module.replace(".base_layer", "").endswith(".experts")


def has_task_head(component: Component) -> bool:
    """Whether an adapter's config says that it was trained on a class with a head."""
    stated = component.config.get("auto_mapping")
    trained_on = str(stated.get("base_model_class")) if isinstance(stated, dict) else ""
    task = component.config.get("task_type")
    return task not in (None, "FEATURE_EXTRACTION") or bool(re.search(r"For[A-Z]|LMHead", trained_on))


def has_own_ranks(component: Component) -> bool:
    """Whether modules may differ from the config's `r`: by a pattern, or because training chose their ranks."""
    return bool(component.config.get("rank_pattern") or component.config.get("init_r"))
