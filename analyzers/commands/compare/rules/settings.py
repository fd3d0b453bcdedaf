"""Rules on what lies beside the weights."""

from collections.abc import Iterator

from tfdebug.analyzers.commands.compare.pairs import Comparison, related
from tfdebug.analyzers.commands.compare.report import SettingPart
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.wording import counted

_MAX_LISTED = 4


@rule("warning", "info", needs=[related])
def config_changed(comparison: Comparison) -> Iterator[Hit | Skip]:
    """The config, the generation config or GGUF's metadata differs in a way that changes what the model does.

    The same weights give different results with another rope base, epsilon or stop token. A key that is absent counts
    as its default. Versions, paths, dtypes, training settings such as dropout, and keys that were only renamed are
    ignored. It is only a note if one side lacks a whole file or a GGUF key, if a key's default is not known, or if the
    `quantization_config` differs.

    Remedy: if the change is unintended, copy the settings from the side that is correct.
    """
    yield from map(Skip, comparison.settings.unread_configs)
    advice = (
        "The models will behave differently even with equal weights. If that is unintended, copy the correct "
        "settings over."
    )
    yield from _hits(comparison, ("config", "generation config", "GGUF metadata"), advice)


@rule("warning", "info", needs=[related])
def tokenizer_changed(comparison: Comparison) -> Iterator[Hit | Skip]:
    """The tokenizer or the chat template differs, so the same text is encoded differently.

    The tokens and their ids, the merges, the special tokens, steps such as the normalizer, and the templates are
    compared, wherever each library version stores them. It is only a note if one side lacks a whole file or a GGUF key,
    or if transformers 5 added or removed steps that it rebuilds on loading.

    Remedy: ship the tokenizer and the template that the model was trained with.
    """
    yield from map(Skip, comparison.settings.unread_tokenizers)
    advice = "Ship the tokenizer and the chat template that the model was trained with."
    yield from _hits(comparison, ("tokenizer", "chat template"), advice)


def _hits(comparison: Comparison, parts: tuple[SettingPart, ...], advice: str) -> Iterator[Hit]:
    """Yields one warning for the changes in these parts, and one note for the rest."""
    for is_note in (False, True):
        changes = [each for each in comparison.settings.changes if each.part in parts and each.is_note == is_note]
        if not changes:
            continue
        sentences = []
        for part in parts:
            if messages := [change.message for change in changes if change.part == part]:
                more = [f"and {counted(len(messages) - _MAX_LISTED, 'more change')}"] * (len(messages) > _MAX_LISTED)
                sentences.append(f"{part[0].upper()}{part[1:]}: {'; '.join(messages[:_MAX_LISTED] + more)}.")
        yield Hit(
            message=" ".join(sentences),
            advice="This may be harmless. Check it if B is meant to replace A." if is_note else advice,
            severity="info" if is_note else "warning",
            evidence={"keys": [change.key for change in changes]},
        )
