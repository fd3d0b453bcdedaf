"""Rules on files. They need only the checkpoints that were opened, so every command shares them."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from tfdebug.analyzers.compute.measure.equality import same_values
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.fixes import Fix, Restore, Rewrite
from tfdebug.analyzers.core.rule import Hit, RunTraits, rule
from tfdebug.analyzers.core.wording import listed
from tfdebug.loaders.checkpoints.file_kinds import names_loaded_json
from tfdebug.loaders.checkpoints.shards import INDEX_NAME
from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component, Defect


class OpenedFiles(Protocol):
    """What a command's subject must offer for these rules to run on it."""

    @property
    def checkpoints(self) -> Sequence[Checkpoint]:
        """What was opened. Only the first is offered fixes, since the rest may be the files beside it."""

    @property
    def pool(self) -> Pool: ...


_DAMAGE_ADVICE = {
    DefectKind.TRUNCATED: (
        "The download or the save was interrupted, or the disk filled up. Download or save this file again."
    ),
    DefectKind.LFS_POINTER: "The repository was cloned without its large files. Run `git lfs pull` in it.",
    DefectKind.WEB_PAGE: (
        "The download saved an error page instead. Check the URL and your access, and download the file again."
    ),
    DefectKind.CHECKSUM: "The file changed after it was written. Download or copy it again.",
    DefectKind.MALFORMED: (
        "Download or save this file again. If a new copy is the same, the program that wrote it is at fault."
    ),
}
_INDEX_ADVICE = {
    DefectKind.STALE_INDEX: (
        "The index and the shards come from different checkpoints. Always save into an empty folder."
    ),
    DefectKind.BAD_SHARD_NAME: (
        "Shards must be in the same folder as the index. Correct the index, and treat its source as untrusted."
    ),
}


_NEW_INDEX = "Replaced the index with what the shards really hold."


def _hits(
    opened: OpenedFiles,
    advice: dict[DefectKind, str],
    fix_for: Callable[[Checkpoint, Defect], Fix | None] | None = None,
) -> Iterator[Hit]:
    """Yields a hit for each defect of a kind that `advice` covers."""
    for number, checkpoint in enumerate(opened.checkpoints):
        for defect in checkpoint.defects:
            if defect.kind in advice:
                yield Hit(
                    message=f"{defect.detail}.",
                    advice=advice[defect.kind],
                    tensors=defect.tensors,
                    files=defect.paths,
                    fix=fix_for(checkpoint, defect) if fix_for and not number else None,
                )


def _fix_for_damage(checkpoint: Checkpoint, defect: Defect) -> Fix | None:
    name = os.path.basename(defect.paths[0]) if defect.paths else ""
    if not checkpoint.tensors or names_loaded_json(name):
        return None
    if _is_index(name):
        return Rewrite(_NEW_INDEX, defect)
    # A file of the wrong length whose tensors all seem whole may be wrong anywhere.
    is_listed = {tensor.path for tensor in checkpoint.tensors}.issuperset(defect.paths)
    return Restore(defect) if defect.tensors or not is_listed else None


def _fix_for_index(checkpoint: Checkpoint, defect: Defect) -> Fix | None:
    """A new index would hide the loss of a tensor that the old one lists, so that has to be restored."""
    if defect.kind is DefectKind.BAD_SHARD_NAME or not all(map(_is_index, defect.paths)):
        return None
    held = {tensor.name for tensor in checkpoint.tensors + checkpoint.other_tensors}
    lost = [name for name in defect.tensors if name not in held]
    if lost and not all(map(_is_known, checkpoint.components)):
        return Restore(defect)
    return Rewrite(_NEW_INDEX + (f" It listed {listed(lost)}, which none of them holds." if lost else ""), defect)


def _is_index(path: str) -> bool:
    return bool(INDEX_NAME.fullmatch(os.path.basename(path)))


def _is_known(component: Component) -> bool:
    """Whether `missing-tensor` knows every tensor that the component needs."""
    from tfdebug.analyzers.model.architectures.declared import declared_architecture

    return not isinstance(declared_architecture(component), str)


@rule(
    "error",
    in_run=RunTraits(
        order=1,
        follows={"damaged-file": "same checkpoint"},
        headline="{checkpoints} {are} damaged",
        spoils="damaged",
        recurs="by checkpoint",
    ),
    fix="safe",
)
def damaged_file(opened: OpenedFiles) -> Iterator[Hit]:
    """A file is cut short, is not what its name says, or contradicts itself.

    This covers an empty or truncated file, a Git LFS pointer or a web page in a checkpoint's place, and a header
    whose sizes or offsets are impossible; with `--verify`, a wrong checksum too. Loaders fail on these with errors
    that name no file. The tensors that are still whole, and the other shards, are checked as usual.

    Remedy: download or save that one file again.

    Fix: rebuilds a damaged index. `--from` takes the tensors that a file has lost from another checkpoint.
    """
    return _hits(opened, _DAMAGE_ADVICE, _fix_for_damage)


