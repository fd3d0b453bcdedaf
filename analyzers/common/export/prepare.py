"""Opens a source as a draft, and makes the changes that the options and the format call for."""

import os
import re
from collections.abc import Iterator, Sequence

from tfdebug.analyzers.common.export.draft import Draft, stored_parts
from tfdebug.analyzers.common.export.options import WriteOptions
from tfdebug.analyzers.compute.casting import cast
from tfdebug.analyzers.compute.measure.equality import same_values
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.architectures.table import flat_config
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.matching import parse_renames
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.checkpoints.configs import is_in_torch_layout
from tfdebug.loaders.checkpoints.load import load_stored, reject_optimizer_state
from tfdebug.loaders.checkpoints.portable_files import attach_trainers_config, find_portable_files
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats import gguf
from tfdebug.loaders.formats.quantized.config import may_be_quantized, quantization_keys
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.nested import top_keys
from tfdebug.loaders.tensors.views import transposed
from tfdebug.loaders.types import Weights, label_of

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_WEIGHT = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")


def load_whole(source: Weights, variant: str | None = None, key: str | None = None) -> Checkpoint:
    """Describes a model's stored tensors, and raises if the source is only a part of one."""
    checkpoint, label = load_stored(source, variant, key), label_of(source)
    if checkpoint.part_of is not None:
        raise TfdebugError(f"{label}: is one shard; give the folder {checkpoint.part_of}")
    if checkpoint.is_partition:
        raise TfdebugError(f"{label}: is one rank's part of a model; give the folder that holds all ranks")
    if checkpoint.is_empty:
        raise TfdebugError(f"{label}: holds no tensors")
    reject_optimizer_state(checkpoint, label, "a model")
    if isinstance(source, str):
        attach_trainers_config(checkpoint, source)
    return checkpoint


def open_draft(options: WriteOptions) -> Draft:
    """Returns the source's model, decoded, selected and renamed as the options say."""
    source = load_whole(options.source, options.variant, options.key)
    draft = Draft(source, options.labels[0], find_portable_files(source))
    if source.other_tensors:
        keys = top_keys(Checkpoint(other_tensors=source.other_tensors))
        message = f"Left out {counted(len(source.other_tensors), 'tensor')} beside the model, under {listed(keys)}."
        draft.note("left out", message + (" --key takes another copy." if source.other_weights else ""))
    if options.dequantize:
        _dequantize(draft)
    _select(draft, options)
    if packed := next((each for each in draft.tensors.values() if each.quantization and not options.dequantize), None):
        raise TfdebugError(
            f"{draft.label}: {packed.name} is stored as {packed.encoding}, which safetensors lacks; "
            "--dequantize decodes it"
        )
    for rename in options.rename:
        _rename(draft, rename)
    _note_foreign_layout(draft)
    return draft


def _note_foreign_layout(draft: Draft) -> None:
    """Says so if the tensors stay as another runtime arranged them, since transformers would leave them random."""
    if gguf.ARCHITECTURE in draft.source.metadata:
        draft.note(
            "left out",
            "Left out the GGUF file's settings and tokenizer. The tensors keep llama.cpp's names and order of rows, "
            "so transformers cannot load them even with a config.json; its `gguf_file=` reads the GGUF file itself.",
        )
    elif not is_in_torch_layout(draft.source):
        foreign = (each for each in draft.tensors.values() if len(each.shape) > 2)  # stacked experts, convolutions
        if tensor := next(foreign, None):
            draft.note(
                "kept",
                f"Tensors such as {tensor.name} keep the names and axes that {draft.source.metadata['format']} gave "
                "them, which transformers may not load.",
            )


def _dequantize(draft: Draft) -> None:
    decoded = draft.decoded(headers_only=False)
    anatomy = Anatomy(decoded.tensors, decoded.components)
    if codes := anatomy.undecoded_codes:
        name = anatomy.tensors[codes[0]].name
        raise TfdebugError(f"{draft.label}: {name} is quantized in a way that tfdebug does not decode")
    draft.tensors, draft.defects = {tensor.name: tensor for tensor in decoded.tensors}, decoded.defects
    if weights := [tensor for tensor in decoded.tensors if tensor.quantization]:
        schemes = listed(sorted({tensor.quantization or "" for tensor in weights}))
        draft.note(
            "dequantized", f"Decoded {counted(len(weights), 'weight')} from {schemes}.", (t.name for t in weights)
        )
        for component in draft.components:
            note_config(draft, component.prefix, dict.fromkeys(quantization_keys(component)))
            if component.config.get("model_type") in _CONV1D_MODELS:
                _restore_conv1d(draft, component)


def _restore_conv1d(draft: Draft, component: Component) -> None:
    """Turns decoded weights back to GPT-2's [in, out], if the quantizer made Linear layers of its Conv1D."""
    own = (each for each in draft.tensors.values() if each.name.startswith(component.prefix) and each.quantization)
    weights = [each for each in own if _CONV1D_WEIGHT.fullmatch(each.name) and len(each.shape) == 2]
    # Only the layers that widen show it, by having more rows than columns.
    if any(each.shape[0] > each.shape[1] for each in weights if not each.name.endswith("c_proj.weight")):
        draft.tensors |= {each.name: transposed(each, (1, 0)) for each in weights}
        message = f"Transposed {counted(len(weights), 'decoded weight')}, as Conv1D layers hold them."
        draft.note("dequantized", message, (each.name for each in weights))


