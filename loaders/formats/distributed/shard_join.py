"""Joins what the ranks of a job each saved into one tree, in which every distributed tensor is whole."""

import os
import re
from collections.abc import Iterable
from math import prod

from msgspec import structs

from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.formats.distributed.dcp_metadata import coverage_error
from tfdebug.loaders.formats.distributed.ranks import without_repeated_notes
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.nested import Tree, select_model
from tfdebug.loaders.tensors.placement import LocalShard, Piece, Placement
from tfdebug.loaders.tensors.tensor import DAMAGED, Tensor

_PARTIAL = "its ranks hold partial results, which were never reduced"
_STEP_KEY = re.compile(r"(global_)?steps?|iteration")


class NotJoinableError(Exception):
    """The files do not say how their tensors fit together, which is no fault of theirs."""


def mesh_size(parts: Iterable[Checkpoint]) -> int:
    """Returns how many ranks the widest mesh has, or 0 if no tensor is distributed."""
    shards = (t for part in parts for t in (*part.tensors, *part.other_tensors) if isinstance(t, LocalShard))
    return max((prod(shard.placement.mesh) for shard in shards if shard.placement), default=0)


def join_ranks(parts: dict[str, Checkpoint], path: str, absence: Defect | None = None) -> Checkpoint:
    """Joins the ranks' files, which are given by a label for each. `absence` names the files that are missing.

    A tensor that several ranks hold is taken from the first. The other copies are kept beside the model, under their
    rank's label, since each rank resumes from its own.
    """
    joiner = _Joiner(parts.values())
    whole = select_model(joiner.join({label: part.tree for label, part in parts.items()}, ()), path)
    shown = {whole.wrapper + tensor.name: tensor.name for tensor in whole.tensors}
    weights = {*shown, *(tensor.name for tensor in whole.other_weights)}
    for label, name, copy in joiner.copies:
        whole.other_tensors.append(named := structs.replace(copy, name=f"{label}/{shown.get(name, name)}"))
        if name in weights and copy.dtype.kind == "float":
            whole.other_weights.append(named)
    for part in parts.values():
        whole.files += part.files
        whole.checksums += part.checksums
        whole.defects += [structs.replace(defect, tensors=()) for defect in part.defects]
    whole.defects = without_repeated_notes([*whole.defects, *filter(None, [absence])])

    lost = tuple(tensor.name for tensor in whole.tensors if tensor.unreadable == DAMAGED)
    if lossy := [place for place, defect in enumerate(whole.defects) if defect.kind.may_lose_tensors]:
        whole.defects[lossy[0]] = structs.replace(whole.defects[lossy[0]], tensors=lost)
    if faults := joiner.conflicts or ({} if lossy else joiner.gaps):  # a lost file explains a gap
        first = next(iter(faults.values()))
        whole.defects.append(structs.replace(first, tensors=tuple(shown.get(name, name) for name in faults)))
    return whole


