"""The rule on what transformers, diffusers or PEFT made of the checkpoint."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tfdebug.analyzers.commands.inspect.fitness import InspectedModel
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.analyzers.model.renames import Rename, guess_renames
from tfdebug.analyzers.model.roles import (
    Role,
    is_shaped_like_a_mask,
    leaf_of,
    names_a_task_head,
    names_an_optional_part,
    role_from_header,
    sibling,
)
from tfdebug.loaders.formats.quantized.config import quantization_config
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.tensor import Shape, Tensor

if TYPE_CHECKING:
    from tfdebug.analyzers.commands.inspect.load_attempts import LoadAttempt

_UNLEARNED = (Role.INDEX, Role.MASK, Role.CONSTANT)
_PRETRAINING_HEAD = re.compile(
    r"(^|\.)(cls|lm_head|mlm\w*|\w*predictions|vocab_\w+|quantizer|project_(q|hid)|mtp\w*|generator_lm_head)\."
)
_READS_THE_POOLER = re.compile(r"For(SequenceClassification|MultipleChoice)$")
_IS_FOR_PRETRAINING = re.compile(r"For(MaskedLM|PreTraining|MaskedImageModeling)$")
_SIZE_KEY = re.compile(r"(_size|dim|channels|embd|_embeddings|_experts|_rank)$|^d_|^r$")
_BLOCK = re.compile(r".*?layers\.[0-9]+\.")


@rule("error", "warning", "info")
def will_not_load(model: InspectedModel) -> Iterator[Hit | Skip]:
    """With `--load`: the model's own library refuses it, leaves weights random, or drops stored ones.

    transformers, diffusers or PEFT builds the model on the meta device and is given the stored names and shapes. The
    class is the one that the Auto classes choose from `model_type`. A quantized model is given the shapes that its
    weights decode to. `--include`, `--exclude` and `--key` have no effect on this check.

    Each cause is one finding, named in `evidence.cause`: tensors that are `renamed`, `missing`, `unexpected` or
    `mismatched` in shape; parts such as experts that cannot be joined (`unconverted`); an error from the library
    (`refused`); or a `model_type` that contradicts `architectures` (`other class`). Findings use the library's names
    for the tensors, which can differ from the file's.

    Working models often lack a pooler, a mask embedding, a pre-training head or a computed buffer, so those are only a
    note (`optional`). An unused task head is a warning, and so is a missing pooler that a classifier needs.

    Some models cannot be checked, which makes the report incomplete: weights that are not safetensors, a class that is
    not installed, a model that needs its repository's own code, and an adapter that is not PEFT's or has no `--base`.
    If the library crashes or takes over 5 minutes, the exit code is 2.

    Remedy: apply the rename, or save again with the config that the weights were trained with.
    """
    for attempt in model.fitness.attempts:
        outcome = attempt.outcome
        if outcome.not_checked:
            yield Skip(outcome.not_checked)
            continue
        hits = list(_refusal(attempt) if outcome.refusal else _faults(attempt))
        yield from [_other_class(attempt, hits)] if outcome.saved_as else hits
        if quantization_config(attempt.component):
            yield Skip("its quantizer; the weights were offered in the shapes that they decode to")
        if attempt.has_own_code:
            yield Skip("the repository's own code; the library's class was used")


def _hit(attempt: "LoadAttempt", cause: str, names: Sequence[str], message: str, advice: str, **more: Any) -> Hit:
    """Builds a hit on tensors that are named as the library does. `more` is its severity or further evidence."""
    outcome, prefix = attempt.outcome, attempt.component.prefix
    stored = [attempt.tensors[name] for name in names if name in attempt.tensors] or list(attempt.tensors.values())[:1]
    return Hit(
        message=f"In {prefix}, {message}" if prefix else message,
        advice=advice,
        tensors=[prefix + name for name in names],
        files=list(dict.fromkeys(tensor.path for tensor in stored)),
        severity=more.pop("severity", None),
        evidence={"cause": cause, "loader": outcome.loader, "class": outcome.class_name, **more},
    )


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names):,} tensors, such as {names[0]}"


def _refusal(attempt: "LoadAttempt") -> Iterator[Hit]:
    outcome = attempt.outcome
    if names := outcome.unconverted:
        message = f"{outcome.loader} cannot join {counted(len(names), 'weight')} from their parts, such as {names[0]}."
        yield _hit(
            attempt, "unconverted", names, message, "Look for an expert or a part that is missing or has another shape."
        )
    else:
        advice = "Correct the cause of that error, or deploy with the version of the library that saved the model."
        yield _hit(attempt, "refused", [], f"{outcome.loader} refuses to load the model: {outcome.refusal}.", advice)


def _other_class(attempt: "LoadAttempt", effects: list[Hit]) -> Hit:
    """Builds the one hit on a `model_type` that contradicts `architectures`, with the first error that follows."""
    outcome = attempt.outcome
    error = next((each for each in effects if each.severity in (None, "error")), None)
    return _hit(
        attempt,
        "other class",
        [],
        f"The config's model_type, {attempt.component.config.get('model_type')}, makes the Auto classes build "
        f"{outcome.class_name}, but the model was saved from {outcome.saved_as}. "
        + (error.message if error else "The tensors fit, but that class may compute something else."),
        "Correct model_type or architectures, whichever is wrong.",
        severity="error" if error else "warning",
    )


def _faults(attempt: "LoadAttempt") -> Iterator[Hit]:
    outcome = attempt.outcome
    stored = {name: attempt.tensors[name].shape if name in attempt.tensors else None for name in outcome.unexpected}
    renames = [each for each in guess_renames(stored, outcome.missing) if not _is_chance(attempt, each)]
    renamed = {old: new for each in renames for old, new in each.names.items()}
    missing = sorted(outcome.missing.keys() - set(renamed.values()), key=natural_key)
    spare = sorted(stored.keys() - renamed.keys(), key=natural_key)
    harmless = dict.fromkeys(
        [n for n in missing if _may_be_missing(attempt, n)] + [n for n in spare if _may_be_spare(attempt, n)]
    ) | dict.fromkeys(_spare_gptq_biases(attempt, spare))
    if renames:
        yield _renamed(attempt, renames)
    if mismatched := [name for name in sorted(outcome.mismatched, key=natural_key) if not _is_own_head(attempt, name)]:
        yield _mismatched(attempt, mismatched)
    if missing := [name for name in missing if name not in harmless]:
        yield _missing(attempt, missing)
    if spare := [name for name in spare if name not in harmless]:
        yield _spare(attempt, spare)
    if harmless:
        yield _hit(
            attempt,
            "optional",
            list(harmless),
            f"{outcome.class_name} and the files differ in {counted(len(harmless), 'tensor')} that working models "
            "often lack.",
            "This matters only if you use that part: the library drops extra tensors and initialises missing ones.",
            severity="info",
        )


def _is_chance(attempt: "LoadAttempt", rename: Rename) -> bool:
    """Whether a rename would only pair what a working model may lack or carry with whatever has its shape."""
    return all(
        names_an_optional_part(old) or names_an_optional_part(new) or _is_unlearned(new, attempt.outcome.missing[new])
        for old, new in rename.names.items()
    )


def _is_unlearned(name: str, shape: Shape, stored: Tensor | None = None) -> bool:
    tensor = stored or Tensor(name, DTYPES["float32"], shape, (), "")
    return role_from_header(name, tensor) in _UNLEARNED or is_shaped_like_a_mask(tensor)


def _may_be_missing(attempt: "LoadAttempt", name: str) -> bool:
    outcome = attempt.outcome
    if names_an_optional_part(name):
        return not _READS_THE_POOLER.search(outcome.class_name) or "pooler" not in name
    if name in outcome.missing_head and outcome.is_saved_as_base:  # and so meant to be loaded without a head
        return attempt.component.is_embedder or _is_in_pretraining_head(attempt, name)
    return name in outcome.missing_buffers and _is_unlearned(name, outcome.missing[name])


def _is_in_pretraining_head(attempt: "LoadAttempt", name: str) -> bool:
    """Whether this is in a pre-training head that is wholly missing."""
    return name in attempt.outcome.missing_head and bool(_IS_FOR_PRETRAINING.search(attempt.outcome.class_name))


def _spare_gptq_biases(attempt: "LoadAttempt", spare: list[str]) -> list[str]:
    """Returns the biases that old AutoGPTQ gave to layers that have none. Loaders skip them."""
    weights = {name: attempt.tensors.get(sibling(name, "weight")) for name in spare if leaf_of(name) == "bias"}
    biases = [name for name, weight in weights.items() if weight and weight.quantization]
    return biases if biases and attempt.has_gptq_biases else []


def _may_be_spare(attempt: "LoadAttempt", name: str) -> bool:
    if attempt.component.is_adapter:
        return False
    stored = attempt.tensors.get(name)
    is_buffer = stored is not None and _is_unlearned(name, stored.shape, stored)
    is_for_pretraining = _PRETRAINING_HEAD.search(name) or _predicts_further_tokens(attempt, name)
    return bool(is_buffer or is_for_pretraining or names_an_optional_part(name))


def _predicts_further_tokens(attempt: "LoadAttempt", name: str) -> bool:
    """Whether this is in a multi-token head, whose `eh_proj` tells it from a block that the config left out."""
    block = _BLOCK.match(name)
    return block is not None and f"{block[0]}eh_proj.weight" in attempt.tensors


def _is_own_head(attempt: "LoadAttempt", name: str) -> bool:
    """Whether this is an adapter's task head, whose number of labels its user passes to the base."""
    stored, built = attempt.outcome.mismatched[name]
    is_head = attempt.component.is_adapter and names_a_task_head(name) and "lm_head" not in name
    return is_head and stored[1:] == built[1:]