def note_config(draft: Draft, prefix: str, values: dict[str, object], rule: str | None = None) -> bool:
    """Edits a component's config, and lists that as a change. Returns whether anything changed."""
    if phrases := draft.edit_config(prefix, values):
        draft.note("config", f"In {os.path.join(prefix, 'config.json')}, {listed(phrases, most=6)}.", rule=rule)
    return bool(phrases)


def _select(draft: Draft, options: WriteOptions) -> None:
    names = list(draft.tensors)
    kept = {names[index] for index in globs.select(names, options.include, options.exclude)}
    if names and not kept:
        raise TfdebugError(f"{draft.label}: --include and --exclude select none of its {counted(len(names), 'tensor')}")
    if dropped := [name for name in names if name not in kept]:
        draft.tensors = {name: tensor for name, tensor in draft.tensors.items() if name in kept}
        draft.left_out.update(dropped)
        draft.note("left out", f"Left out {counted(len(dropped), 'tensor')}, such as {dropped[0]}.", dropped)


def _rename(draft: Draft, rename: str) -> None:
    renamer = parse_renames([rename])
    names = {old: new for old in draft.tensors if (new := renamer(old)) != old}
    if not names:
        raise TfdebugError(f"{draft.label}: --rename {rename!r} changes no name")
    draft.rename(names)
    old, new = next(iter(names.items()))
    draft.note("renamed", f"Renamed {counted(len(names), 'tensor')}: {old} is now {new}.", names.values())


def finish_draft(draft: Draft, options: WriteOptions, pool: Pool) -> None:
    """Makes the last changes, which no fix should see: it drops what is unreadable or tied, and casts."""
    if lost := [name for name, tensor in draft.tensors.items() if tensor.unreadable]:
        draft.tensors = {name: tensor for name, tensor in draft.tensors.items() if not tensor.unreadable}
        draft.note("left out", f"Left out {counted(len(lost), 'tensor')} that cannot be read, such as {lost[0]}.", lost)
    decoded = draft.decoded()
    anatomy = Anatomy(decoded.tensors, decoded.components)
    for component in decoded.components:
        for indices in _tied_sets(anatomy, component):
            _store_once(draft, anatomy, indices, pool)
    if options.dtype is not None:
        _cast(draft, options.dtype, set() if options.dequantize else _quantized_parts(draft, decoded, anatomy))


def _tied_sets(anatomy: Anatomy, component: Component) -> Iterator[list[int]]:
    """Yields the sets of tensors that a loader fills from one of them."""
    fit = anatomy.fit_of(component)
    if isinstance(fit, Fit) and (fit.renamed or fit.tied_sets):
        yield from () if fit.renamed else fit.tied_sets
    elif ModelConfig(component.config).ties_embeddings and not component.is_adapter:
        heads, tables = (
            [index for index in indices if anatomy.group_of(index).component is component]
            for indices in (anatomy.heads, anatomy.token_tables)
        )
        yield from ([head, table] for head in heads for table in tables)


def _store_once(draft: Draft, anatomy: Anatomy, indices: Sequence[int], pool: Pool) -> None:
    """Keeps one of a set of tied tensors, as transformers does: the embedding or, of several, the outermost."""
    left = (index for index in indices if anatomy.tensors[index].name in draft.tensors)  # sets may overlap
    plain = [index for index in left if not anatomy.tensors[index].quantization]
    if len(plain) > 1:
        first = min(plain, key=lambda index: (not anatomy.is_token_table(index), len(anatomy.tensors[index].name)))
        kept, others = anatomy.tensors[first], (anatomy.tensors[index] for index in plain if index != first)
        if copies := [each.name for each in others if same_values(kept, each, pool.workspace)]:
            for name in copies:
                del draft.tensors[name]
            draft.note("tied", f"Left out {listed(copies)}, which the loader ties to {kept.name}.", copies)


def _quantized_parts(draft: Draft, decoded: Checkpoint, anatomy: Anatomy) -> set[str]:
    """Returns the names of the codes and scales, whose dtypes are a part of their scheme."""
    if not may_be_quantized(draft.source):
        return set()
    parts = stored_parts(draft.tensors, decoded)
    plain = [t for i, t in enumerate(anatomy.tensors) if anatomy.group_of(i).role not in (Role.QUANTIZED, Role.SCALE)]
    return draft.tensors.keys() - {t.name for t in plain if not t.quantization and t.name in parts[t.name]}


def _cast(draft: Draft, target: str, kept: set[str]) -> None:
    dtype = DTYPES[target]
    floats = [each for each in draft.tensors.values() if each.dtype.kind == "float" and each.name not in kept]
    if changed := [each for each in floats if each.dtype != dtype]:
        draft.tensors |= {each.name: cast(each, dtype) for each in changed}
        origins = listed(sorted({each.dtype.name for each in changed}))
        message = f"Cast {counted(len(changed), 'tensor')} from {origins} to {target}."
        draft.note("cast", message, (each.name for each in changed))
    for component in draft.components:
        stated = (
            key
            for key, value in flat_config(component.config).items()
            if key.rpartition(".")[2] in ("dtype", "torch_dtype") and value in tuple(DTYPES) and "quant" not in key
        )
        note_config(draft, component.prefix, dict.fromkeys(stated, target))
