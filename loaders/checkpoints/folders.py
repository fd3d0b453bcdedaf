"""Finds the sets of weights in a folder, and picks the one that its framework would load."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct, field

from tfdebug.loaders.checkpoints.shards import INDEX_NAME, SHARD_NUMBER
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.json_files import read_pointer
from tfdebug.loaders.formats.probe import Probe
from tfdebug.loaders.formats.registry import FOLDER_FORMATS, SUFFIXES, FolderFormat
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import ranks_in
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.nested import names_an_average

ADAPTER_STEMS = ("adapter_model", "pytorch_lora_weights")
KNOWN_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "tf_model", "flax_model", *ADAPTER_STEMS)
"""The file names that transformers, diffusers and PEFT load, in their order of preference."""

_NOT_WEIGHTS = re.compile(r"(optimizer|scheduler|scaler|training_args|rng_state|random_states|sampler)([._-].*)?")
"""What a trainer saves beside the weights, under the same suffixes."""
_VERL_STEP = re.compile(r"global_step_[0-9]+")
_VERL_DATA_LOADER = re.compile(r"data(_[0-9]+)?\.pt")

_LEADING_ROLE = re.compile(r"generator|actor|(?<![a-z])(gen|(net_?)?g)(?![a-z])", re.IGNORECASE)
_OPPOSING_ROLE = re.compile(r"discriminator|critic|(?<![a-z])(disc?|(net_?)?d)(?![a-z])", re.IGNORECASE)
"""The two models of a GAN or of an agent. The leading one is trained to be used."""

RANK_FILES = FolderFormat("distributed.rank_files:load", r"actor|.*[0-9].*")
"""A file for each rank. Its marker only says where to look, since what the files hold decides."""


class WeightSet(Struct):
    """The files of one copy of a model: a single file, or shards and perhaps their index."""

    stem: str
    variant: str
    suffix: str
    index: str | None = None
    files: list[str] = field(default_factory=list)
    sharded: bool = False
    total: int = 0
    """How many shards there are, according to their names."""

    @property
    def label(self) -> str:
        return os.path.basename(self.paths[0])

    @property
    def paths(self) -> list[str]:
        return [self.index, *self.files] if self.index else self.files

    @property
    def is_adapter(self) -> bool:
        return self.stem in ADAPTER_STEMS

    def answers_to(self, word: str) -> bool:
        """Whether `--variant` picks this set with this word."""
        return word in (self.variant, self.label, ".".join(filter(None, (self.stem, self.variant))))

    @property
    def preference(self) -> tuple[int, ...]:
        """A sort key that puts first the set that a framework would load."""
        stem_rank = KNOWN_STEMS.index(self.stem) if self.stem in KNOWN_STEMS else len(KNOWN_STEMS)
        missing_shards = self.total - len(self.files)
        return bool(self.variant), self.is_adapter, SUFFIXES.index(self.suffix), stem_rank, self.sharded, missing_shards


def split_name(name: str) -> WeightSet | None:
    """Parses the name of a file of weights, or returns None for any other name.

    `model.fp16-00001-of-00002.safetensors` is a shard of stem `model`, variant `fp16`.
    """
    index = INDEX_NAME.fullmatch(name)
    weights = index["weights"] if index else name
    suffix = next((suffix for suffix in SUFFIXES if weights.lower().endswith(suffix)), None)
    if suffix is None or name.startswith("."):
        return None
    base = SHARD_NUMBER.sub("", weights[: -len(suffix)])
    numbered = SHARD_NUMBER.search(weights)
    stem, _, variant = base.partition(".")
    if stem not in KNOWN_STEMS:
        stem, variant = base, ""
    total = int(numbered["total"]) if numbered else 0
    if index and index["variant"]:
        variant = index["variant"]
    return WeightSet(stem, variant, suffix, sharded=bool(index or numbered), total=total)


def find_weight_sets(folder: str) -> list[WeightSet]:
    """Returns the sets of weights in a folder, best first.

    Links are not resolved, since the Hugging Face cache links each file to a nameless blob.
    """
    sets: dict[tuple[object, ...], WeightSet] = {}
    names = list_folder(folder)
    if _is_verl_step(folder):
        names = [name for name in names if not _VERL_DATA_LOADER.fullmatch(name)]
    for name in sorted(names, key=lambda name: not INDEX_NAME.fullmatch(name)):
        path = os.path.join(folder, name)
        if (found := split_name(name)) and not _NOT_WEIGHTS.fullmatch(found.stem) and not fs.is_folder(path):
            key = (found.stem, found.variant, found.suffix, found.sharded)
            if INDEX_NAME.fullmatch(name):
                sets.setdefault(key, found).index = path
            else:  # without an index, shards that give different totals come from different checkpoints
                (sets.get(key) or sets.setdefault((*key, found.total), found)).files.append(path)
    keras_indexes = {found.stem for found in sets.values() if found.suffix == ".weights.json"}
    whole = [s for s in sets.values() if s.suffix != ".weights.h5" or s.stem.rpartition("_")[0] not in keras_indexes]
    return sorted(whole, key=lambda found: found.preference)


def _is_verl_step(folder: str) -> bool:
    return bool(_VERL_STEP.fullmatch(os.path.basename(fs.absolute(folder))))


def was_rotated_away(folder: str) -> bool:
    """Whether this is what verl leaves of an old step: it deletes `actor/`, and keeps `data.pt`."""
    if not _is_verl_step(folder):
        return False
    names = set(list_folder(folder))
    return "data.pt" in names and names <= {"data.pt", "critic"}


def find_folder_format(folder: str, sets: Sequence[WeightSet]) -> FolderFormat | None:
    """Returns the format that spans the whole folder, if any. Weights under a well-known name win over it."""
    checkpoints = [found for found in sets if found.suffix != ".npy"]  # `model.norm.weight.npy` is no variant
    if known := [found for found in checkpoints if found.stem in KNOWN_STEMS]:
        is_by_rank = all(ranks_in(found.variant) for found in known) and _holds_rank_files(folder, has_sets=True)
        return RANK_FILES if is_by_rank else None
    names = [name for name in list_folder(folder) if name != "latest" or not _is_zip_or_pickle(folder, name)]
    if checkpoints:
        names = [name for name in names if not _is_false_marker(folder, name, names)]
    if "latest_checkpointed_iteration.txt" in names and any(map(_VERL_STEP.fullmatch, names)):
        return RANK_FILES  # verl's pointer has the name of Megatron's
    format = next((each for each in FOLDER_FORMATS if _is_marked(each, names)), None)
    may_hold_ranks = (format is None or format.is_loose) and _is_marked(RANK_FILES, names)
    return RANK_FILES if may_hold_ranks and _holds_rank_files(folder, has_sets=bool(checkpoints)) else format


def _is_marked(format: FolderFormat, names: Sequence[str]) -> bool:
    return any(re.fullmatch(format.marker, name) for name in names)


def _holds_rank_files(folder: str, *, has_sets: bool) -> bool:
    """Whether the folder holds a model's rank files or, if it has no weights of its own, its `actor/` does."""
    from tfdebug.loaders.formats.distributed.rank_groups import model_group

    actor = os.path.join(folder, "actor")
    return bool(model_group(folder) or (not has_sets and fs.is_folder(actor) and model_group(actor)))


