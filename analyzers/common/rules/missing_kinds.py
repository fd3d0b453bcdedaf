"""Finds the kinds of tensor that a declared architecture needs and that no block has, for `missing-tensor`."""

import re
from collections import defaultdict
from collections.abc import Iterator

from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.core.fixes import Restore
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.wording import counted, listed, numbered
from tfdebug.analyzers.model.anatomy import Group
from tfdebug.analyzers.model.architectures.fit import Absence, Fit
from tfdebug.analyzers.model.architectures.table import OUTSIDE
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.roles import MATRICES, Role, module_of, names_attention, names_feed_forward
from tfdebug.loaders.tensors.checkpoint import Component

_RANDOM_ADVICE = (
    "transformers fills missing weights with random values, and only logs a warning. Save again from the whole "
    "model, or recover the tensors from a full checkpoint."
)
_CONVERT_ADVICE = "llama.cpp refuses this file. Convert the model again, from a complete checkpoint."

_QUERY = re.compile(r"(attn_|to_|w)?q(kv)?|q(kv)?_proj|query(_key_value)?")
_KEY_OR_VALUE = re.compile(r"(attn_|to_|w)?[kv]|[kv]_proj|key|value")
_WITHIN_BLOCK = re.compile(r"(?<=[*0-9]\.)(?!.*\.[*0-9]+\.).*")
"""Matches what follows the innermost block in a name."""
_PAIRS = (("up_proj", "down_proj"), ("ffn_up", "ffn_down"), ("ffn_up_exps", "ffn_down_exps"))
"""The layers into a feed-forward layer's inner size, each with the one that leads back out."""
_WIDENING = re.compile(r"gate|up")
_NARROWING = re.compile(r"gate|down")
_PRE_NORMS = ("input_layernorm", "attn_norm")


def absent_from_architecture(component: Component, fit: Fit) -> Iterator[Hit]:
    """Yields a hit for the blocks that each stack lacks, and one for all other tensors that are absent."""
    config = ModelConfig(component.config)
    advice = _CONVERT_ADVICE if config.gguf_architecture else _RANDOM_ADVICE
    short = [depth for depth in fit.depths if depth.absent]
    if not fit.known_count:
        yield Hit(
            message=f"None of the tensors has a name that {fit.name} knows, such as "
            f"{next((each.name for each in fit.absent), short[0].stack if short else 'any')}.",
            advice="A lenient loader leaves the whole model random. Convert the names, or restore the right config.",
            tensors=[each.name for each in fit.absent],
        )
        return
    absent = list(fit.absent)
    for depth in short:
        # A tower that is gone takes its embedding and its norm with it.
        tower = depth.stack.removesuffix("*").rpartition(".")[0].rpartition(".")[0].removesuffix(".encoder")
        is_gone = len(depth.absent) == depth.stated and bool(tower)
        with_it = [each for each in absent if is_gone and each.stack == OUTSIDE and each.name.startswith(f"{tower}.")]
        absent = [each for each in absent if each not in with_it]
        yield Hit(
            message=f"The {config.noun}'s {depth.key} is {depth.stated:,}, but {depth.stack} lacks "
            f"{numbered('block', depth.absent)}.",
            advice=advice,
            tensors=[*depth.absent_names, *(each.name for each in with_it)],
            fix=Restore(),
        )
    for is_certain in (True, False):
        if some := [each for each in absent if each.is_certain == is_certain]:
            yield _absent_hit(fit.name, some, advice)


def _absent_hit(architecture: str, absent: list[Absence], advice: str) -> Hit:
    by_kind: dict[tuple[str, str], list[Absence]] = defaultdict(list)
    for each in absent:
        by_kind[each.stack, each.part].append(each)
    kinds = [
        same[0].name + (f" (and the same in {counted(len(same) - 1, 'more block')})" if len(same) > 1 else "")
        for same in by_kind.values()
    ]
    message = f"{architecture} needs {listed(kinds)}, which the weights lack."
    evidence = {"architecture": architecture}
    if renamed := next((each for each in absent if each.stand_in), None):
        assert renamed.stand_in
        message += f" {renamed.stand_in.name} may be {'it' if len(kinds) == 1 else renamed.name} under another name."
        advice = f"If so, rename it. {advice}"
        evidence["found_instead"] = renamed.stand_in.name
    return Hit(
        message=message,
        advice=advice,
        tensors=[each.name for each in absent],
        severity="error" if absent[0].is_certain else "warning",
        evidence=evidence,
        fix=None if renamed else Restore(),
    )


def absent_by_role(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds what any transformer needs, for an architecture whose own tensors are not known."""
    config = ModelConfig(component.config)
    groups = list(model.anatomy.groups_in(component))
    stacks: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        if group.stack:
            stacks[group.stack].append(group)
    lacks = [lack for stack, members in stacks.items() for lack in _lacking_in(stack, members)]
    has_pre_norms = any(module_of(group.pattern) in _PRE_NORMS for members in stacks.values() for group in members)
    has_norm = any(not group.stack and (group.role is Role.NORM_GAIN or "norm" in group.pattern) for group in groups)
    if has_pre_norms and not has_norm and model.anatomy.vocabulary_of(component):
        lacks.append("the final norm after the last block is missing")
    if config.gguf_architecture and has_norm:
        for stack, members in stacks.items():
            norms = {module_of(group.pattern) for group in members if "norm" in group.pattern}
            if norms <= {"ffn_norm"} and any(_QUERY.fullmatch(module_of(group.pattern)) for group in members):
                lacks.append(f"the attention in {stack} has no norm")
    if lacks:
        yield Hit(
            message=f"The {config.noun} declares {config.architecture}, but {'; and '.join(lacks)}.",
            advice=_CONVERT_ADVICE if config.gguf_architecture else _RANDOM_ADVICE,
        )


def _lacking_in(stack: str, groups: list[Group]) -> Iterator[str]:
    if any(group.role is Role.QUANTIZED for group in groups):
        return
    weights = [group.pattern.lower() for group in groups if group.role in MATRICES]
    inner = {module_of(pattern) for pattern in weights if names_feed_forward(pattern) and not names_attention(pattern)}
    queries = (each for each in weights if _QUERY.fullmatch(module_of(each)))
    for block in sorted({_WITHIN_BLOCK.sub("", each, count=1) for each in queries}):
        within = (each for each in weights if each.startswith(block))
        mixing = {module_of(p) for p in within if names_attention(p[len(block) :]) or not names_feed_forward(p)}
        if all(_QUERY.fullmatch(module) or _KEY_OR_VALUE.fullmatch(module) for module in mixing):
            yield f"the attention in {block.rstrip('.')} has no output projection"
    for up, down in _PAIRS:
        if up in inner and all(_WIDENING.search(module) for module in inner):
            yield f"{stack} has {up} and no {down}"
        elif down in inner and all(_NARROWING.search(module) and "up" not in module for module in inner):
            yield f"{stack} has {down} and no {up}"