@rule(
    "error",
    in_run=RunTraits(follows={"damaged-file": "same checkpoint"}, spoils="damaged", recurs="by checkpoint"),
    fix="donor",
)
def missing_shard(opened: OpenedFiles) -> Iterator[Hit]:
    """A shard is missing, although the index or the other shards' numbers call for it.

    Some loaders skip it silently, and serve a model that is partly random.

    Remedy: download the missing file, or go back to a checkpoint that was saved completely.

    Fix: `--from` takes its tensors from another checkpoint.
    """
    advice = {
        DefectKind.MISSING_SHARD: "Download the missing files. If saving was interrupted, use an earlier checkpoint."
    }
    return _hits(opened, advice, lambda checkpoint, defect: Restore(defect) if checkpoint.tensors else None)


@rule(
    "error",
    "info",
    in_run=RunTraits(follows={"damaged-file": "same checkpoint"}, spoils="damaged", recurs="by checkpoint"),
    fix="safe",
)
def index_mismatch(opened: OpenedFiles) -> Iterator[Hit]:
    """The shard index disagrees with the shards, or a tensor is stored in two of them.

    Loaders differ in which copy wins and in what they do with an unlisted tensor, so the model depends on who loads
    it. Whole shards that merely lack an index get a note.

    Remedy: save again into an empty folder.

    Fix: writes a new index, and one copy of each tensor. If the copies differ, `--from` takes it from another
    checkpoint.
    """
    for checkpoint in opened.checkpoints:
        kept = {tensor.name: tensor for tensor in checkpoint.tensors} if checkpoint.shadowed else {}
        for copy in checkpoint.shadowed:
            original = kept[copy.name]
            state = "could not be compared"
            if not copy.unreadable and not original.unreadable:
                state = "are equal" if same_values(original, copy, opened.pool.workspace) else "differ"
            files = [original.path, copy.path]
            yield Hit(
                message=f"{copy.name} is in both {' and '.join(map(os.path.basename, files))}; the copies {state}.",
                advice="The folder mixes shards of two checkpoints. Always save into an empty folder.",
                tensors=[copy.name],
                files=files,
                plural=f"tensors are stored twice, and their copies {state}",
                fix=Rewrite("Kept one copy of what was stored twice.") if state == "are equal" else Restore(),
            )
    yield from _hits(opened, _INDEX_ADVICE, _fix_for_index)
    advice = {DefectKind.NO_INDEX: "transformers and diffusers need an index to load the shards."}
    for hit in _hits(opened, advice, lambda _, defect: Rewrite("Joined the shards that had no index.", defect)):
        hit.severity = "info"
        yield hit


@rule("error", "info", in_run=RunTraits(spoils="faulty"), fix="safe")
def unsafe_pickle(opened: OpenedFiles) -> Iterator[Hit]:
    """Loading the file with `pickle`, or with `torch.load(weights_only=False)`, would run a known dangerous call.

    That means one that starts a process, evaluates code, or opens files or connections. tfdebug itself imports and
    runs nothing from a pickle. Other classes and functions that a file names are listed in a note. No list of dangers
    is complete, so a clean report does not mean that a file is safe to load.

    Remedy: do not load it. If you did, treat that machine as compromised.

    Fix: writes its tensors as safetensors, which hold no code.
    """
    advice = {DefectKind.UNSAFE_PICKLE: "Do not load this file. If you did, treat that machine as compromised."}
    yield from _hits(opened, advice, lambda _, defect: Rewrite(f"Left out the pickle's code: {defect.detail}.", defect))
    for hit in _hits(
        opened, {DefectKind.UNKNOWN_GLOBALS: "Load it with weights_only=True, unless you trust its source."}
    ):
        hit.severity = "info"
        yield hit


@rule("info")
def external_link(opened: OpenedFiles) -> Iterator[Hit]:
    """A file points to data outside itself or its folder, which was not read.

    Following such a link would let a download read any file on the machine. What lies behind it is not checked, so
    the report is incomplete.

    Remedy: inspect the other file by its own name, or save the model as one file.
    """
    return _hits(
        opened, {DefectKind.EXTERNAL_LINK: "Inspect the other file by its own name, or save the model as one file."}
    )


@rule("error", fix="donor")
def bad_scale(opened: OpenedFiles) -> Iterator[Hit]:
    """A quantized weight's scales are missing, zero or not finite.

    Experts that calibration never reached get no scales, and the model then fails only on the prompts that are routed
    to them. A zero scale is allowed for a group whose codes are zero too. Any other missing part of a quantized weight
    is also reported, such as codes that the other layers or experts have.

    Remedy: calibrate again on wider data, or leave those modules unquantized.

    Fix: `--from` takes the weight, with its scales, from another checkpoint that is quantized alike.
    """
    advice = {DefectKind.BAD_SCALE: "Calibrate again on more varied data, or leave these modules unquantized."}
    for hit in _hits(opened, advice, lambda *_: Restore()):
        hit.plural = "quantized weights have bad scales"
        yield hit


FILE_RULES = (unsafe_pickle, damaged_file, missing_shard, index_mismatch, external_link, bad_scale)
