"""The options that only the command line has. Those that Python shares are in each command's own folder."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Format, Option, OptionError, Options, declared_options, flag

_OUTPUT, _WATCHING = "Output", "Watching"


@dataclass(frozen=True, kw_only=True)
class Output(Options):
    """Where the report goes, and in what format."""

    format: Format | None = flag(
        None,
        "One of table, json, markdown, junit, github or html. The default is table, or follows the suffix of -o.",
        "FORMAT",
        _OUTPUT,
    )
    output: str | None = flag(None, "Write the report to this file.", "FILE", _OUTPUT, short="-o")
    quiet: bool = flag(False, "Show only errors and warnings, and no progress.", panel=_OUTPUT, short="-q")


@dataclass(frozen=True, kw_only=True)
class Listing(Options):
    """Which rows of a report are shown. `listing_options` fills in `{rows}` and `{keys}`."""

    all: bool = flag(False, "List every {rows}.", panel=_OUTPUT)
    sort: str | None = flag(
        None,
        "Sort the rows by KEY, largest first, or by -KEY, smallest first. The keys are {keys}.",
        "KEY",
        _OUTPUT,
    )
    top: int | None = flag(None, "List only the first N rows.", "N", _OUTPUT, low=1)


@dataclass(frozen=True, kw_only=True)
class Drawing(Options):
    """The diagram that `gradients` and `graph` can write beside their report."""

    draw: str | None = flag(None, "Also draw a diagram, to a .svg or .dot file.", "FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draw is not None and not self.draw.lower().endswith((".svg", ".dot")):
            raise OptionError("draw", f"{self.draw}: the name must end in .svg or .dot")


@dataclass(frozen=True, kw_only=True)
class RunModes(Options):
    """The forms of `run` that print no report."""

    print_last_good: bool = flag(False, "Print only the checkpoint to resume from; exit 1 if there is none.")
    watch: bool = flag(False, "Follow a live run, and print each new finding.", panel=_WATCHING)
    interval: float = flag(2, "Seconds between checks of the folder.", "SECONDS", _WATCHING, low=0.01, high=86400)
    exit_on_fail: bool = flag(False, "Exit 1 once a finding reaches --fail-on.", panel=_WATCHING)


def listing_options(rows: str, keys: str) -> list[Option]:
    """Returns `--all`, `--sort` and `--top`, with help that says what the rows are and what they can be sorted by."""
    return [
        option._replace(spec=option.spec._replace(help=option.spec.help.format(rows=rows, keys=keys)))
        for option in declared_options(Listing)
    ]
