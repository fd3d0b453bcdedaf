"""Lays a source's tensors out as llama.cpp's converter does."""

import re
from collections.abc import Sequence

from tfdebug.analyzers.commands.compare.conversion import conventions, gguf_parts
from tfdebug.analyzers.commands.compare.pairs import Convention, Conversion, Pair
from tfdebug.analyzers.core.wording import listed
from tfdebug.analyzers.model import llama_cpp
from tfdebug.analyzers.model.config_settings import read_settings
from tfdebug.analyzers.model.gguf_architectures import ARCHITECTURES, Architecture
from tfdebug.analyzers.model.matching import Matching, canonical_name
from tfdebug.analyzers.model.roles import LEARNED, Role
from tfdebug.loaders.formats.gguf import ARCHITECTURE
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.tensor import Tensor

HEAD_COUNT_KEYS = ("num_attention_heads", "n_head")

_OTHER_MODALITY = re.compile(r"vision[_.]|visual\.|audio[_.]|projector\.|connector\.|image_newline")
"""Matches the parts that go into a separate mmproj file."""


class GgufLayout:
    """A `Layout` for the architectures in `ARCHITECTURES`. For any other it changes nothing."""

    def __init__(self, conversion: Conversion) -> None:
        self.conversion = conversion
        self._config = read_settings(conversion.source.anatomy.components[0].config)
        name = conversion.architecture = conversion.target.checkpoint.metadata.get(ARCHITECTURE)
        self._architecture = ARCHITECTURES.get(name or "", Architecture(""))
        model_type = self._config.of_text_model("model_type")
        if name not in ARCHITECTURES:
            conversion.give_up(f"tfdebug does not know the conventions of GGUF's architecture {name!r}")
        elif model_type is not None and model_type not in self._architecture.model_types.split():
            conversion.give_up(f"tfdebug does not know how a model of type {model_type!r} becomes GGUF's {name!r}")
        stated = conversion.target.checkpoint.metadata.get(f"{name}.attention.head_count", "")
        heads = self._config.of_text_model(*HEAD_COUNT_KEYS) or (stated.isdecimal() and int(stated))
        self._heads: int = heads if type(heads) is int and heads > 0 else 0
        if conversion.is_known and not self._heads and self._needs_heads:
            conversion.give_up("neither a config nor the GGUF file gives the number of attention heads")

    @property
    def _needs_heads(self) -> bool:
        return self._architecture.permutes_rotary or self._architecture.regroups_qkv

    @property
    def pairs_by_content(self) -> bool:
        return not self.conversion.is_known

    def pair_parts(self, matching: Matching) -> list[Pair]:
        conversion = self.conversion
        if not conversion.is_known:
            return []
        pairs = gguf_parts.pair_parts(conversion, matching, self._architecture)
        in_source, in_target = conversion.ordered(*matching.free)
        anatomy = conversion.source.anatomy
        unknown = [
            anatomy.tensors[index].name
            for index in in_source
            if not is_converted(name := anatomy.tensors[index].name)
            and not self._is_left_out(name, anatomy.group_of(index).role)
        ]
        if unknown and in_target:
            conversion.give_up(f"tfdebug does not know llama.cpp's name for {listed(unknown, most=1)}")
        return pairs

    def apply_conventions(self, pairs: Sequence[Pair]) -> None:
        conversion = self.conversion
        if not conversion.is_known:
            return
        head_size = self._head_size()
        for pair in pairs:
            source, target = conversion.ordered(pair.a, pair.b)
            if source and not target and self._is_left_out(source.name, pair.group.role):
                pair.convention = conventions.LEFT_OUT
            elif source and target and (found := self._convention_of(pair, source, target, head_size)):
                conversion.apply(pair, *found)

    def _convention_of(
        self, pair: Pair, source: Tensor, target: Tensor, head_size: int
    ) -> tuple[Convention, Tensor] | None:
        """Returns the convention for a tensor of the source, and the tensor with it applied."""
        if source.unreadable or not source.count or not source.shape:
            return None
        architecture, rows = self._architecture, source.shape[0]
        name = llama_cpp.split_transformers_name(canonical_name(source.name))
        if architecture.permutes_rotary and name.module in ("self_attn.q_proj", "self_attn.k_proj"):
            fits = head_size > 0 and head_size % 2 == 0 and rows % head_size == 0
            return (conventions.ROTARY, conventions.rotary_permuted(source, head_size)) if fits else None
        if architecture.regroups_qkv and name.module.endswith("query_key_value") and rows % (3 * self._heads) == 0:
            return conventions.REGROUPED, conventions.qkv_regrouped(source, self._heads)
        if architecture.adds_one_to_norms and name.module.endswith("norm") and name.leaf == "weight":
            return conventions.PLUS_ONE, conventions.plus_one(source)
        if architecture.transposes_linear and name.block and len(source.shape) == 2:
            return conventions.TRANSPOSED, views.transposed(source)
        is_shorter = len(target.shape) == 2 and target.shape[1:] == source.shape[1:] and target.shape[0] < rows
        if architecture.cuts_vocabulary and pair.group.role in (Role.EMBEDDING, Role.HEAD) and is_shorter:
            return conventions.CUT, views.window(source, target.shape)
        return None

    def _head_size(self) -> int:
        """Returns the rows of one head, which are the same for queries and keys; 0 if there are no queries."""
        queries = (t for t in self.conversion.source.anatomy.tensors if t.name.endswith("self_attn.q_proj.weight"))
        rows = next((tensor.shape[0] for tensor in queries if tensor.shape and is_converted(tensor.name)), 0)
        stated = self._config.of_text_model("head_dim")
        return rows // self._heads if rows and self._heads else stated if type(stated) is int else 0

    def _is_left_out(self, name: str, role: Role) -> bool:
        pattern = self._architecture.leaves_out
        if _OTHER_MODALITY.search(name) or (pattern and re.fullmatch(pattern, name)):
            return True
        return role not in LEARNED | {Role.QUANTIZED, Role.SCALE} and not is_converted(name)


def is_converted(source_name: str) -> bool:
    """Whether a tensor of the source is one that GGUF is known to need."""
    name = llama_cpp.split_transformers_name(canonical_name(source_name))
    return llama_cpp.is_transformers_module(name) or gguf_parts.is_expert(name)


def has_a_source(target_name: str) -> bool:
    """Whether a tensor of a GGUF file is one that is known to be made from the source's."""
    name = llama_cpp.split_gguf_name(target_name)
    return name is not None and (llama_cpp.is_gguf_module(name) or name.module.endswith("_exps"))
