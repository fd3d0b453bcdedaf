"""Works out what an adapter does to the weights of its base model. Every command gets that from `find_updates`.

With s = alpha / rank, a weight W becomes:

- LoRA: W + s·B·A, for each expert if it adapts a stack of them. With `lora_bias`, the bias gains s times B's bias.
- rsLoRA: the same, with s = alpha / √rank.
- AdaLoRA: W + B·(A∘E)·alpha / init_r.
- DoRA: W + s·B·A, with each output's weights then rescaled to its stored magnitude.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from msgspec import Struct, structs

from tfdebug.analyzers.model.adapter_settings import (
    AdapterSettings,
    CostlyPatternError,
    Strength,
    as_number,
)
from tfdebug.analyzers.model.adapters import (
    FactorPair,
    adapts_experts,
    ends_with_any,
    find_pairs,
    is_embedding_factor,
    is_stacked_factor,
    is_stored_transposed,
    matrix_shape,
    ranks_of,
)
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.parameter_names import PEFT_LAYER
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_CHUNK_VALUES = 2**16
_EXTRA_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?:(?P<alpha>alpha)|(?P<singular_values>lora_E)(?:\.[^.]+)?|(?P<core>lora_mid)\.weight"
    r"|(?P<magnitude>lora_magnitude_vector(?:\.[^.]+){0,2}|dora_scale|m)|(?P<bias>lora_(?:B|up)(?:\.[^.]+)?\.bias))"
)
"""Matches what a module may hold beside its two factors."""
_OTHER_FORMULAS = {
    "kasa_config": "KaSA",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
    "arrow_config": "Arrow",
}
"""PEFT's settings under which the update is not the product of the stored factors."""
_BASE_CHANGING_STARTS = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "astra": "Astra",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}
"""The values of `init_lora_weights` that take the first factors out of the base, by their first letters."""
_ADALORA_EPSILON = 1e-5


class Product(Struct, frozen=True):
    """The update of one matrix: `left` times `right`, scaled, and for DoRA a new length for each row or column."""

    left: Tensor
    """Rows by rank."""
    right: Tensor
    """Rank by columns."""
    scale: float
    alpha: Tensor | None = None
    """One more number to scale by, where a tensor holds alpha."""
    singular_values: Tensor | None = None
    """AdaLoRA's E, which weights each of the rank's directions."""
    magnitude: Tensor | None = None
    magnitude_axis: Literal[0, 1] = 0
    """0 if `magnitude` has a value for each row, and 1 for each column."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.left, self.right, self.alpha, self.singular_values, self.magnitude) if each]

    def transposed(self) -> "Product":
        left, right = views.transposed(self.right), views.transposed(self.left)
        return structs.replace(self, left=left, right=right, magnitude_axis=0 if self.magnitude_axis else 1)

    def rows(self, first: int, count: int) -> "Product":
        """Returns the update of some of the rows. It is not for DoRA."""
        return structs.replace(self, left=views.window(self.left, (count, self.left.shape[1]), (first, 0)))

    def read_scale(self, reader: Reader) -> float:
        return self.scale * (float(reader.values(self.alpha, 0, 1)[0]) if self.alpha else 1.0)

    def read_right(self, reader: Reader) -> Array:
        """Reads the right factor with every scale applied, so that the left one times this is added to the weight."""
        right = read_whole(reader, self.right) * self.read_scale(reader)
        return right * read_whole(reader, self.singular_values).reshape(-1, 1) if self.singular_values else right

    def read_norms(self, reader: Reader, weight: Tensor) -> Array:
        """Returns the norms by which DoRA divides: those of the rows or columns of the weight plus the product."""
        right, squares = self.read_right(reader), np.zeros(self.shape[self.magnitude_axis])
        for first, last in row_ranges(self.shape):
            rows = read_rows(reader, weight, first, last) + read_rows(reader, self.left, first, last) @ right
            if self.magnitude_axis:
                squares += np.einsum("ij,ij->j", rows, rows)
            else:
                squares[first:last] = np.einsum("ij,ij->i", rows, rows)
        return np.sqrt(squares)

    def spread(self, values: Array) -> Array:
        """Returns a view in the update's shape of values that are laid out as the magnitudes are."""
        return np.broadcast_to(values.reshape((1, -1) if self.magnitude_axis else (-1, 1)), self.shape)


