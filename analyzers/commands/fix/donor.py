"""Takes the tensors that a model has lost from another checkpoint."""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from tfdebug.analyzers.common.export.draft import Draft, stored_parts
from tfdebug.analyzers.common.export.prepare import load_whole
from tfdebug.analyzers.compute.casting import cast
from tfdebug.analyzers.compute.measure.equality import same_values, share_storage
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.fixes import Restore
from tfdebug.analyzers.core.globs import stored_name
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.analyzers.model.matching import canonical_saved_name
from tfdebug.loaders.checkpoints.portable_files import PortableFiles
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Defect
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.tensors.views import concatenated, window
from tfdebug.loaders.types import Weights, label_of

_NUMBER = re.compile(r"(?<![^./])[0-9]+(?![^./])")
_SLICE = re.compile(r"\[([0-9]+)\]")


class _UnfitError(Exception):
    """Says why the donor cannot give a tensor."""


class Donor:
    """The checkpoint that `--from` names."""

    def __init__(self, source: Weights, pool: Pool) -> None:
        self.label = label_of(source)
        self.checkpoint = load_whole(source)
        whole = Draft(self.checkpoint, self.label, PortableFiles())
        decoded = whole.decoded()
        if not decoded.tensors:
            raise TfdebugError(f"{self.label}: {self.checkpoint.defects[0].detail}")
        self._pool, self._stored = pool, whole.tensors
        self._tensors = {tensor.name: tensor for tensor in decoded.tensors}
        self._parts = stored_parts(self._stored, decoded)
        self._by_plain_name = {canonical_saved_name(name): tensor for name, tensor in self._tensors.items()}
        self.restored: set[str] = set()
        self.refusals: dict[str, str] = {}
        """For each tensor that the donor could not give, the reason."""

    def restore(self, draft: Draft, fixable: Sequence[tuple[str, Hit]]) -> bool:
        """Restores the tensors that these hits name, each at most once. Returns whether the draft changed."""
        if not fixable:
            return False
        model = _Recipient(draft)
        self._prefixes = self._differing_prefixes(model)
        by_rule: dict[str, list[str]] = defaultdict(list)
        is_settled = False
        for rule, hit in fixable:
            assert isinstance(hit.fix, Restore)
            names = [name for name in self._wanted(model, hit, hit.fix.defect) if name not in draft.left_out]
            by_rule[rule] += (name for name in names if self._try_to_give(model, name))
            if hit.fix.defect is None:
                is_settled |= draft.settle(None, [name for name in names if name in self.restored])
            elif self.restored.issuperset(names) and (names or hit.tensors):
                is_settled |= draft.settle(hit.fix.defect, names)
        for rule, names in by_rule.items():
            if names:
                message = f"Restored {counted(len(names), 'tensor')} from {self.label}: {listed(names)}."
                if dtypes := sorted({model.casts[name] for name in names if name in model.casts}):
                    message += f" The donor's values were cast to the model's {listed(dtypes)}."
                draft.note("restored", message, names, rule)
        return is_settled or any(by_rule.values())

    def _wanted(self, model: "_Recipient", hit: Hit, defect: Defect | None) -> list[str]:
        """Returns the names to restore. A damaged file that names none may have held any that the model lacks."""
        if defect is None:
            return list(hit.tensors)
        if defect.tensors:
            return [name for name in defect.tensors if name in self.restored or not model.is_readable(name)]
        own, theirs = self._prefixes
        held = {canonical_saved_name(name) for name in model.tensors if name not in self.restored}
        names = (own + plain.removeprefix(theirs) for plain in self._by_plain_name if plain.startswith(theirs))
        return [model.wrapper + name for name in names if name not in held]

    def _differing_prefixes(self, model: "_Recipient") -> tuple[str, str]:
        """Returns the first word that only one side puts before the names, as a class with a head does `model.`."""
        own, theirs = {canonical_saved_name(name) for name in model.tensors}, self._by_plain_name.keys()
        pairs = [("", "")]
        pairs += [(f"{word}.", "") for word in sorted({name.partition(".")[0] for name in own})[:8]]
        pairs += [("", f"{word}.") for word in sorted({name.partition(".")[0] for name in theirs})[:8]]
        return max(pairs, key=lambda pair: sum(_respelt(name, *pair) in theirs for name in own))

    def _try_to_give(self, model: "_Recipient", name: str) -> bool:
        if name in self.restored or name in self.refusals:
            return False
        try:
            self._give(model, name)
        except _UnfitError as error:
            self.refusals[name] = str(error)
            return False
        self.restored.add(name)
        return True

    def _give(self, model: "_Recipient", name: str) -> None:
        whole = stored_name(name)
        plain = _respelt(canonical_saved_name(whole), *self._prefixes)
        if (gift := self._by_plain_name.get(plain) or self._stored.get(plain)) is None:
            raise _UnfitError(f"has no {whole}")
        if gift.unreadable:
            raise _UnfitError(f"has a {whole} that cannot be read")
        own, like = model.tensors.get(whole), model.example_of(whole)
        if own and own.count > 1 and own.shape != gift.shape:
            raise _UnfitError(f"has {whole} in the shape {list(gift.shape)}, where {list(own.shape)} belongs")
        if gift.quantization != (like.quantization if like and model.is_packed(like) else None):
            raise _UnfitError(f"has {whole} in {gift.quantization or gift.dtype.name}, unlike the model")
        if gift.quantization:
            stem, own_stem = gift.name.removesuffix(".weight"), whole.removesuffix(".weight")
            parts = {own_stem + part.removeprefix(stem): self._stored[part] for part in self._parts[gift.name]}
            if len(parts) < 2:
                raise _UnfitError(f"has {whole} in {gift.quantization}, which safetensors lacks")
            model.replace(whole, parts)
            return
        if (
            like
            and like.dtype != gift.dtype
            and like.dtype.kind == gift.dtype.kind == "float"
            and like.dtype.bits >= 16
        ):
            gift, model.casts[name] = cast(gift, like.dtype), like.dtype.name
        if name != whole:
            gift = _with_slice(model.draft.tensors[whole], gift, name.removeprefix(whole))
        is_in_doubt = name != whole or any(copy.name == whole for copy in model.draft.shadowed)
        if own and not (own.unreadable or is_in_doubt) and same_values(own, gift, self._pool.workspace):
            raise _UnfitError(f"has the same values in {whole}")
        model.replace(whole, {whole: gift})


