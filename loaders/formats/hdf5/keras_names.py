"""Tells the model from the optimizer in an HDF5 file, and gives a Keras variable one name in all of Keras's formats.

That name is the layers that lead to the variable and then what it is, as in `encoder/dense_1/kernel`.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

from msgspec import Struct, field, structs

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.formats.hdf5.keras_quantization import NOT_DECODED, is_codes, own_variables
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, SavedOptimizer
from tfdebug.loaders.tensors.nested import set_aside_training_state
from tfdebug.loaders.tensors.numpy_types import is_label
from tfdebug.loaders.tensors.tensor import Tensor

_LAYOUTS = [
    (re.compile(classes), [layout.split() for layout in layouts])
    for classes, *layouts in [
        (r"(einsum_|ternary_)?dense|(depthwise_)?conv[123]d(_transpose)?", "kernel bias", "kernel"),
        (r"separable_conv[123]d", "depthwise_kernel pointwise_kernel bias", "depthwise_kernel pointwise_kernel"),
        (r"(lstm|gru|simple_rnn|conv_lstm([123]d)?)_cell", "kernel recurrent_kernel bias", "kernel recurrent_kernel"),
        (r"(reversible_|position_)?embedding", "embeddings", "embeddings reverse_embeddings"),
        # Either of gamma and beta can be switched off, and nothing in the weights says which one was.
        (
            r"(sync_)?batch_normalization",
            "gamma beta moving_mean moving_variance",
            "? moving_mean moving_variance",
            "moving_mean moving_variance",
            "gamma beta moving_mean moving_variance moving_stddev renorm_mean renorm_stddev",
        ),
        (r"(layer|group)_normalization", "gamma beta"),
        (r"rms_normalization", "scale"),
        (r"normalization", "mean variance count"),
        (r"p_re_lu", "alpha"),
    ]
]
"""For each family of classes in snake case, the variables that it can have, the usual ones first."""

OPTIMIZER = "optimizer/"
SHARD_NAME = re.compile(r".*_[0-9]{5}\.weights\.h5")

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")  # the second is Keras 2.13's
_TRAINING_STATE = re.compile(r"(.*_)?(optimizers?|metrics|loss_tracker)")
_OPTIMIZER_NAME = re.compile(r"adam(w|ax)?|nadam|sgd|rmsprop|ada(delta|grad|factor)|ftrl|lion|lamb|muon", re.IGNORECASE)
_ATTENTION_PARTS = {f"{part}_dense": part for part in ("query", "key", "value")} | {"output_dense": "attention_output"}
_TOP_LEVEL = "top_level_model_weights"


def _class_in(name: str) -> str:
    """Returns the class in a layer's name: `dense_3` is both the key and the default name of a fourth Dense layer."""
    return re.sub(r"_[0-9]+$", "", name)


def _layouts_of(classes: Sequence[str]) -> list[list[str]]:
    """Returns the layouts of the first of these classes that is known."""
    return next((layouts for name in classes for family, layouts in _LAYOUTS if family.fullmatch(name)), [])


def _variable_names(classes: Sequence[str], variables: Sequence[Tensor], *, maybe_more: bool) -> list[str | None]:
    """Names a layer's variables, which Keras 3 saves by position, where its class makes that certain.

    `maybe_more` says that some variables may be in an unread file.
    """
    unnamed: list[str | None] = [None] * len(variables)
    layouts = _layouts_of(classes)
    for layout in layouts[:1] if maybe_more else layouts:
        if len(layout) == len(variables) and all(map(_fits, layout, variables)):
            return [None if name == "?" else name for name in layout]
    return unnamed


def _fits(name: str, tensor: Tensor) -> bool:
    """Whether a tensor's shape suits the name. A user's own class may share its name with one of Keras's."""
    if name.endswith(("kernel", "embeddings")):
        return len(tensor.shape) >= 2
    return len(tensor.shape) == 1 or not name.startswith("moving_")


