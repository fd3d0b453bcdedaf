"""The edits that mend a finding. A rule attaches one to its hit, and `tfdebug fix` applies it to the hit's tensors."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from tfdebug.loaders.tensors.checkpoint import Defect

FixKind = Literal["safe", "donor"]
"""A safe fix is applied by default. One of the other kind takes values from the checkpoint that `--from` names."""


class Fix(Struct, frozen=True):
    """The base of every edit."""

    @property
    def kind(self) -> FixKind | None:
        """How the fix is offered; None if applying it is bound to be an error."""
        return "safe"


class Rename(Fix, frozen=True):
    """Gives tensors new names."""

    names: Mapping[str, str]
    removed: str
    """What the names lose, as it reads in a sentence."""
    collides: bool

    @property
    def kind(self) -> FixKind | None:
        return None if self.collides else "safe"


class EditConfig(Fix, frozen=True):
    """Sets keys in a component's config."""

    prefix: str
    values: Mapping[str, int | None]
    """The values by dotted key, such as `text_config.vocab_size`. None deletes a key."""


class Untie(Fix, frozen=True):
    """Sets keys of a component's config to false, and stores the tensors that its loader then no longer fills."""

    prefix: str
    keys: Sequence[str]
    copies: Mapping[str, str]
    """For each name to store, the tensor that it was tied to."""


class Renumber(Fix, frozen=True):
    """Replaces position ids with the integers that count up from `first`."""

    first: int


class Rewrite(Fix, frozen=True):
    """Changes no tensor. The fault lies in an index or a pickle, and writing the files anew leaves it behind."""

    outcome: str
    """The sentence for the report."""
    defect: Defect | None = None


class Restore(Fix, frozen=True):
    """Takes tensors from a donor."""

    defect: Defect | None = None
    """The damage that lost them. If it names no tensor, all that the donor has and the model lacks are taken."""

    @property
    def kind(self) -> FixKind | None:
        return "donor"
