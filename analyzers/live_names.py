"""Pairs the names that parameters have during training with the weights as saved."""

import re
from collections.abc import Sequence

from msgspec import structs

from tfdebug.analyzers.comparison.names import match_names
from tfdebug.loaders.tensor import Tensor

_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.[^.]+(?=\.)|\.modules_to_save\.[^.]+|\.default\b")
"""PEFT leaves these parts out of what it saves."""


def match_live_names(live: Sequence[Tensor], saved: Sequence[Tensor]) -> dict[int, int]:
    """From indices in `live` to indices in `saved`."""
    if not any(_ADAPTER_NAME.search(tensor.name) for tensor in saved):
        live = [structs.replace(tensor, name=_ADAPTER_NAME.sub("", tensor.name)) for tensor in live]
    return {index: other for index, (other, _) in match_names(live, saved).pairs.items()}