class _Joiner:
    """Walks the ranks' trees together, and notes where they disagree."""

    def __init__(self, parts: Iterable[Checkpoint]) -> None:
        self._checksums = {(c.source, c.offset, c.size): c.crc32 for part in parts for c in part.checksums}
        self.copies: list[tuple[str, str, Tensor]] = []
        """What a later rank holds again: the rank's label, the tensor's full name, and the copy."""
        self.conflicts: dict[str, Defect] = {}
        self.gaps: dict[str, Defect] = {}
        self._paths = tuple(part.files[0].file.path for part in parts if part.files)

    def join(self, nodes: dict[str, Tree], keys: tuple[str, ...]) -> Tree:
        """Returns one tree for the ranks' trees under these keys. Ranks of a pipeline each have keys of their own."""
        nodes = {label: node for label, node in nodes.items() if node is not None}
        tensors = {label: node for label, node in nodes.items() if isinstance(node, Tensor)}
        name, is_step = ".".join(keys), bool(keys and _STEP_KEY.fullmatch(keys[-1]))
        if any(isinstance(tensor, LocalShard) for tensor in tensors.values()):
            return self._distributed(name, tensors)
        if tensors:
            return self._plain(name, tensors, is_step=is_step)
        if not (branches := {label: node for label, node in nodes.items() if isinstance(node, dict | list)}):
            if is_step and len(keys) == 1 and len({node for node in nodes.values() if type(node) is int}) > 1:
                self._conflict(name, self._paths, f"they give different values for {name}")
            return next(iter(nodes.values()), None)
        below: dict[str, dict[str, Tree]] = {}
        for label, node in branches.items():
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                below.setdefault(str(key), {})[label] = child
        joined = {key: self.join(children, (*keys, key)) for key, children in below.items()}
        return list(joined.values()) if all(isinstance(node, list) for node in branches.values()) else joined

    def _plain(self, name: str, tensors: dict[str, Tensor], *, is_step: bool) -> Tensor:
        """Returns the first rank's copy of an ordinary tensor, such as a buffer, which may rightly differ by rank."""
        (_, first), *others = tensors.items()
        for label, other in others:
            if "expert" in name and len(first.shape) > 1 and self._differ(first, other):
                raise NotJoinableError  # each rank has experts of its own, under the same names
            if is_step and not first.shape and self._differ(first, other):
                self._conflict(name, (first.path, other.path), f"they give different values for {name}")
            if other.shape:
                self.copies.append((label, name, other))
        return first

    def _distributed(self, name: str, tensors: dict[str, Tensor]) -> Tensor:
        placed = {label: (t, t.placement) for label, t in tensors.items() if isinstance(t, LocalShard) and t.placement}
        if len(placed) < len(tensors):
            raise NotJoinableError
        first, placement = next((each for each in placed.values() if each[1].pieces), next(iter(placed.values())))
        lost = Tensor("", first.dtype, placement.whole, (), first.path, DAMAGED)
        if not self._agree(name, first, placement, list(placed.values())):
            return lost
        if placement.is_partial:
            return structs.replace(lost, unreadable=_PARTIAL)
        holders: dict[tuple[Piece, ...], Tensor] = {}
        for label, (shard, own) in placed.items():
            if own.pieces and (holder := holders.setdefault(own.pieces, shard)) is not shard:
                self.copies.append((label, name, shard))
                if self._differ(holder, shard):
                    why = f"their copies of {name} differ; `tfdebug ranks` shows by how much"
                    self._conflict(name, (holder.path, shard.path), why)
        pieces = [(piece, shard) for own, shard in holders.items() for piece in own]
        if fault := coverage_error(placement.whole, [piece for piece, _ in pieces], first.path):
            paths = tuple(shard.path for shard in tensors.values())
            detail = f"The ranks' files do not fit together: the shards of {name} {fault}"
            self.gaps[name] = Defect(DefectKind.MALFORMED, paths, detail)
            return lost
        if reason := next((shard.unreadable for shard in holders.values() if shard.unreadable), None):
            return structs.replace(lost, unreadable=reason)
        boxes = tuple(
            structs.replace(
                views.window(shard, piece.shape, piece.within).boxes[0],
                origin=piece.origin if len(pieces) > 1 else None,
            )
            for piece, shard in pieces
        )
        return structs.replace(lost, boxes=boxes, unreadable=None, encoding=first.encoding)

    def _agree(
        self, name: str, first: Tensor, placement: Placement, shards: list[tuple[LocalShard, Placement]]
    ) -> bool:
        """Whether the shards are of one tensor. Notes a conflict if not."""
        if stray := next(((shard, own) for shard, own in shards if own.mesh != placement.mesh), None):
            sizes = " and of ".join("×".join(map(str, each.mesh)) for each in (placement, stray[1]))
            self._conflict(name, (first.path, stray[0].path), f"they are from jobs of {sizes} ranks")
            return False
        if len(shards) > prod(placement.mesh):  # several meshes, which hold copies or else stages of a pipeline
            seen: dict[object, tuple[Tensor, Placement]] = {}
            for shard, own in shards:
                twin, twins = seen.setdefault(own.coordinate, (shard, own))
                if twins != own or self._differ(twin, shard):
                    raise NotJoinableError
        for shard, own in shards:
            if own.whole != placement.whole or (own.pieces and shard.dtype != first.dtype):
                kinds = f"{first.dtype.name} {list(placement.whole)} and {shard.dtype.name} {list(own.whole)}"
                self._conflict(name, (first.path, shard.path), f"they give {name} as {kinds}")
                return False
        return True

    def _differ(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors are known to differ without reading them, by the checksums that `torch.save` keeps."""
        sums = [(box := t.plain_box) and self._checksums.get((box.source, box.offset, t.nbytes)) for t in (a, b)]
        return a.shape != b.shape or (all(sums) and sums[0] != sums[1])

    def _conflict(self, name: str, paths: tuple[str, ...], why: str) -> None:
        names = " and ".join(os.path.relpath(path, os.path.commonpath(paths)) for path in paths)
        detail = f"{names if len(paths) == 2 else 'The files of the ranks'} disagree: {why}"
        self.conflicts.setdefault(name, Defect(DefectKind.MALFORMED, paths, detail))
