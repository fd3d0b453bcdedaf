"""Conventions in tensors' names that loaders and analyzers share: wrapper prefixes, and the words for parameters.

What else a name says about a tensor is in `analyzers.model.roles`.
"""

import re
from collections.abc import Iterator

from msgspec import Struct


class Wrapper(Struct, frozen=True):
    """A tool that keeps a module under an attribute, and so adds that attribute to the names of its tensors."""

    attribute: str
    is_reserved: bool
    """Whether only the tool uses this word, so that it marks a wrapper at any depth of a name."""

    @property
    def prefix(self) -> str:
        return f"{self.attribute}."


# These wrap a whole model or any of its modules.
TORCH_COMPILE = Wrapper("_orig_mod", is_reserved=True)
FSDP = Wrapper("_fsdp_wrapped_module", is_reserved=True)
ACTIVATION_CHECKPOINTING = Wrapper("_checkpoint_wrapped_module", is_reserved=True)
LIGHTNING = Wrapper("_forward_module", is_reserved=True)
# These usually wrap a whole model. DataParallel, DDP and DeepSpeed all use `module`.
DATA_PARALLEL = Wrapper("module", is_reserved=False)
PEFT_MODEL = Wrapper("base_model.model", is_reserved=False)
# This wraps each layer that has an adapter.
PEFT_LAYER = Wrapper("base_layer", is_reserved=False)

WRAPPERS = (TORCH_COMPILE, FSDP, ACTIVATION_CHECKPOINTING, LIGHTNING, DATA_PARALLEL, PEFT_MODEL, PEFT_LAYER)


def _any_prefix(*, is_reserved: bool) -> re.Pattern[str]:
    prefixes = "|".join(re.escape(each.prefix) for each in WRAPPERS if each.is_reserved == is_reserved)
    return re.compile(rf"(?<![^./])(?:{prefixes})")


RESERVED_PREFIX = _any_prefix(is_reserved=True)
"""Matches the prefix of a reserved wrapper, at any depth."""
_UNRESERVED_PREFIX = _any_prefix(is_reserved=False)

_ADAPTER_WORDS = re.compile(r"(?<=\.)(modules_to_save\.[^.]+|default)\.")
_REPEATED_WORD = re.compile(r"(?<![^.])([^.]+\.)\1+")
_MAX_FOREIGN_WORDS = 3
"""How many leading words may be a training script's own, as in `state_dict.student.net.`."""

_OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}

PARAMETER_LEAVES = ("weight", "kernel", "bias", "gamma", "beta")
"""The last part of a layer's parameter's name, in torch, Keras and Flax."""
RUNNING_MEAN_LEAF = r"(running|moving)_mean"
RUNNING_VARIANCE_LEAF = r"(running|moving)_var(iance)?"
"""Patterns for a batch norm's statistics: torch says `running`, and Keras `moving`."""

_LAYER_TENSOR = re.compile(
    rf"(.*[._/])?({'|'.join(PARAMETER_LEAVES)}|{RUNNING_MEAN_LEAF}|{RUNNING_VARIANCE_LEAF})|.*_scales?"
)
_PARAMETER_KEY = re.compile(
    r"(?:^|[._/])(weights?|bias(es)?|kernel|embeddings?|params|log_alpha|logit_scale|w|b)(_\w+|:0)?$|\.(gamma|beta)$",
    re.IGNORECASE,
)


def without_wrappers(name: str) -> str:
    """Returns the name without any wrapper's prefix, at any depth.

    A model may have a `module` of its own, so the result is for matching names, and not for showing them.
    """
    return _UNRESERVED_PREFIX.sub("", RESERVED_PREFIX.sub("", name))


def unwrapped_names(name: str) -> Iterator[tuple[str, str]]:
    """Yields what a name may have been before something wrapped its module, each after a label for that guess."""
    plain = _ADAPTER_WORDS.sub("", without_wrappers(name))
    yield "wrappers", plain
    yield "repeats", _REPEATED_WORD.sub(r"\1", plain)
    words = plain.split(".")
    for count in range(1, min(_MAX_FOREIGN_WORDS + 1, len(words))):
        yield ".".join(words[:count]), ".".join(words[count:])


def modern_name(name: str) -> str:
    """Returns today's name for one that older torch or TensorFlow wrote, and that loaders still take."""
    return next((name.removesuffix(old) + new for old, new in _OLD_ENDINGS.items() if name.endswith(old)), name)


def names_a_layer_tensor(name: str) -> bool:
    """Whether the name is plainly that of a layer's parameter, running statistic or quantization scale."""
    return bool(_LAYER_TENSOR.fullmatch(name))


def is_parameter_key(key: str) -> bool:
    """Whether a key in a training script's saved state suggests a parameter.

    Scripts name things freely, so `W_out` counts. A bare `gamma` or `beta` does not: it may be a scheduler's setting.
    """
    return bool(_PARAMETER_KEY.search(key))
