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

    The same weights give other results with another rope base, epsilon or stop token. Versions, paths, dtypes, settings
    for training, respellings and defaults that are written out are ignored. A file or a GGUF key that only one side
    has is a note, as is a key whose default is not known.

    Remedy: if the change was not meant, copy the settings from the side that is right.
    """
    yield from map(Skip, comparison.settings.unread_configs)
    advice = "Even equal weights will behave differently. If that was not meant, copy the settings that are right."
    yield from _hits(comparison, ("config", "generation config", "GGUF metadata"), advice)


@rule("warning", "info", needs=[related])
def tokenizer_changed(comparison: Comparison) -> Iterator[Hit | Skip]:
    """The tokenizer or the chat template differs, so the same text becomes other ids.

    It compares the tokens and their ids, the merges, the named tokens, the steps around the vocabulary and the
    templates, wherever each library version keeps them. A file or a GGUF key that only one side has is a note.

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
            advice="The files do not show whether this matters. Check it, if B is to replace A." if is_note else advice,
            severity="info" if is_note else "warning",
            evidence={"keys": [change.key for change in changes]},
        )