class Update(Struct, kw_only=True):
    """What an adapter does to one module."""

    module: str
    pair: FactorPair
    extras: dict[str, Tensor]
    """The module's other tensors: `alpha`, `singular_values`, `magnitude`, `bias` or `core`."""
    shape: Shape
    """The shape of the factors' product, with a kernel's axes; empty if they make none."""
    rank: int = 0
    """The rank of one matrix's update. It is 0 if that is unknown, or if training pruned the module."""
    experts: int | None = None
    """How many experts it adapts, if it adapts a stack of them."""
    parameter: str | None = None
    """The name of the parameter, if the config targets one and not a module."""
    strength: Strength | None = None
    """The alpha that a setting states. One in `extras` beats it."""
    stacked: Product | None = None
    """The product, whose factors have a first axis for the experts if there are any. `product` gives one matrix's."""
    why_unknown: str | None = None
    """Why the update cannot be computed, if so."""
    doubt: str | None = None
    """Why a right merge might differ from the base plus this update, if so."""

    def product(self, expert: int = 0) -> Product:
        assert self.stacked is not None
        if self.experts is None:
            return self.stacked
        left, right = (layer_of(factor, expert) for factor in (self.stacked.left, self.stacked.right))
        return structs.replace(self.stacked, left=left, right=right)


def find_updates(anatomy: Anatomy, component: Component, metadata: Mapping[str, str]) -> list[Update]:
    """Returns the update of each module that has a LoRA factor, however its library stores and scales it."""
    extras: dict[str, dict[str, Tensor]] = {}
    for tensor in anatomy.tensors:
        found = _EXTRA_TENSOR.fullmatch(tensor.name)
        if found and found.lastgroup and (found.lastgroup != "alpha" or tensor.count == 1):
            extras.setdefault(found["module"], {})[found.lastgroup] = tensor
    settings, updates = AdapterSettings(component, metadata), []
    for pair in find_pairs(anatomy, component):
        shape = matrix_shape(anatomy, pair) or ()
        update = Update(module=pair.module, pair=pair, extras=extras.get(pair.module, {}), shape=shape)
        try:
            update.why_unknown = _fill_in(update, anatomy, settings)
        except CostlyPatternError:
            update.why_unknown = "a pattern in the adapter's config is invalid, or could take too long to match"
        updates.append(update)
    return updates


def alpha_assumption(updates: Iterable[Update]) -> str | None:
    """Returns what a report must say if an update was scaled although nothing states its alpha."""
    if any(each.stacked and each.strength is None and "alpha" not in each.extras for each in updates):
        return "the adapter does not state its alpha, so alpha was assumed to equal the rank"
    return None


