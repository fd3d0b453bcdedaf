"""Takes the tensors that a model has lost from another checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tfdebug.analyzers.commands.fix.recipient import Recipient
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
from tfdebug.loaders.tensors.checkpoint import Component, Defect
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.tensors.views import concatenated, window
from tfdebug.loaders.types import Weights, label_of

_SLICE = re.compile(r"\[([0-9]+)\]")
_SAMPLED_MATRICES, _SAMPLED_VALUES = 9, 2**14
_BOOKKEEPING = re.compile(r"_(?!class_name).*|.*version|(torch_)?dtype|use_cache")
"""The keys of a config that differ between saves of one model."""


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
        self._parts = stored_parts(self._stored, decoded)
        self._tensors = {canonical_saved_name(tensor.name): tensor for tensor in decoded.tensors}
        self.restored: set[str] = set()
        self.refusals: dict[str, str] = {}
        """For each tensor that the donor could not give, the reason."""

    def restore(self, draft: Draft, fixable: Sequence[tuple[str, Hit]]) -> bool:
        """Restores the tensors that these hits name, each at most once. Returns whether the draft changed."""
        model = Recipient(draft, self._tensors.keys())
        wanted = [(rule, hit, self._wanted(model, hit)) for rule, hit in fixable]
        model.faulty.update(stored_name(name) for _, _, names in wanted for name in names)
        by_rule: dict[str, list[str]] = defaultdict(list)
        is_settled = False
        for rule, hit, names in wanted:
            by_rule[rule] += (name for name in names if self._try_to_give(model, name))
            if (defect := _defect_of(hit)) is None:
                is_settled |= draft.settle(None, [name for name in names if name in self.restored])
            elif self.restored.issuperset(names) and (names or hit.tensors):
                is_settled |= draft.settle(defect, names)
        if not fixable:
            by_rule["missing-tensor"] += (name for name in self._lacking(model) if self._try_to_give(model, name))
        for rule, names in by_rule.items():
            self._note(model, rule, names)
        return is_settled or any(by_rule.values())

    def cosines(self, draft: Draft) -> list[float]:
        """Returns how alike the two are in the first values of a few matrices that were not restored."""
        model, reader = Recipient(draft, self._tensors.keys()), self._pool.workspace.reader
        taken = set(map(stored_name, self.restored))
        pairs = [
            (own, theirs)
            for name, own in model.tensors.items()
            if (theirs := self._tensors.get(model.donors_name(name))) and name not in taken
            if own.shape == theirs.shape and len(own.shape) > 1 and own.count
            if own.dtype.kind == theirs.dtype.kind == "float" and not (own.unreadable or theirs.unreadable)
        ]
        cosines = []
        for pair in pairs[:: -(-len(pairs) // _SAMPLED_MATRICES) or 1]:
            a, b = (reader.values(each, 0, min(each.count, _SAMPLED_VALUES)) for each in pair)
            with np.errstate(all="ignore"):
                cosines.append(float(np.sum(a * b) / np.sqrt(np.sum(a * a) * np.sum(b * b))))
        return [cosine for cosine in cosines if np.isfinite(cosine)]

    def _wanted(self, model: Recipient, hit: Hit) -> list[str]:
        """Returns the names to restore. A damaged file that names none may have held any that the model lacks."""
        if (defect := _defect_of(hit)) is None:
            names = list(hit.tensors)
        elif defect.tensors:
            names = [name for name in defect.tensors if name in self.restored or not model.is_readable(name)]
        else:
            names = [*self.restored, *model.absent_names] if model.is_mostly_shared else []
        return [name for name in names if not model.is_excluded(name)]

    def _lacking(self, model: Recipient) -> Iterator[str]:
        """Yields what a donor with the same config has and the model lacks, where no rule knows what it needs."""
        theirs = [_settings(each) for each in self.checkpoint.components]
        for component in model.components_of_unknown_architecture:
            if (settings := _settings(component)) and settings in theirs and not model.draft.defects:
                for name in (name for name in model.absent_names if name.startswith(component.prefix)):
                    gift = self._tensors[model.donors_name(name)]
                    is_alias = any(each is not gift and share_storage(each, gift) for each in self._tensors.values())
                    if not (is_alias or "lm_head" in name or model.is_excluded(name)):  # it may be tied
                        yield name

    def _try_to_give(self, model: Recipient, name: str) -> bool:
        if name in self.restored or name in self.refusals:
            return False
        try:
            if twin := model.sound_twin(name, self._pool.workspace.reader):
                model.replace(name, {name: twin})
                model.twins[name] = twin.name
            else:
                self._give(model, name)
        except _UnfitError as error:
            self.refusals[name] = str(error)
            return False
        self.restored.add(name)
        return True

    def _give(self, model: Recipient, name: str) -> None:
        whole = stored_name(name)
        gift, own, like = self._fitting(model, whole), model.tensors.get(whole), model.example_of(whole)
        if gift.quantization:
            stem, own_stem = gift.name.removesuffix(".weight"), whole.removesuffix(".weight")
            parts = {own_stem + part.removeprefix(stem): self._stored[part] for part in self._parts[gift.name]}
            if len(parts) < 2:
                raise _UnfitError(f"has {whole} in {gift.quantization}, which safetensors lacks")
            model.replace(whole, parts)
            return
        if like and like.dtype != gift.dtype and like.dtype.kind == gift.dtype.kind == "float" and like.dtype.bits > 8:
            gift, model.casts[name] = cast(gift, like.dtype), like.dtype.name
        if name != whole:
            gift = _with_slice(model.draft.tensors[whole], gift, name.removeprefix(whole))
        is_in_doubt = name != whole or any(copy.name == whole for copy in model.draft.shadowed)
        if own and not (own.unreadable or is_in_doubt) and same_values(own, gift, self._pool.workspace):
            raise _UnfitError(f"has the same values in {whole}")
        model.replace(whole, {whole: gift})

    def _fitting(self, model: Recipient, name: str) -> Tensor:
        """Returns the donor's tensor of this name, if it can stand in the model's place."""
        if (gift := self._tensors.get(theirs := model.donors_name(name)) or self._stored.get(theirs)) is None:
            raise _UnfitError(f"has no {name}")
        if gift.unreadable:
            raise _UnfitError(f"has a {name} that cannot be read")
        own, like = model.tensors.get(name), model.example_of(name)
        if own and own.count > 1 and own.shape != gift.shape:
            raise _UnfitError(f"has {name} in the shape {list(gift.shape)} instead of {list(own.shape)}")
        is_other_kind = like and like.dtype.kind != gift.dtype.kind and (own or name.endswith("weight"))
        if is_other_kind or gift.quantization != (like.quantization if like and model.is_packed(like) else None):
            raise _UnfitError(f"has {name} in {gift.quantization or gift.dtype.name}, unlike the model")
        return gift

    def _note(self, model: Recipient, rule: str, names: Sequence[str]) -> None:
        for name in (name for name in names if name in model.twins):
            model.draft.note("tied", f"Took {name} from {model.twins[name]}, to which it is tied.", [name], rule)
        if given := [name for name in names if name not in model.twins]:
            message = f"Restored {counted(len(given), 'tensor')} from {self.label}: {listed(given)}."
            if dtypes := sorted({model.casts[name] for name in given if name in model.casts}):
                message += f" The donor's values were cast to the model's {listed(dtypes)}."
            model.draft.note("restored", message, given, rule)


def _defect_of(hit: Hit) -> Defect | None:
    return hit.fix.defect if isinstance(hit.fix, Restore) else None


def _settings(component: Component) -> dict[str, object]:
    return {key: value for key, value in component.config.items() if not _BOOKKEEPING.fullmatch(key)}


def _with_slice(own: Tensor, gift: Tensor, index: str) -> Tensor:
    """Returns a tensor in which only one layer or expert is the donor's, so that the others keep their training."""
    if (found := _SLICE.fullmatch(index)) is None or own.dtype != gift.dtype:
        raise _UnfitError(f"cannot give {own.name}{index} alone")
    at, rest = int(found[1]), own.shape[1:]
    spans = ((own, 0, at), (gift, at, at + 1), (own, at + 1, own.shape[0]))
    return concatenated([window(each, (stop - start, *rest), (start,)) for each, start, stop in spans if stop > start])
