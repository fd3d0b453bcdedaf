"""Keras 3 saves a layer's variables by position. These are their names, where the layer's class makes them certain."""

import re
from collections.abc import Sequence

from tfdebug.loaders.tensors.tensor import Tensor

_LAYOUTS = [
    (re.compile(classes), [layout.split() for layout in layouts])
    for classes, *layouts in [
        (r"(einsum_)?dense|(depthwise_)?conv[123]d(_transpose)?", "kernel bias", "kernel"),
        (r"separable_conv[123]d", "depthwise_kernel pointwise_kernel bias", "depthwise_kernel pointwise_kernel"),
        (r"(lstm|gru|simple_rnn|conv_lstm([123]d)?)_cell", "kernel recurrent_kernel bias", "kernel recurrent_kernel"),
        (r"(reversible_|position_)?embedding", "embeddings"),
        # Either of gamma and beta can be switched off, and nothing in the weights says which one was.
        (
            r"(sync_)?batch_normalization",
            "gamma beta moving_mean moving_variance",
            "? moving_mean moving_variance",
            "moving_mean moving_variance",
        ),
        (r"(layer|group)_normalization", "gamma beta"),
        (r"rms_normalization", "scale"),
        (r"normalization", "mean variance count"),
        (r"p_re_lu", "alpha"),
    ]
]
"""For each family of classes in snake case, the variables that it can have, longest first."""


def class_in(name: str) -> str:
    """Returns the class in a layer's name: `dense_3` is both the key and the default name of a fourth Dense layer."""
    return re.sub(r"_[0-9]+$", "", name)


def variable_names(classes: Sequence[str], variables: Sequence[Tensor], *, maybe_more: bool) -> list[str | None]:
    """Names a layer's variables, which Keras 3 saves by position, where its class makes that certain.

    The first of `classes` that is known decides. `maybe_more` says that some variables may be in an unread file.
    """
    unnamed: list[str | None] = [None] * len(variables)
    layouts = next((layouts for name in classes for family, layouts in _LAYOUTS if family.fullmatch(name)), [])
    if layouts and variables[0].dtype.kind == "int" and _fits(layouts[0][0], variables[0]):
        return [layouts[0][0], *unnamed[1:]]  # quantized: what follows the codes depends on the scheme
    for layout in layouts[:1] if maybe_more else layouts:
        if len(layout) == len(variables) and all(map(_fits, layout, variables)):
            return [None if name == "?" else name for name in layout]
    return unnamed


def _fits(name: str, tensor: Tensor) -> bool:
    """Whether a tensor's shape suits the name. A user's own class may share its name with one of Keras's."""
    if name.endswith(("kernel", "embeddings")):
        return len(tensor.shape) >= 2
    return len(tensor.shape) == 1 or not name.startswith("moving_")
