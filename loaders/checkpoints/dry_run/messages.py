"""What the dry run's subprocess is asked, and what it answers."""

from typing import Any, Literal

from msgspec import Struct, field

from tfdebug.loaders.tensors.tensor import Shape

Library = Literal["transformers", "diffusers", "peft"]


class Blueprint(Struct):
    """What a library needs to build a model without its weights."""

    library: Library
    config: dict[str, Any]
    class_name: str | None = None
    """The class to build, if a pipeline names it. Otherwise the config does."""
    pipeline_module: str | None = None
    """The module of `diffusers.pipelines` that has the class, as for a safety checker."""
    generation_config: dict[str, Any] | None = None
    base: "Blueprint | None" = None
    """For an adapter: the model that it adapts."""


class Outcome(Struct, kw_only=True):
    """What a library made of a checkpoint. Names are the library's, after any renaming that it does itself."""

    loader: str = ""
    """The library and its version."""
    class_name: str = ""
    saved_as: str | None = None
    """The class in `architectures`, if the config's `model_type` makes the Auto classes build another."""
    not_checked: str | None = None
    """Why the library could not say, if so."""
    refusal: str | None = None
    """The error that the library raised."""
    missing: dict[str, Shape] = field(default_factory=dict)
    missing_buffers: frozenset[str] = frozenset()
    """Those of `missing` that are no parameters."""
    missing_head: frozenset[str] = frozenset()
    """Those of `missing` that make up the head, if nothing of it is stored."""
    is_saved_as_base: bool = False
    """Whether the names are those of the model under the head, without the prefix that a task's class gives them."""
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    """The stored shape and the model's."""
    unconverted: list[str] = field(default_factory=list)
    """The weights that the library joins from several stored ones, and could not."""

    @property
    def is_clean(self) -> bool:
        """Whether the library took every tensor and lacked none."""
        return not (self.not_checked or self.refusal or self.missing or self.unexpected or self.mismatched)
