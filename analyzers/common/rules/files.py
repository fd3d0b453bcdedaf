"""Rules on files. They need only the checkpoints that were opened, so every command shares them."""

import os
from collections.abc import Iterator, Sequence
from typing import Protocol

from tfdebug.analyzers.compute.measure.equality import same_values
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, RunTraits, rule
from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.tensors.checkpoint import Checkpoint


class OpenedFiles(Protocol):
    """What a command's subject must offer for these rules to run on it."""

    @property
    def checkpoints(self) -> Sequence[Checkpoint]: ...

    @property
    def pool(self) -> Pool: ...


_DAMAGE_ADVICE = {
    DefectKind.TRUNCATED: (
        "The download or the save was interrupted, or the disk filled up. Fetch or save this file again."
    ),
    DefectKind.LFS_POINTER: "The repository was cloned without its large files. Run `git lfs pull` in it.",
    DefectKind.WEB_PAGE: (
        "A download saved the server's reply. Check the URL and your access, and fetch the file again."
    ),
    DefectKind.CHECKSUM: "Its bytes changed after it was written. Delete it, and fetch or copy it again.",
    DefectKind.MALFORMED: (
        "Fetch or save this file again. If a new copy is the same, the program that wrote it is at fault."
    ),
}
_INDEX_ADVICE = {
    DefectKind.STALE_INDEX: "They come from different saves. Save again into an empty folder, or rebuild the index.",
    DefectKind.BAD_SHARD_NAME: "A shard must lie in the index's folder. Correct the index, and distrust its origin.",
}


def _hits(opened: OpenedFiles, advice: dict[DefectKind, str]) -> Iterator[Hit]:
    """Yields a hit for each defect of a kind that `advice` covers."""
    for checkpoint in opened.checkpoints:
        for defect in checkpoint.defects:
            if defect.kind in advice:
                message = f"{defect.detail}."
                yield Hit(message=message, advice=advice[defect.kind], tensors=defect.tensors, files=defect.paths)


@rule(
    "error",
    in_run=RunTraits(
        order=1,
        follows={"damaged-file": "same checkpoint"},
        headline="{checkpoints} {are} damaged",
        spoils="damaged",
        recurs="by checkpoint",
    ),
)
def damaged_file(opened: OpenedFiles) -> Iterator[Hit]:
    """A file is cut short, is not what its name says, or contradicts itself.

    This covers an empty or truncated file, a Git LFS pointer or a web page in a checkpoint's place, and a header
    whose sizes or offsets are impossible; with `--verify`, a wrong checksum too. Loaders fail on these with errors
    that name no file. The tensors that are still whole, and the other shards, are checked as usual.

    Remedy: fetch or save that one file again.
    """
    return _hits(opened, _DAMAGE_ADVICE)


@rule("error", in_run=RunTraits(follows={"damaged-file": "same checkpoint"}, spoils="damaged", recurs="by checkpoint"))
def missing_shard(opened: OpenedFiles) -> Iterator[Hit]:
    """A shard that the index or the numbering calls for is absent.

    Some loaders skip it without a word, and serve a model that is partly random.

    Remedy: fetch the missing file, or go back to a checkpoint whose save finished.
    """
    return _hits(
        opened, {DefectKind.MISSING_SHARD: "Fetch what is missing. If a save was cut short, use an earlier one."}
    )


@rule(
    "error",
    "info",
    in_run=RunTraits(follows={"damaged-file": "same checkpoint"}, spoils="damaged", recurs="by checkpoint"),
)
def index_mismatch(opened: OpenedFiles) -> Iterator[Hit]:
    """The shard index disagrees with the shards, or a tensor is stored in two of them.

    Loaders differ in which copy wins and in what they do with an unlisted tensor, so the model depends on who loads
    it. Whole shards that merely lack an index get a note.

    Remedy: save again into an empty folder.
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
                advice="Shards of an earlier save were reused. Save again into an empty folder.",
                tensors=[copy.name],
                files=files,
                plural=f"tensors are stored twice, and their copies {state}",
            )
    yield from _hits(opened, _INDEX_ADVICE)
    for hit in _hits(opened, {DefectKind.NO_INDEX: "transformers and diffusers need the index to load them."}):
        hit.severity = "info"
        yield hit


@rule("error", "info", in_run=RunTraits(spoils="faulty"))
def unsafe_pickle(opened: OpenedFiles) -> Iterator[Hit]:
    """Loading the file with `pickle`, or with `torch.load(weights_only=False)`, would run a known dangerous call.

    That means one that starts a process, evaluates code, or opens files or connections. tfdebug itself imports and
    runs nothing from a pickle. Other classes and functions that a file names are listed in a note. No list of dangers
    is complete, so silence does not mean that a file is safe to load.

    Remedy: do not load it. If you did, treat that machine as compromised.
    """
    yield from _hits(
        opened, {DefectKind.UNSAFE_PICKLE: "Do not load this file. If you did, treat that machine as compromised."}
    )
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


@rule("error")
def bad_scale(opened: OpenedFiles) -> Iterator[Hit]:
    """A quantized weight's scales are missing, zero or not finite.

    Experts that calibration never reached get none, and the model then fails only on the prompts that are routed to
    them.

    Remedy: calibrate again on wider data, or leave those modules unquantized.
    """
    for hit in _hits(
        opened, {DefectKind.BAD_SCALE: "Calibrate again on wider data, or leave these modules unquantized."}
    ):
        hit.plural = "quantized weights have bad scales"
        yield hit


FILE_RULES = (unsafe_pickle, damaged_file, missing_shard, index_mismatch, external_link, bad_scale)
