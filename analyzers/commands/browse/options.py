"""The options of `browse`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Selection, argument, flag


@dataclass(frozen=True, kw_only=True)
class BrowseOptions(Selection):
    """The function opens no screen. It needs `first`, and reports the first checkpoint in which that holds."""

    path: str = argument("A checkpoint, or the folder that a training job wrote to.", "PATH")
    first: str | None = flag(
        None,
        "Instead of browsing, report the first checkpoint in which a condition such as 'nan > 0' holds.",
        "CONDITION",
    )