def _renamed(attempt: "LoadAttempt", renames: list[Rename]) -> Hit:
    def step(rename: Rename) -> str:
        if not rename.new:
            return f"remove {rename.old + '.'!r}"
        return f"replace {rename.old!r} with {rename.new!r}" if rename.old else f"insert {rename.new + '.'!r}"

    names = [name for rename in renames for name in rename.names]
    return _hit(
        attempt,
        "renamed",
        names,
        f"{attempt.outcome.class_name} does not recognise {counted(len(names), 'name')}, and would leave those "
        f"weights random: {names[0]} should probably be {renames[0].names[names[0]]}.",
        f"In the names, {listed([step(each) for each in renames], most=4)}.",
        renames=[{"from": each.old, "to": each.new, "tensors": len(each.names)} for each in renames],
    )


def _mismatched(attempt: "LoadAttempt", names: list[str]) -> Hit:
    stored, built = attempt.outcome.mismatched[names[0]]
    sizes = {size for size, other in zip(built, stored, strict=False) if size != other}
    keys = _keys_with(attempt.component.config, sizes)
    hint = f" The expected size may come from {listed(keys)}." if keys else ""
    origin = "base and config" if attempt.component.is_adapter else "config"
    return _hit(
        attempt,
        "mismatched",
        names,
        f"{attempt.outcome.class_name} expects a different shape for {counted(len(names), 'tensor')}: {names[0]} is "
        "stored as "
        f"{list(stored)}, but the model needs {list(built)}.",
        f"Use the {origin} that these weights were trained with.{hint}",
        stored=list(stored),
        expected=list(built),
    )