def _head_of(folder: str, name: str) -> bytes:
    with suppress(TfdebugError):
        return Probe(fs.file(os.path.join(folder, name))).head
    return b""


def _is_zip_or_pickle(folder: str, name: str) -> bool:
    return _head_of(folder, name).startswith((b"PK\x03\x04", b"\x80"))


def _is_false_marker(folder: str, name: str, names: Sequence[str]) -> bool:
    """Whether a name only looks like the marker of a folder format.

    A checkpoint is not outranked by an array beside it, nor by a marker that some other program wrote.
    """
    if name.endswith(".metadata"):
        return b"torch.distributed" not in _head_of(folder, name)
    if name != "latest":
        return name.endswith(".npy")
    with suppress(TfdebugError):
        tag = read_pointer(os.path.join(folder, name))
        return tag not in names or not fs.is_folder(os.path.join(folder, tag))
    return True


def choose_weight_set(folder: str, sets: Sequence[WeightSet], variant: str | None) -> WeightSet:
    """Returns the set that `variant` names, or else the one that a framework would load."""
    labels = ", ".join(found.label for found in sets[:8]) + (", ..." if len(sets) > 8 else "")
    if variant is not None:
        if chosen := next((found for found in sets if found.answers_to(variant)), None):
            return chosen
        raise TfdebugError(f"{folder}: has no variant {variant!r}; it has {labels}")
    if known := [found for found in sets if found.stem in KNOWN_STEMS]:
        return known[0]
    leading = [found for found in sets if _LEADING_ROLE.search(found.stem) and not names_an_average(found.label)]
    if len({found.stem for found in leading}) == 1 and any(_OPPOSING_ROLE.search(found.stem) for found in sets):
        return leading[0]  # the others are checked beside it
    if len({found.stem for found in sets}) > 1:
        raise TfdebugError(f"{folder}: holds several sets of weights ({labels}); name one, or pick it with --variant")
    return sets[0]
