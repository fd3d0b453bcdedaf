"""What a loader found at a path."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field, structs

from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.io.sources import Checksum, File
from tfdebug.loaders.tensors.tensor import Tensor


class Defect(Struct, frozen=True):
    """Damage that a loader found."""

    kind: DefectKind
    paths: tuple[str, ...]
    detail: str
    """A sentence that names the file."""
    tensors: tuple[str, ...] = ()


class StoredFile(Struct, frozen=True):
    """A file that was read, and the name of its format."""

    file: File
    format: str


class Component(Struct):
    """One model within a checkpoint; a diffusers pipeline has several."""

    prefix: str = ""
    """The prefix of its tensors' names."""
    folder: str | None = None
    """The folder of its config and tokenizer, if those describe these weights."""
    is_adapter: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    """Its config.json, an adapter's adapter_config.json, or a GGUF file's metadata."""
    follows_config: bool = False
    """Whether these are the files that the config's own library would load, so that it decides their names."""
    is_embedder: bool = False
    """Whether sentence-transformers saved it, which loads only the base of the class that the config names."""


class SavedOptimizer(Struct, frozen=True):
    """Marks a checkpoint that holds an optimizer's state."""

    key: str | None = None
    """The key of the state, if its layout is not one that the `optimizer` command knows."""


class Checkpoint(Struct, kw_only=True):
    """The tensors, files and defects of one saved state."""

    tensors: list[Tensor] = field(default_factory=list)
    """The model's tensors, with distinct names."""
    other_tensors: list[Tensor] = field(default_factory=list)
    """The tensors that the files hold beside the model's."""
    other_weights: list[Tensor] = field(default_factory=list)
    """Those of `other_tensors` that are weights too, such as an EMA copy, and so must be finite."""
    optimizer: SavedOptimizer | None = None
    """Set if `other_tensors` include an optimizer's state."""
    wrapper: str = ""
    """The prefix that the names in `tensors` have in the file, such as `state_dict.`."""
    tree: Any = None
    """For a nested format, all that the file holds, as a `nested.Tree`."""
    checksums: list[Checksum] = field(default_factory=list)
    shadowed: list[Tensor] = field(default_factory=list)
    """Second copies of names that are in `tensors`."""
    files: list[StoredFile] = field(default_factory=list)
    defects: list[Defect] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    optimizer_config: dict[str, Any] = field(default_factory=dict)
    """A Keras optimizer's `class_name` and settings, as far as the file states them."""
    components: list[Component] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    """Other sets of weights in the folder, which were not loaded."""
    part_of: str | None = None
    """If this is a lone shard, the folder that holds the whole model."""
    is_partition: bool = False
    """Whether this is one rank's part of a model, whose tensors may be flat, sliced or empty."""

    @property
    def is_damaged(self) -> bool:
        """Whether a file is damaged or absent, so that what is missing from `tensors` proves nothing."""
        return any(defect.kind.may_lose_tensors or defect.kind is DefectKind.STALE_INDEX for defect in self.defects)

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to judge: no tensor, and no defect either."""
        return not self.tensors and all(defect.kind is DefectKind.UNKNOWN_GLOBALS for defect in self.defects)

    def absorb(self, other: "Checkpoint") -> None:
        """Takes over all that `other` holds but its model tensors, whose names the caller must keep distinct."""
        self.other_tensors += other.other_tensors
        self.other_weights += other.other_weights
        self.optimizer = self.optimizer or other.optimizer
        self.checksums += other.checksums
        self.shadowed += other.shadowed
        self.files += other.files
        self.defects += other.defects
        self.components += other.components
        self.passed_over += other.passed_over
        self.metadata |= other.metadata
        self.is_partition |= other.is_partition

    def move_to_other_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Moves some of the model's tensors to `other_tensors`."""
        moved = {tensor.name: tensor for tensor in tensors}
        self.tensors = [tensor for tensor in self.tensors if tensor.name not in moved]
        self.other_tensors += [structs.replace(t, name=self.wrapper + t.name) for t in moved.values()]

    def check_unchanged(self) -> None:
        for stored in self.files:
            stored.file.check_unchanged()
