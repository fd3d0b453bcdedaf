"""Tells weights from what a training script saves beside them. A key suggests, and what it holds decides."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache

from tfdebug.loaders.tensors.parameter_names import DATA_PARALLEL, is_parameter_key
from tfdebug.loaders.tensors.tensor import Tensor

Keys = tuple[str, ...]
Leaf = tuple[Keys, Tensor]

STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state")
MODEL_KEYS = (*STATE_DICT_KEYS, "model", DATA_PARALLEL.attribute, "net", "network", "params", "weights")
"""The keys that scripts save a model under, the surest first."""
_MAX_KEY_DEPTH = 2
"""How many levels of keys can mark training state. Below, a key is a module's name, unless plainly a metric's."""

_WORD = re.compile(r"m?AP|m?IoU|[fF]1|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_OPTIMIZER = re.compile(r"\b(optimi[sz]ers?|opt(im)? (\w+ )?states?|param groups)\b")
_PERHAPS_OPTIMIZER = re.compile(r"\bopt(im)?s?\b")
_SLOT = re.compile(r"(.*_)?state|[mv]s?|[mn]u|trace|moment.*|velocit.*|exp_avg.*|.*_avg|sum_of_squares", re.I)
_SETTINGS = re.compile(
    r".*\b(schedulers?|scaler|amp|rng)\b.*|(.* )?random( states?\b.*)?"
    r"|callbacks|loops|hyper parameters|hparams|(train )?args|config|cfg|dataloader"
)
_QUALIFIERS = re.compile(
    r"\b(val|valid|validation|train|training|test|eval|best|last|min|max|mean|avg|list|top|per|class|epoch|step)\b"
)
_METRIC = re.compile(
    r".*\b(loss(es)?|accs?|accurac(y|ies)|aps?|m?ious?|auc|auroc|recalls?|ppl|perplexity|bleu|[wc]er|psnr|ssim|fid"
    r"|r?mse|confusion( matrix)?|f1|(grad|weight|param) norms?|lrs)"
)
_PERHAPS_METRIC = re.compile(
    r".*\b(metrics?|history|results?|scores?|errors?|rewards?|precisions?|dice)|stats|logs?|map"
)
"""Words that could name a parameter as well."""
_EVALUATION = re.compile(r"\b(best|val|valid|validation|eval|test|per class)\b")


class Kind(Enum):
    """What a saved tensor is part of."""

    WEIGHT = auto()
    OPTIMIZER = auto()
    BOOKKEEPING = auto()
    """A scheduler, a generator's state, settings."""
    METRIC = auto()


class _Hint(Enum):
    """What the words of a key suggest that it holds."""

    OPTIMIZER = auto()
    PERHAPS_OPTIMIZER = auto()
    SETTINGS = auto()
    METRIC = auto()
    PERHAPS_METRIC = auto()


def names_a_parameter(name: str) -> bool:
    """Whether a key is named like a parameter, and not like a metric such as `weight_norm`."""
    return is_parameter_key(name) and _hint(name) is not _Hint.METRIC


def names_a_metric(name: str) -> bool:
    return _hint(name) in (_Hint.METRIC, _Hint.PERHAPS_METRIC)


@lru_cache(maxsize=4096)
def _hint(key: str) -> _Hint | None:
    if "." in key:  # a name within a state dict
        return None
    words = " ".join(_WORD.findall(key)).lower()
    head = " ".join(_QUALIFIERS.sub("", words).split())
    matches = {
        _Hint.OPTIMIZER: _OPTIMIZER.search(words),
        _Hint.METRIC: _METRIC.fullmatch(head),
        _Hint.PERHAPS_OPTIMIZER: _PERHAPS_OPTIMIZER.search(words),
        _Hint.SETTINGS: _SETTINGS.fullmatch(words),
        _Hint.PERHAPS_METRIC: _PERHAPS_METRIC.fullmatch(head) if head else _EVALUATION.search(words),
    }
    return next((hint for hint, match in matches.items() if match), None)


class StateKeys:
    """Classifies the tensors of one file by the keys that lead to them."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._leaves = leaves

    @cached_property
    def _modules(self) -> set[Keys]:
        """The containers that hold a parameter: state dicts, and the layers of a nested tree."""
        return {keys[:-1] for keys, _ in self._leaves if keys and names_a_parameter(keys[-1])}

    def holds_parameters(self, keys: Keys) -> bool:
        """Whether the container under these keys is a state dict, or a layer of a nested tree."""
        return keys in self._modules

    def kind_of(self, keys: Keys, tensor: Tensor) -> tuple[Kind, Keys]:
        """Returns what the tensor is part of, with the keys that decided it."""
        for depth, key in enumerate(keys):
            if (hint := _hint(key)) and (depth < _MAX_KEY_DEPTH or hint is _Hint.METRIC):
                is_loose = depth == len(keys) - 1
                kind = self._of_loose(hint, keys, tensor) if is_loose else self._of_nested(hint, keys, depth, tensor)
                if kind is not Kind.WEIGHT and not (depth and self._is_within_model(keys, depth, kind)):
                    return kind, keys[: depth + 1]
        return Kind.WEIGHT, ()

    def _is_within_model(self, keys: Keys, depth: int, kind: Kind) -> bool:
        if kind is Kind.METRIC:
            return any(key in MODEL_KEYS for key in keys[:depth]) or keys[:depth] in self._modules
        return len(keys) == _MAX_KEY_DEPTH

    def _of_loose(self, hint: _Hint, keys: Keys, tensor: Tensor) -> Kind:
        """Classifies a tensor by its own key. One that is itself called `amp` or `history` may be a parameter."""
        if hint is _Hint.OPTIMIZER:
            return Kind.OPTIMIZER
        if hint is _Hint.METRIC:
            return Kind.METRIC
        if hint is _Hint.PERHAPS_METRIC:
            is_series = len(tensor.shape) == 1 and keys[:-1] not in self._modules
            return Kind.METRIC if not tensor.shape or is_series else Kind.WEIGHT
        return Kind.WEIGHT if tensor.dtype.kind in ("float", "complex") else Kind.BOOKKEEPING

    def _of_nested(self, hint: _Hint, keys: Keys, depth: int, tensor: Tensor) -> Kind:
        """Classifies a tensor by the key of a container above it.

        An optimizer's slots may be named for their parameters; nothing else that is saved beside weights is.
        """
        below = keys[depth + 1 :]
        is_in_module = keys[:-1] in self._modules and _hint(keys[-1]) is not _Hint.METRIC
        is_weight = is_in_module or any(map(names_a_parameter, below))
        if hint is _Hint.OPTIMIZER:
            return Kind.OPTIMIZER
        if hint is _Hint.PERHAPS_OPTIMIZER:
            leading = below[:2] if below[0].isdigit() else below[:1]
            is_slot = any(map(_SLOT.fullmatch, (*leading, below[-1])))
            return Kind.WEIGHT if is_weight and not is_slot else Kind.OPTIMIZER
        is_listed_matrix = len(below) == 1 and below[0].isdigit() and len(tensor.shape) > 1
        if is_weight or (hint is _Hint.PERHAPS_METRIC and is_listed_matrix):
            return Kind.WEIGHT
        return Kind.BOOKKEEPING if hint is _Hint.SETTINGS else Kind.METRIC
