"""The options of `browse`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Selection, argument, flag


@dataclass(frozen=True, kw_only=True)
class BrowseOptions(Selection):
    """The function opens no screen. It reports the first checkpoint in which the condition `first` holds."""

    path: str = argument("A checkpoint, or the folder that a training job wrote to.", "PATH")
    first: str | None = flag(
        None,
        "Open no screen; report the first checkpoint in which this holds, such as 'nan > 0' or 'rms > 2'.",
        "CONDITION",
    )
