"""Decides which wrong sizes in a config the weights settle beyond doubt, so that `fix` may set them."""

import re
from collections.abc import Mapping

from tfdebug.analyzers.core.fixes import EditConfig
from tfdebug.analyzers.model.architectures.fit import Fit, WrongDepth
from tfdebug.analyzers.model.architectures.wrong_keys import mend_all, wrong_keys
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.loaders.tensors.checkpoint import Component

_NEVER_SETTLED = re.compile(r"head|d_kv|num_labels")
"""No shape shows how a width divides into heads, or what the labels are called."""
_WIDTH = re.compile(r"(hidden_size|d_model|n_embd|embed_dim|\bdim)$")
"""A config that is wrong in its width and in more is likely another model's, and so wrong in its heads too."""


def fix_for_shapes(component: Component, fit: Fit) -> EditConfig | None:
    """Returns the edit that makes every shape right, if no other key would do so too."""
    found, demands = fit.wrong_keys, fit.demands
    if not found or any(_NEVER_SETTLED.search(key) or (len(found) > 1 and _WIDTH.search(key)) for key in found):
        return None
    others = (wrong_keys(fit.sizes, demands, trusted=key) for key in found)
    is_settled = mend_all(fit.sizes, demands, found) and not any(mend_all(fit.sizes, demands, each) for each in others)
    return _edit(component, found) if is_settled else None


def fix_for_depth(component: Component, fit: Fit, depth: WrongDepth) -> EditConfig | None:
    """Returns the edit that makes room for a stack's further blocks, if nothing else in the config counts them."""
    blocks = sorted({each.block or 0 for each in depth.extra})
    held, section = depth.stated + len(blocks), depth.key.rpartition(".")[0]
    has_list_per_block = any(
        isinstance(value, list) and len(value) == depth.stated and key != "architectures" and "token" not in key
        for key, value in fit.sizes.values.items()
        if key.rpartition(".")[0] == section
    )
    is_whole = not depth.absent and blocks == list(range(depth.stated, held))
    is_settled = is_whole and not has_list_per_block and fit.depths_given_by(depth.key) == {(depth.stated, held)}
    return _edit(component, {depth.key: held}) if is_settled else None


def _edit(component: Component, sizes: Mapping[str, int]) -> EditConfig | None:
    return None if ModelConfig(component.config).gguf_architecture else EditConfig(component.prefix, sizes)