def _keys_with(config: dict[str, Any], sizes: set[int]) -> list[str]:
    """Returns the keys of a config, or of its parts, that state one of these sizes."""
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    stated = ((key, size) for each in sections for key, size in each.items() if _SIZE_KEY.search(key))
    return list(dict.fromkeys(key for key, size in stated if type(size) is int and size in sizes))


def _missing(attempt: "LoadAttempt", names: list[str]) -> Hit:
    may_go_unused = all(names_an_optional_part(name) or _is_in_pretraining_head(attempt, name) for name in names)
    return _hit(
        attempt,
        "missing",
        names,
        f"{attempt.outcome.class_name} would run with untrained weights, because the checkpoint lacks {_some(names)}.",
        "Save the whole model again, or correct the config if it declares parts that were never trained.",
        severity="warning" if may_go_unused else "error",
    )


def _spare(attempt: "LoadAttempt", names: list[str]) -> Hit:
    is_a_head = not attempt.component.is_adapter and all(
        names_a_task_head(re.sub(r"\.[0-9]+\.", ".*.", n, count=1)) for n in names
    )
    return _hit(
        attempt,
        "unexpected",
        names,
        f"{attempt.outcome.class_name} does not use {_some(names)}, and "
        f"would drop {'it' if len(names) == 1 else 'them'}.",
        "Correct the config if it names another class, or fewer blocks or parts than were trained.",
        severity="warning" if is_a_head else "error",
    )