class _Recipient:
    """A draft, as one round of restoring sees it."""

    def __init__(self, draft: Draft) -> None:
        self.draft, decoded = draft, draft.decoded()
        self.tensors = {tensor.name: tensor for tensor in decoded.tensors}
        self.casts: dict[str, str] = {}
        """The dtype to which each restored tensor was cast."""
        self._parts = stored_parts(draft.tensors, decoded)
        self._by_pattern = {_NUMBER.sub("*", name): tensor for name, tensor in self.tensors.items()}
        plain = (tensor for tensor in decoded.tensors if tensor.dtype.kind == "float" and not tensor.quantization)
        self._largest = max(plain, key=lambda tensor: tensor.count, default=None)
        first = next(iter(self.tensors), "")
        self.wrapper = (
            first.removesuffix(canonical_saved_name(first)) if first.endswith(canonical_saved_name(first)) else ""
        )

    def is_readable(self, name: str) -> bool:
        return name in self.draft.tensors and not self.draft.tensors[name].unreadable

    def is_packed(self, tensor: Tensor) -> bool:
        """Whether a weight will be written as codes and scales."""
        return len(self._parts[tensor.name]) > 1 or tensor.name not in self.draft.tensors

    def example_of(self, name: str) -> Tensor | None:
        """Returns the tensor that shows how this one is stored: itself, the same in another block, or the largest."""
        return self.tensors.get(name) or self._by_pattern.get(_NUMBER.sub("*", name)) or self._largest

    def replace(self, name: str, parts: dict[str, Tensor]) -> None:
        """Puts stored tensors in the place of a weight, and of every other name for the same bytes."""
        tensors = self.draft.tensors
        if (old := tensors.get(name)) and name in parts:
            parts = parts | {
                other: parts[name] for other, each in tensors.items() if old.count and share_storage(old, each)
            }
        for stale in set(self._parts.get(name, ())) - parts.keys():
            tensors.pop(stale, None)
        tensors |= {part: structs.replace(tensor, name=part) for part, tensor in parts.items()}


def _respelt(name: str, own: str, theirs: str) -> str:
    return theirs + name.removeprefix(own)


def _with_slice(own: Tensor, gift: Tensor, index: str) -> Tensor:
    """Returns a tensor in which only one layer or expert is the donor's, so that the others keep their training."""
    if (found := _SLICE.fullmatch(index)) is None:
        raise _UnfitError(f"cannot give {own.name}{index} alone")
    at, rest = int(found[1]), own.shape[1:]
    spans = ((own, 0, at), (gift, at, at + 1), (own, at + 1, own.shape[0]))
    return concatenated([window(each, (stop - start, *rest), (start,)) for each, start, stop in spans if stop > start])
