"""Finds the settings that both sides have, and gathers their changes."""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec import structs

from tfdebug.analyzers.commands.compare.pairs import ComparedModel, Conversion, Settings
from tfdebug.analyzers.commands.compare.report import SettingChange
from tfdebug.analyzers.commands.compare.settings.configs import config_changes, generation_changes
from tfdebug.analyzers.commands.compare.settings.gguf import metadata_changes
from tfdebug.analyzers.commands.compare.settings.pipelines import index_changes, scheduler_changes
from tfdebug.analyzers.commands.compare.settings.tokenizers import tokenizer_changes
from tfdebug.loaders.checkpoints.pipeline_parts import SCHEDULER_CONFIG, TOKENIZER_CONFIG, read_pipeline
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.tensors.checkpoint import Component


def compare_settings(a: ComparedModel, b: ComparedModel, conversion: Conversion | None) -> Settings:
    """Compares the side files of each component and the other parts of two pipelines, or two GGUF files' metadata.

    A GGUF file against another format is a conversion, whose metadata `conversion.metadata` checks.
    """
    result = Settings(list(conversion.notes) if conversion else [])

    def gather(find: Callable[[], Iterable[SettingChange]], unread: list[str], prefix: str = "") -> None:
        try:
            found = list(find())
        except (DamagedFileError, TfdebugError) as error:
            unread.append(str(error))
        except RecursionError:
            unread.append("a value is nested too deeply")
        else:
            result.changes += [_within(prefix, change) for change in found]

    def gather_pipelines() -> Iterable[SettingChange]:
        if not (first := read_pipeline(a.checkpoint)) or not (second := read_pipeline(b.checkpoint)):
            return ()
        for name, own in first.parts.items():
            other = second.parts.get(name)
            if other is None or own.is_absent or other.is_absent:
                continue
            if own.config_name == other.config_name == SCHEDULER_CONFIG:
                gather(partial(scheduler_changes, own, other), result.unread_configs, f"{name}/")
            elif own.config_name == other.config_name == TOKENIZER_CONFIG:
                folders = Component(folder=own.folder), Component(folder=other.folder)
                gather(partial(tokenizer_changes, *folders), result.unread_tokenizers, f"{name}/")
        return index_changes(first, second)

    if a.is_in("gguf") and b.is_in("gguf"):
        gather(lambda: metadata_changes(a.gguf_metadata(), b.gguf_metadata()), result.unread_configs)
        result.unread_tokenizers += result.unread_configs
    elif not a.is_in("gguf") and not b.is_in("gguf"):
        for first, second in _paired_components(a, b):
            for find, unread in (
                (config_changes, result.unread_configs),
                (generation_changes, result.unread_configs),
                (tokenizer_changes, result.unread_tokenizers),
            ):
                gather(partial(find, first, second), unread, first.prefix)
        gather(gather_pipelines, result.unread_configs)
    return result


def _paired_components(a: ComparedModel, b: ComparedModel) -> list[tuple[Component, Component]]:
    theirs = {component.prefix: component for component in b.anatomy.components}
    return [(own, theirs[own.prefix]) for own in a.anatomy.components if own.prefix in theirs]


def _within(prefix: str, change: SettingChange) -> SettingChange:
    """Names the component of a pipeline in a change."""
    return (
        structs.replace(change, key=prefix + change.key, message=f"in {prefix}, {change.message}") if prefix else change
    )
