"""Compares two folders' tokenizers and chat templates."""

from collections.abc import Iterator

from msgspec import structs

from tfdebug.analyzers.commands.compare.report import SettingChange
from tfdebug.analyzers.commands.compare.settings.changes import (
    changed,
    described,
    list_change,
    one_sided,
    token_changes,
)
from tfdebug.analyzers.core.wording import listed
from tfdebug.loaders.checkpoints.tokenizer_files import DEFAULT_TEMPLATE, TokenizerDefinition, TokenizerFiles
from tfdebug.loaders.tensors.checkpoint import Component

_USUAL_SIDE = "right"
"""The side on which texts are padded and cut, unless a config says otherwise."""
_SCORE_TOLERANCE = 1e-4
"""Scores are logarithms of about −10, which writers round to float32 or not."""


def tokenizer_changes(a: Component, b: Component) -> Iterator[SettingChange]:
    """Yields what differs between the tokenizers beside two models. Equal vocabularies are not parsed."""
    first, second = TokenizerFiles(a.folder), TokenizerFiles(b.folder)
    if bool(first.names) != bool(second.names):
        yield one_sided("tokenizer", "a tokenizer", bool(first.names))
        return
    if first.has_vocabulary != second.has_vocabulary:
        yield one_sided("tokenizer", "a vocabulary", first.has_vocabulary)
    if not first.has_same_vocabulary(second):
        old, new = first.definition(), second.definition()
        yield from _vocabulary_changes(old, new, is_resaved=first.writer != second.writer)
        yield from _pipeline_changes(old, new, is_rebuilt=(first.writer == 5) != (second.writer == 5))
    yield from _option_changes(first, second)
    yield from _template_changes(first, second)


def _vocabulary_changes(a: TokenizerDefinition, b: TokenizerDefinition, is_resaved: bool) -> Iterator[SettingChange]:
    if a.sentencepiece and b.sentencepiece and a.sentencepiece != b.sentencepiece:
        yield described("tokenizer", "vocabulary", "the SentencePiece models differ")
    elif (a.sentencepiece and b.tokens) or (b.sentencepiece and a.tokens):
        yield one_sided("tokenizer", "a vocabulary that tfdebug reads", bool(a.tokens))
    if a.tokens and b.tokens:
        yield from token_changes(a.tokens, b.tokens)
    if a.merges and b.merges:
        yield from list_change("tokenizer", "merges", a.merges, b.merges)
    if a.tokens == b.tokens and any(abs(x - y) > _SCORE_TOLERANCE for x, y in zip(a.scores, b.scores, strict=False)):
        yield from list_change("tokenizer", "scores", a.scores, b.scores)
    if tokens := [token for token, flags in a.flags.items() if b.flags.get(token, flags) != flags]:
        # A tokenizer's class decides whether its mask token takes the space before it.
        is_note = is_resaved and all({*a.flags[token]} ^ {*b.flags[token]} == {"lstrip"} for token in tokens)
        key = f"the handling of {listed(tokens)}"
        yield changed("tokenizer", key, a.flags[tokens[0]], b.flags[tokens[0]], is_note=is_note)


def _option_changes(a: TokenizerFiles, b: TokenizerFiles) -> Iterator[SettingChange]:
    """Yields the named tokens and options that differ.

    A config that is saved again gains its class's defaults. So one that only one side states counts only if one
    generation of transformers wrote both, and then as a note unless it names a token.
    """
    first, second = a.options(), b.options()
    has_one_writer = a.writer is not None and a.writer == b.writer
    for key in dict.fromkeys([*first, *second]):
        old, new = first.get(key), second.get(key)
        names_a_token = key.endswith("_token") and not key.startswith("add_")
        if key in first and key in second and (names_a_token or None not in (old, new)):
            if old != new:
                yield changed("tokenizer", key, old, new)
        elif has_one_writer and (old or new) and (old or new) != _USUAL_SIDE:
            yield changed("tokenizer", key, old, new, is_note=not names_a_token)


def _pipeline_changes(a: TokenizerDefinition, b: TokenizerDefinition, is_rebuilt: bool) -> Iterator[SettingChange]:
    """Yields the changes in what tokenizer.json does around its vocabulary.

    `is_rebuilt` says that just one side was saved by transformers 5, which writes the steps of the tokenizer's class.
    """
    if not (a.steps and b.steps):
        return
    yield from (changed("tokenizer", key, old, b.model[key]) for key, old in a.model.items() if old != b.model[key])
    if a.framing != b.framing:
        yield changed("tokenizer", "post_processor", a.framing, b.framing)
    for part, steps in a.steps.items():
        old, new = ([str(step.get("type")) for step in side] for side in (steps, b.steps[part]))
        if old == new:
            for x, y in zip(steps, b.steps[part], strict=True):
                keys = [key for key in {**x, **y} if x.get(key) != y.get(key)]
                yield from (changed("tokenizer", f"{part}.{key}", x.get(key), y.get(key)) for key in keys)
        elif not is_rebuilt:
            yield changed("tokenizer", part, old, new)
        else:
            change = changed("tokenizer", part, old, new, is_note=True)
            why = "transformers 5 rebuilds these steps on loading, but other readers of tokenizer.json do not"
            yield structs.replace(change, message=f"{change.message} ({why})")


def _template_changes(a: TokenizerFiles, b: TokenizerFiles) -> Iterator[SettingChange]:
    first, second = a.templates(), b.templates()
    for name in dict.fromkeys([*first, *second]):
        key = "chat_template" if name == DEFAULT_TEMPLATE else f"chat_template.{name}"
        if name not in first or name not in second:
            holder = a if name in first else b
            is_in_a_file = holder.has_template_file or not (a.has_config and b.has_config)
            yield one_sided("chat template", key, name in first, is_note=is_in_a_file)
        elif first[name] != second[name]:
            yield changed("chat template", key, first[name], second[name])
