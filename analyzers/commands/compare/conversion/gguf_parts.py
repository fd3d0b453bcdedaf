"""Pairs the tensors that GGUF stores in other pieces than the source does: experts, a fused QKV and a tied head.

A piece of a tensor is named after it, as in `blk.0.ffn_up_exps.weight[3]`.
"""

import re
from collections.abc import Iterator
from itertools import accumulate

from msgspec import Struct, structs

from tfdebug.analyzers.commands.compare.conversion.conventions import TRANSPOSED
from tfdebug.analyzers.commands.compare.pairs import Conversion, Pair
from tfdebug.analyzers.model.gguf_architectures import Architecture
from tfdebug.analyzers.model.llama_cpp import Name, split_gguf_name, split_transformers_name
from tfdebug.analyzers.model.matching import Matching, canonical_name
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.tensor import Tensor

_EXPERT = re.compile(
    r"(?:mlp|block_sparse_moe)\.(?:experts\.(?:(?P<number>[0-9]{1,9})\.)?)?"
    r"(?P<kind>(?<=[0-9]\.)w[123]|(?<!mlp\.)(?:gate|up|down|gate_up)_proj|(?:input|output)_linear)"
)
_KINDS = {"w1": "gate", "w2": "down", "w3": "up", "input_linear": "gate_up", "output_linear": "down"}
_STACKED = re.compile(r"ffn_(gate|up|down|gate_up)_exps")

_Key = tuple[str | None, str, str]
"""A block, one of `gate`, `up` and `down`, and a leaf."""


class _Piece(Struct):
    """A tensor or a part of one."""

    index: int
    view: Tensor


def is_expert(name: Name) -> bool:
    return name.block is not None and _EXPERT.fullmatch(name.module) is not None


def pair_parts(conversion: Conversion, matching: Matching, architecture: Architecture) -> list[Pair]:
    """Returns the pairs, and takes their tensors out of `matching.free`."""
    free = conversion.ordered(*matching.free)
    sources, targets = conversion.ordered(*matching.tensors)
    in_source = {split_transformers_name(canonical_name(sources[i].name)): _Piece(i, sources[i]) for i in free[0]}
    in_target = {name: _Piece(i, targets[i]) for i in free[1] if (name := split_gguf_name(targets[i].name))}
    pairs = []
    for source, target in (*_experts(in_source, in_target, architecture), *_fused_qkv(in_source, in_target)):
        pair = conversion.pair(source.index, source.view, target.index, target.view, "fusion")
        pair.explain(f"GGUF stores {source.view.name} as {target.view.name}")
        if architecture.interleaves_experts and len(source.view.shape) == 3 and not source.view.unreadable:
            conversion.apply(pair, TRANSPOSED, views.transposed(source.view, (0, 2, 1)))
        pairs.append(pair)
        free[0].pop(source.index, None)
        free[1].pop(target.index, None)
    head, tables = in_target.get(Name(None, "output", "weight")), conversion.source.anatomy.token_tables
    if head and tables:
        pairs.append(
            conversion.pair(
                tables[0], structs.replace(sources[tables[0]], name="lm_head.weight"), head.index, head.view, "tie"
            )
        )
        pairs[-1].explain(f"tied to {sources[tables[0]].name}, and stored once in the source")
        del free[1][head.index]
    return pairs


def _experts(
    in_source: dict[Name, _Piece], in_target: dict[Name, _Piece], architecture: Architecture
) -> Iterator[tuple[_Piece, _Piece]]:
    """Yields each of the source's experts, or stacks of them, with its place in GGUF's stacks."""
    stacks: dict[_Key, _Piece] = {}
    for name, piece in in_target.items():
        if (found := _STACKED.fullmatch(name.module)) and len(piece.view.shape) > 1:
            stacks |= {(name.block, kind, name.leaf): part for kind, part in _by_kind(found[1], piece, False)}
    for name, piece in in_source.items():
        if not (found := _EXPERT.fullmatch(name.module)) or not piece.view.shape:
            continue
        kinds = _KINDS.get(found["kind"], found["kind"].removesuffix("_proj"))
        for kind, part in _by_kind(kinds, piece, architecture.interleaves_experts):
            stack = stacks.get((name.block, kind, name.leaf))
            if stack and found["number"] is None:
                yield part, stack
            elif stack and (number := int(found["number"])) < stack.view.shape[0]:
                expert = _slice(stack, 0, number, 1, str(number))
                yield part, structs.replace(expert, view=_reshaped(expert.view, stack.view.shape[1:]))


def _by_kind(kind: str, piece: _Piece, is_interleaved: bool) -> Iterator[tuple[str, _Piece]]:
    """Yields a piece with its kind, or its two halves if it holds gate and up together."""
    shape = piece.view.shape
    if kind != "gate_up":
        yield kind, piece
    elif is_interleaved and shape[-1] % 2 == 0:
        halves = (*shape[:-1], shape[-1] // 2)
        columns = structs.replace(piece, view=_reshaped(piece.view, (*halves, 2)))
        for place, half in enumerate(("gate", "up")):
            part = _slice(columns, len(shape), place, 1, half)
            yield half, structs.replace(part, view=_reshaped(part.view, halves))
    elif len(shape) > 1:
        for place, half in enumerate(("gate", "up")):
            yield half, _slice(piece, 1, place * (shape[1] // 2), shape[1] // 2, half)


def _fused_qkv(in_source: dict[Name, _Piece], in_target: dict[Name, _Piece]) -> Iterator[tuple[_Piece, _Piece]]:
    """Yields the source's Q, K and V, each with its rows of a tensor in which the converter fused them."""
    for name, fused in in_target.items():
        found = (in_source.get(name._replace(module=f"self_attn.{part}_proj")) for part in "qkv")
        parts = [part for part in found if part and part.view.shape] if name.module == "attn_qkv" else []
        ends = list(accumulate(part.view.shape[0] for part in parts))
        if len(parts) == 3 and fused.view.shape[:1] == (ends[-1],):
            for label, part, end in zip("qkv", parts, ends, strict=True):
                yield part, _slice(fused, 0, end - part.view.shape[0], part.view.shape[0], label)


def _slice(piece: _Piece, axis: int, start: int, size: int, label: str) -> _Piece:
    whole = piece.view
    shape = tuple(size if each == axis else length for each, length in enumerate(whole.shape))
    origin = tuple(start if each == axis else 0 for each in range(len(shape)))
    view = structs.replace(whole, shape=shape) if whole.unreadable else views.window(whole, shape, origin)
    return _Piece(piece.index, structs.replace(view, name=f"{whole.name}[{label}]"))


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return structs.replace(tensor, shape=shape) if tensor.unreadable else views.reshaped(tensor, shape)