def _fill_in(update: Update, anatomy: Anatomy, settings: AdapterSettings) -> str | None:
    """Sets the update's scale and product. Returns why there is none, if so."""
    config, name = settings.config_of(update.module)
    if parameter := _targeted_parameter(config, update.module, name):
        update.parameter, name = parameter, f"{name}.{parameter}"
    update.strength = settings.strength(config, name)
    if method := next((method for key, method in _OTHER_FORMULAS.items() if config.get(key)), None):
        return f"the update of {method} is not computed"
    if "core" in update.extras:
        return "the update of a LoRA with a third factor is not computed"
    ranks = list(ranks_of(anatomy, update.pair))
    if ranks == [0, 0]:
        return None
    if update.pair.a is None or update.pair.b is None or len(ranks) != 2 or ranks[0] != ranks[1]:
        return "its LoRA factors do not fit each other"
    a, b = anatomy.tensors[update.pair.a], anatomy.tensors[update.pair.b]
    for tensor in (a, b, *update.extras.values()):
        if tensor.unreadable or (tensor.dtype.kind != "float" and tensor is not update.extras.get("alpha")):
            return tensor.unreadable or f"it is {tensor.dtype.name}, not a real float"
    rank, factors = ranks[0], _as_matrices(a, b, ranks[0])
    if factors is None:
        return "its LoRA factors do not fit each other"
    if len(factors[0].shape) == 2 and (parameter or adapts_experts(update.module)):
        stated = settings.setting_for(config, name, "r", "rank_pattern")
        if not isinstance(stated, int) or stated < 1 or rank % stated:
            return "the config's rank does not tell how many experts the factors hold"
        if stated < rank:
            rank, factors = stated, _split_by_expert(*factors, rank // stated)
    update.rank, update.experts = rank, factors[0].shape[0] if len(factors[0].shape) == 3 else None
    update.doubt = _doubt(update, config)
    return _set_product(update, config, *factors, is_embedding=is_embedding_factor(a.name))


def _targeted_parameter(config: Mapping[str, Any], module: str, name: str) -> str | None:
    """Returns the parameter that `target_parameters` adapts under this module's name, if any.

    PEFT wraps the module once for each, in the model's order, so the earlier ones are deeper in `base_layer`. Experts
    declare their down projection last.
    """
    targets = config.get("target_parameters")
    entries = [str(entry) for entry in targets] if isinstance(targets, list) else []
    leaves = {
        leaf
        for owner, _, leaf in (entry.rpartition(".") for entry in entries)
        if (ends_with_any(name, [owner]) if owner else adapts_experts(module))
    }
    last_first = sorted(leaves, key=lambda leaf: ("down" in leaf, leaf), reverse=True)
    depth = module.count(f".{PEFT_LAYER.attribute}")
    return last_first[depth] if depth < len(last_first) else None


def _as_matrices(a: Tensor, b: Tensor, rank: int) -> tuple[Tensor, Tensor] | None:
    """Returns the two sides of the product as matrices, or as stacks of them; None if they do not make one."""
    if not (a.count and b.count):
        return None
    if is_stacked_factor(a) or is_stacked_factor(b):
        return (b, a) if len(a.shape) == len(b.shape) and a.shape[0] == b.shape[0] else None
    left, right = (views.transposed(factor) if is_stored_transposed(factor) else factor for factor in (b, a))
    if left.count != left.shape[0] * rank:
        return None
    return as_matrix(left, left.shape[0]), as_matrix(right, rank)


def _split_by_expert(left: Tensor, right: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Makes stacks of PEFT's factors. A holds one expert's rows after another's, and B interleaves their columns."""
    rank = right.shape[0] // experts
    interleaved = views.reshaped(left, (left.shape[0], rank, experts))
    return views.transposed(interleaved, (2, 0, 1)), views.reshaped(right, (experts, rank, right.shape[1]))


def _doubt(update: Update, config: Mapping[str, Any]) -> str | None:
    start = str(config.get("init_lora_weights")).lower()
    if method := next((method for word, method in _BASE_CHANGING_STARTS.items() if start.startswith(word)), None):
        return f"{method} changes the base before training, and B·A is the update of that changed base"
    if "magnitude" in update.extras and update.extras["magnitude"].name.endswith("dora_scale"):
        return "loaders differ in how they apply dora_scale"
    return None


def _set_product(
    update: Update, config: Mapping[str, Any], left: Tensor, right: Tensor, *, is_embedding: bool
) -> str | None:
    """Sets the product with its scale, AdaLoRA's values and DoRA's magnitudes. Returns why it cannot, if so."""
    alpha, values, magnitude, bias = map(update.extras.get, ("alpha", "singular_values", "magnitude", "bias"))
    rows, columns = left.shape[-2], right.shape[-1]
    divisor = math.sqrt(update.rank) if config.get("use_rslora") else update.rank
    if values or config.get("peft_type") == "ADALORA":
        first_rank = as_number(config.get("init_r"))
        if not values or values.count != update.rank or not first_rank or first_rank < 0:
            return "AdaLoRA needs lora_E of the factors' rank, and init_r in the config"
        divisor = first_rank + _ADALORA_EPSILON
        if update.strength and update.strength.value <= 0:
            update.strength = Strength(update.rank, "the rank, which AdaLoRA takes for an alpha of 0")
    if not magnitude and (config.get("use_dora") or config.get("fine_tune_type") == "dora"):
        return "the config says DoRA, but the adapter has no magnitudes for it"
    if magnitude and (update.experts or magnitude.count not in (rows, columns)):
        return "DoRA's magnitudes do not fit the factors"
    if bias and (update.experts or bias.count != rows):
        return "the bias of B does not fit the factors"
    if alpha or update.strength is None:
        scale = 1 / divisor if alpha else 1.0  # where nothing states alpha, loaders take it to be the rank
    else:
        scale = update.strength.value / (divisor if update.strength.is_alpha else 1)
    by_column = magnitude is not None and (magnitude.count != rows or (is_embedding and rows == columns))
    update.stacked = Product(left, right, scale, alpha, values, magnitude, 1 if by_column else 0)
    return None


def as_matrix(tensor: Tensor, rows: int) -> Tensor:
    """Returns a view of a tensor as a matrix with this many rows."""
    shape = rows, tensor.count // rows
    return tensor if tensor.shape == shape else views.reshaped(tensor, shape)


def layer_of(stack: Tensor, index: int) -> Tensor:
    """Returns a view of one matrix of a stack."""
    view = views.window(stack, (1, *stack.shape[1:]), (index, 0, 0))
    (box,) = view.boxes
    box = structs.replace(box, shape=box.shape[1:], origin=None, strides=box.strides and box.strides[1:])
    return structs.replace(view, shape=box.shape, boxes=(box,))


def row_ranges(shape: Shape) -> Iterator[tuple[int, int]]:
    """Splits a matrix's rows into ranges that are small enough to work on at once."""
    step = max(_CHUNK_VALUES // shape[1], 1)
    return ((first, min(first + step, shape[0])) for first in range(0, shape[0], step))


def read_rows(reader: Reader, tensor: Tensor, first: int, last: int) -> Array:
    """Reads a tensor's rows from `first` up to `last`, as a float64 matrix."""
    width = tensor.count // tensor.shape[0]
    values = np.empty((last - first) * width)
    for at, chunk in reader.value_blocks(tensor, first * width, last * width):
        values[at - first * width :][: len(chunk)] = chunk
    return values.reshape(-1, width)


def read_whole(reader: Reader, tensor: Tensor) -> Array:
    return read_rows(reader, tensor, 0, tensor.shape[0]) if tensor.shape else reader.values(tensor, 0, 1)
