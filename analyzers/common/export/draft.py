"""The folder that is to be written, as descriptors. Options and fixes edit it before any byte is written."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from msgspec import structs

from tfdebug.analyzers.common.export.report import Action, Change
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.checkpoints.configs import is_in_torch_layout
from tfdebug.loaders.checkpoints.load import finish_loading
from tfdebug.loaders.checkpoints.portable_files import PortableFiles
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component, Defect
from tfdebug.loaders.tensors.tensor import Tensor

_QUANTIZERS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json", "quantization_config.json")


class Draft:
    """A model's stored tensors, its configs and its side files, with a list of what has been changed."""

    def __init__(self, source: Checkpoint, label: str, side_files: PortableFiles) -> None:
        self.source, self.label, self.side_files = source, label, side_files
        self.tensors = {tensor.name: tensor for tensor in source.tensors}
        self.components = [
            structs.replace(each, config=deepcopy(each.config), follows_config=is_in_torch_layout(source))
            for each in source.components or [Component()]
        ]
        self.edited_configs = {each.prefix for each in self.components if each.config and not source.files}
        """The prefixes of the components whose config differs from its file or, as a live model's, has none."""
        self.defects, self.shadowed = list(source.defects), list(source.shadowed)
        """The source's faults that no fix has dealt with yet."""
        self.left_out: set[str] = set()
        """The names that the options exclude."""
        self.changes: list[Change] = []

    def decoded(self, *, headers_only: bool = True) -> Checkpoint:
        """Returns the draft as a loader would find it once written, with quantized weights decoded."""
        stored = Checkpoint(
            tensors=list(self.tensors.values()),
            shadowed=[copy for copy in self.shadowed if copy.name in self.tensors],
            files=self.source.files,
            defects=list(self.defects),
            metadata=self.source.metadata,
            components=[structs.replace(each) for each in self.components],
        )
        return finish_loading(stored, self.label, headers_only=headers_only)

    def note(self, action: Action, message: str, tensors: Iterable[str] = (), rule: str | None = None) -> None:
        change = Change(action=action, message=valid_text(message), rule=rule, tensors=list(map(valid_text, tensors)))
        if change not in self.changes:
            self.changes.append(change)

    def settle(self, defect: Defect | None, names: Sequence[str]) -> bool:
        """Forgets a defect, and the second copies of these names. Returns whether there were any."""
        before = len(self.defects) + len(self.shadowed)
        self.defects = [each for each in self.defects if each != defect]
        settled = set(names)
        self.shadowed = [copy for copy in self.shadowed if copy.name not in settled]
        return len(self.defects) + len(self.shadowed) < before

    def rename(self, names: Mapping[str, str]) -> None:
        """Renames stored tensors. Raises if two would collide, or one would leave its pipeline's component."""
        renamed = {old: names.get(old, old) for old in self.tensors}
        if clash := next((name for name, count in Counter(renamed.values()).items() if count > 1), None):
            first, second, *_ = (old for old, new in renamed.items() if new == clash)
            raise TfdebugError(f"{self.label}: {first} and {second} would both be named {clash}")
        for old, new in renamed.items():
            if old != new and not (new.startswith(prefix := self.component_of(old).prefix) and new != prefix):
                raise TfdebugError(f"{self.label}: {old} would be named {new!r}, which is no name in its component")
        self.tensors = {renamed[old]: structs.replace(each, name=renamed[old]) for old, each in self.tensors.items()}
        self.shadowed = [structs.replace(copy, name=names.get(copy.name, copy.name)) for copy in self.shadowed]
        self.defects = [
            structs.replace(each, tensors=tuple(names.get(name, name) for name in each.tensors))
            for each in self.defects
        ]

    def component_of(self, name: str) -> Component:
        return next((each for each in self.components if name.startswith(each.prefix)), self.components[0])

    def edit_config(self, prefix: str, values: Mapping[str, object]) -> list[str]:
        """Sets or, for None, deletes dotted keys. Returns a phrase for each that changed."""
        component = next(each for each in self.components if each.prefix == prefix)
        phrases = []
        for key, value in values.items():
            *sections, leaf = key.split(".")
            section: dict[str, Any] = component.config
            for name in sections:
                section = section[name]
            if value is None and section.pop(leaf, None) is not None:
                phrases.append(f"deleted {key}")
                self._drop_quantizers_files(prefix)
            elif value is not None and (old := section.get(leaf)) != value:
                section[leaf] = value
                phrases.append(f"set {key} {'' if old is None else f'from {_text(old)} '}to {_text(value)}")
        if phrases:
            self.edited_configs.add(prefix)
        return phrases

    def _drop_quantizers_files(self, prefix: str) -> None:
        """Leaves behind the files from which vLLM and others would still take the model to be quantized."""
        for path in (os.path.join(prefix, name) for name in _QUANTIZERS_FILES):
            if self.side_files.copied.pop(path, None):
                self.side_files.left_behind.append(path)


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def stored_parts(stored: Mapping[str, Tensor], decoded: Checkpoint) -> dict[str, list[str]]:
    """Returns, for each tensor of `decoded`, the names in `stored` that hold it: its own, or its codes and scales."""
    owners = {tensor.name: tensor.name for tensor in decoded.tensors}
    for tensor in decoded.tensors:
        if tensor.quantization:  # its parts are named after it, as `w_scales` is, or after its module
            owners.setdefault(tensor.name.removesuffix(".weight"), tensor.name)
    parts: dict[str, list[str]] = {tensor.name: [] for tensor in decoded.tensors}
    for name in stored:
        stem = name
        while stem and stem not in owners:
            stem = stem[: max(stem.rfind("."), stem.rfind("_"), 0)]
        if stem:
            parts[owners[stem]].append(name)
    return parts
