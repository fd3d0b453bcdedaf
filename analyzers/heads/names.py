"""What an attention layer's name says."""

import re

_BLOCK = re.compile(r"(?<![^./_])(?<![0-9]\.layer\.)[0-9]+(?![^./])")
"""A number that counts blocks or stages. In `block.3.layer.1`, the last tells the parts of a block apart."""
_CROSS = re.compile(r"cross|enc_?dec|encoder_att|multihead_attn|attn2", re.IGNORECASE)


def stack_of(layer: str) -> str:
    """What it shares with the same layer of the other blocks, such as `layers.*.attn`."""
    return _BLOCK.sub("*", layer)


def block_in(layer: str) -> str:
    """Its block's number, after its stage's if it has one."""
    return ".".join(_BLOCK.findall(layer))


def is_cross_attention(layer: str) -> bool:
    return bool(_CROSS.search(layer))
