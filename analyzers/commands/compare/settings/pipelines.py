"""Compares what two diffusers pipelines hold beside their models: the index, schedulers and tokenizers."""

import os
from collections.abc import Iterator

from tfdebug.analyzers.commands.compare.report import SettingChange
from tfdebug.analyzers.commands.compare.settings.changes import changed, one_sided
from tfdebug.analyzers.commands.compare.settings.configs import config_changes
from tfdebug.loaders.checkpoints.pipeline_parts import SCHEDULER_CONFIG, Part, Pipeline
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.tensors.checkpoint import Component

_SCHEDULER_DEFAULTS = {"prediction_type": "epsilon"}
"""What holds for a scheduler that was saved before the key existed."""


def index_changes(a: Pipeline, b: Pipeline) -> Iterator[SettingChange]:
    """Yields the pipeline's own settings that differ, and the parts that only one side has."""
    if a.settings and b.settings:
        yield from config_changes(Component(config=a.settings), Component(config=b.settings))
    first, second = ({name for name, part in side.parts.items() if not part.is_absent} for side in (a, b))
    for name in sorted(first ^ second):
        yield one_sided("config", f"{name}/", name in first)


def scheduler_changes(a: Part, b: Part) -> Iterator[SettingChange]:
    """Yields a change of the scheduler's class, and of its settings."""
    if a.class_name != b.class_name:
        yield changed("config", "class", a.class_name, b.class_name)
    first, second = (read_json_object(os.path.join(part.folder, SCHEDULER_CONFIG)) for part in (a, b))
    yield from config_changes(*(Component(config=_SCHEDULER_DEFAULTS | config) for config in (first, second)))
