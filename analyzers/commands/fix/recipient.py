"""A draft as the receiver of a donor's tensors: how the two spell their names, and what belongs in each place."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property

import numpy as np
from msgspec import structs

from tfdebug.analyzers.common.export.draft import Draft, stored_parts
from tfdebug.analyzers.compute.measure.equality import share_storage
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.matching import canonical_saved_name
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_NUMBER = re.compile(r"(?<![^./])[0-9]+(?![^./])")
_FIRST_WORD = re.compile(r"[^./]*[./]")
_MAX_PREFIXES = 8
_COMPARED_VALUES = 2**16


class Recipient:
    """A draft, as one round of restoring sees it. The donor's names are canonical."""

    def __init__(self, draft: Draft, donors_names: Collection[str]) -> None:
        self.draft, decoded = draft, draft.decoded()
        self.tensors = {tensor.name: tensor for tensor in decoded.tensors}
        self.faulty: set[str] = set()
        """The names that this round is to restore."""
        self.casts: dict[str, str] = {}
        """The dtype to which each restored tensor was cast."""
        self.twins: dict[str, str] = {}
        """For each tensor that was taken from the one that it is tied to, that one's name."""
        self._anatomy = Anatomy(decoded.tensors, decoded.components)
        self._parts = stored_parts(draft.tensors, decoded)
        self._by_pattern = {_NUMBER.sub("*", name): tensor for name, tensor in self.tensors.items()}
        self._excluded = set(map(canonical_saved_name, draft.left_out))
        self._names, self._donors_names = set(map(canonical_saved_name, self.tensors)), donors_names
        # A class with a head puts `model.` before the names of its base, and a pipeline puts `unet/`.
        pairs = [("", ""), *((word, "") for word in _first_words(self._names))]
        pairs += (("", word) for word in _first_words(donors_names))
        self._own_prefix, self._donors_prefix = max(pairs, key=lambda pair: self._shared_count(*pair))

    def _shared_count(self, own: str, theirs: str) -> int:
        return sum(theirs + name.removeprefix(own) in self._donors_names for name in self._names)

    def donors_name(self, name: str) -> str:
        return self._donors_prefix + canonical_saved_name(name).removeprefix(self._own_prefix)

    @property
    def is_mostly_shared(self) -> bool:
        """Whether the donor has most of the model's names, and so may stand for a file whose contents are unknown."""
        return 2 * self._shared_count(self._own_prefix, self._donors_prefix) > len(self._names)

    @cached_property
    def absent_names(self) -> list[str]:
        """The donor's tensors that the model lacks, spelt as the model would."""
        first = next(iter(self.tensors), "")
        wrapper = first.removesuffix(plain) if first.endswith(plain := canonical_saved_name(first)) else ""
        held = set(map(self.donors_name, self.tensors))
        absent = (name for name in self._donors_names if name.startswith(self._donors_prefix) and name not in held)
        return [wrapper + self._own_prefix + name.removeprefix(self._donors_prefix) for name in absent]

    @property
    def components_of_unknown_architecture(self) -> list[Component]:
        return [each for each in self._anatomy.components if not isinstance(self._anatomy.fit_of(each), Fit)]

    def is_excluded(self, name: str) -> bool:
        return canonical_saved_name(name) in self._excluded

    def is_readable(self, name: str) -> bool:
        return name in self.draft.tensors and not self.draft.tensors[name].unreadable

    def is_packed(self, tensor: Tensor) -> bool:
        """Whether a weight will be written as codes and scales."""
        return len(self._parts[tensor.name]) > 1 or tensor.name not in self.draft.tensors

    def example_of(self, name: str) -> Tensor | None:
        """Returns the tensor that shows how this one is stored: itself, the same in another block, or the largest."""
        return self.tensors.get(name) or self._by_pattern.get(_NUMBER.sub("*", name)) or self._largest

    @cached_property
    def _largest(self) -> Tensor | None:
        plain = (each for each in self.tensors.values() if each.dtype.kind == "float" and not each.quantization)
        return max(plain, key=lambda tensor: tensor.count, default=None)

    def sound_twin(self, name: str, reader: Reader) -> Tensor | None:
        """Returns a sound tensor that the config ties to this one, unless what is left of this one says otherwise."""
        if (index := self._anatomy.index_of.get(name)) is None:
            return None
        own, fit = self.tensors[name], self._anatomy.fit_of(self._anatomy.group_of(index).component)
        tied = next((each for each in fit.tied_sets if index in each), []) if isinstance(fit, Fit) else []
        for twin in (self._anatomy.tensors[each] for each in tied):
            if twin.name in self.faulty or twin.unreadable or twin.quantization:
                continue
            if own.unreadable or own.count <= 1:
                return twin
            if own.shape == twin.shape:
                a, b = (reader.values(each, 0, min(each.count, _COMPARED_VALUES)) for each in (own, twin))
                if np.mean((a == b) | (a == 0) | ~np.isfinite(a)) > 0.5:
                    return twin
        return None

    def replace(self, name: str, parts: dict[str, Tensor]) -> None:
        """Puts stored tensors in the place of a weight, and of every other name for the same bytes."""
        tensors = self.draft.tensors
        if (old := tensors.get(name)) and old.count and name in parts:
            parts = parts | {other: parts[name] for other, each in tensors.items() if share_storage(old, each)}
        for stale in set(self._parts.get(name, ())) - parts.keys():
            tensors.pop(stale, None)
        tensors |= {part: structs.replace(tensor, name=part) for part, tensor in parts.items()}


def _first_words(names: Collection[str]) -> list[str]:
    words = Counter(found[0] for name in sorted(names) if (found := _FIRST_WORD.match(name)))
    return [word for word, _ in words.most_common(_MAX_PREFIXES)]