class Contents(Struct):
    """The tensors and groups of one or more HDF5 files, each under its path."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    groups: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """The attributes of each group."""
    defects: list[Defect] = field(default_factory=list)

    def attribute(self, group: str, name: str) -> list[str]:
        """Returns the texts of an attribute. Keras 2 splits a long list over `name0`, `name1` and so on."""
        attributes = self.groups.get(group, {})
        parts = takewhile(attributes.__contains__, (f"{name}{number}" for number in count()))
        return attributes.get(name) or [text for part in parts for text in attributes[part]]


class _Variable(Struct, frozen=True):
    path: str
    name: str
    is_weight: bool = True
    is_quantizer_state: bool = False
    unreadable: str | None = None


def build_checkpoint(contents: Contents, path: str) -> Checkpoint:
    """Names the tensors, and sorts them into the model's and the rest.

    A file that is not Keras's keeps its paths as names.
    """
    variables: list[_Variable] = []
    root = next((group for group in ("model_weights", "") if contents.attribute(group, "layer_names")), None)
    if root is not None:
        variables = list(_listed_variables(contents, root))
    elif all(key.split("/")[-2:-1] == ["vars"] for key in contents.tensors):
        maybe_more = bool(contents.defects or SHARD_NAME.fullmatch(path))
        variables = list(_numbered_variables(contents, maybe_more))
    by_path = {variable.path: variable for variable in variables}
    absent = [variable.name for key, variable in by_path.items() if key not in contents.tensors]
    by_path |= {key: _Variable(key, key) for key in contents.tensors if key not in by_path}
    uses = Counter(name for key, variable in by_path.items() for name in {key, variable.name})
    names = {key: variable.name if uses[variable.name] == 1 else key for key, variable in by_path.items()}

    checkpoint = Checkpoint()
    for key, variable in by_path.items():
        if tensor := contents.tensors.get(key):
            is_weight = variable.is_weight and not is_label(tensor.dtype)
            named = structs.replace(tensor, name=names[key], unreadable=tensor.unreadable or variable.unreadable)
            (checkpoint.tensors if is_weight else checkpoint.other_tensors).append(named)
            if variable.is_quantizer_state:
                checkpoint.other_weights.append(named)
    for defect in contents.defects:
        checkpoint.defects.append(structs.replace(defect, tensors=tuple(names.get(key, key) for key in defect.tensors)))
    if absent and not contents.defects:
        error = DamagedFileError(f"it lists {absent[0]} among its layers and weights, but does not hold it")
        checkpoint.defects.append(structs.replace(defect_from_error(path, error), tensors=tuple(absent)))
    for key in ("keras_version", "backend"):
        if texts := contents.attribute("", key):
            checkpoint.metadata[key] = texts[0]
    for name in contents.attribute("optimizer/vars", "name"):
        checkpoint.optimizer_config = {"class_name": _class_in(name)}
    for text in contents.attribute("", "training_config"):
        with suppress(ValueError, RecursionError):
            checkpoint.optimizer_config = optimizer_config({"compile_config": json.loads(text)})
    if not variables:
        return set_aside_training_state(checkpoint)
    if any(tensor.name.startswith(OPTIMIZER) and tensor.shape for tensor in checkpoint.other_tensors):
        checkpoint.optimizer = SavedOptimizer()
    return checkpoint


def optimizer_config(model: Any) -> dict[str, Any]:
    """Returns the optimizer's class and settings from a model's config.

    Keras 2 keeps no more than a name if the model was compiled with one.
    """
    match model:
        case {"compile_config": {"optimizer": saved} | {"optimizer_config": saved}}:
            match saved:
                case {"class_name": str(name), "config": dict(settings)}:
                    return {**settings, "class_name": name.rpartition(">")[2]}
                case str(name):
                    return {"class_name": name}
    return {}


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _listed_variables(contents: Contents, root: str) -> Iterator[_Variable]:
    """Yields the variables of Keras 2's layout, where attributes list the layers and each one's weights."""
    for layer in (*contents.attribute(root, "layer_names"), _TOP_LEVEL):
        group = _join(root, layer)
        if group not in contents.groups and layer != _TOP_LEVEL:
            yield _Variable(group, layer)
        for weight in contents.attribute(group, "weight_names"):
            yield _Variable(_join(group, *weight.split("/")), _within_layer(layer, weight.removesuffix(":0")))
    for weight in contents.attribute("optimizer_weights", "weight_names"):
        path = _join("optimizer_weights", *weight.split("/"))
        yield _Variable(path, OPTIMIZER + weight.removesuffix(":0"), is_weight=False)


def _within_layer(layer: str, weight: str) -> str:
    """Returns a weight's name, starting with its layer's.

    A weight's own name may start with the model's, and TensorFlow numbers a layer's name that it has seen before.
    """
    if layer == _TOP_LEVEL:
        return weight.rpartition("/")[2]
    _, found, rest = f"/{weight}".partition(f"/{layer}/")
    if found:
        return _join(layer, rest)
    scope, _, leaf = weight.partition("/")
    is_in_numbered_scope = _class_in(scope) == layer and leaf and "/" not in leaf
    return _join(layer, leaf if is_in_numbered_scope else weight)


def _numbered_variables(contents: Contents, maybe_more: bool) -> Iterator[_Variable]:
    """Yields the variables of Keras 3's layout.

    A path of attributes and classes leads to `vars`, which holds 0, 1, 2 and so on.
    """
    owners: dict[str, list[str]] = defaultdict(list)
    for path in contents.tensors:
        group, _, key = path.rpartition("/")
        owners[group].append(key)
    for group, keys in owners.items():
        keys.sort(key=lambda key: (len(key), key))
        paths = [f"{group}/{key}" for key in keys]
        segments = group.split("/")[:-1]
        saved_names = [_saved_name(contents, segments[: depth + 1]) for depth in range(len(segments))]
        if _is_training_state(segments, saved_names, contents.tensors[paths[0]]):
            owner = _join(*(segments[1:] if segments[0] == "optimizer" else segments))
            for path, key in zip(paths, keys, strict=True):
                yield _Variable(path, OPTIMIZER + _join(owner, key), is_weight=False)
            continue
        leaves: list[str | None] = [None] * len(keys)
        quantized: dict[int, str] = {}
        if segments and keys == [str(position) for position in range(len(keys))]:
            tensors = [contents.tensors[path] for path in paths]
            classes = _classes(contents, segments)
            leaves = _variable_names(classes, tensors, maybe_more=maybe_more)
            kernel = next((layout[0] for layout in _layouts_of(classes)), "")
            if kernel in ("kernel", "embeddings") and (quantized := own_variables(tensors, kernel)):
                leaves = [quantized.get(position) for position in range(len(keys))]
        layers = [
            saved or segment
            for depth, (segment, saved) in enumerate(zip(segments, saved_names, strict=True))
            if saved or not (segment in _LAYER_LISTS or _is_list_of_named(contents, segments, saved_names, depth))
        ]
        for path, key, leaf in zip(paths, keys, leaves, strict=True):
            name = _join(*layers, leaf or (f"variable_{key}" if key.isdigit() else key))
            if quantized and leaf is None:
                yield _Variable(path, name, is_weight=False, is_quantizer_state=True)
            else:
                yield _Variable(
                    path, name, unreadable=NOT_DECODED if quantized and is_codes(contents.tensors[path]) else None
                )


def _saved_name(contents: Contents, segments: list[str]) -> str | None:
    """Returns the name of the layer at this path, if it is known.

    Early versions of the format do not save names, but Keras's own layers always give their parts the same.
    """
    if saved := contents.attribute(_join(*segments, "vars"), "name"):
        return saved[0]
    owner = _class_in(segments[-2]) if len(segments) > 1 else ""
    if owner in ("lstm", "gru", "simple_rnn") and segments[-1] == "cell":
        return f"{owner}_cell"
    return _ATTENTION_PARTS.get(segments[-1].lstrip("_")) if owner == "multi_head_attention" else None


def _is_list(contents: Contents, segments: list[str]) -> bool:
    """Whether the group at this path is a list of layers. A layer always has `vars`, even if it is empty."""
    return bool(segments) and (segments[-1] in _LAYER_LISTS or _join(*segments, "vars") not in contents.groups)


def _is_list_of_named(contents: Contents, segments: list[str], saved_names: list[str | None], depth: int) -> bool:
    return _is_list(contents, segments[: depth + 1]) and any(saved_names[depth + 1 :])


def _is_training_state(segments: list[str], saved_names: list[str | None], first: Tensor) -> bool:
    """Whether the variables at this path belong to an optimizer or a metric.

    An optimizer under any attribute still has its default name, and starts with its count of steps.
    """
    counts_steps = first.dtype.kind == "int" and not first.shape
    is_optimizer = bool(segments) and counts_steps and bool(_OPTIMIZER_NAME.fullmatch(_class_in(saved_names[-1] or "")))
    return is_optimizer or any(map(_TRAINING_STATE.fullmatch, segments))


def _classes(contents: Contents, segments: list[str]) -> list[str]:
    """Returns the classes that the layer at this path may have.

    A list's members are keyed by class. An attribute's class shows only in a default name, or by its owner.
    """
    if _is_list(contents, segments[:-1]):
        return [_class_in(segments[-1])]
    name = _saved_name(contents, segments) or ""
    classes = [_class_in(name)]
    owner = _class_in(segments[-2]) if len(segments) > 1 else ""
    if segments[-1] == "cell":
        classes.append("lstm_cell" if owner in ("forward_layer", "backward_layer") else f"{owner}_cell")
    if _ATTENTION_PARTS.get(segments[-1].lstrip("_")) == name:
        classes.append("einsum_dense")
    return classes
