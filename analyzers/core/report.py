"""The records that every command's report shares. Their fields are the JSON keys, and so a public contract."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar, Final, Literal

from msgspec import Struct, field, structs

from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.fixes import FixKind
from tfdebug.analyzers.core.options import FailOn, Format
from tfdebug.analyzers.core.version import VERSION
from tfdebug.analyzers.core.wording import printable
from tfdebug.loaders.types import PathLike

SCHEMA_VERSION: Final = 1

Severity = Literal["info", "warning", "error"]
SEVERITY_RANK: dict[str, int] = {"info": 0, "warning": 1, "error": 2}
Verdict = Literal["pass", "warn", "incomplete", "fail"]

UNREAD = "values"
"""The `check` under which a report lists what went unread: files, tensors, bytes or rows."""
UNPAIRED = "other-weights"
"""The `check` under which `compare` lists the weights that only one side has beside its model."""


class Facts(Struct, frozen=True, kw_only=True):
    """The part of a finding's evidence that other code acts on, with its types.

    Each field that is set is stored under its own name in `evidence`, so the names are JSON keys.
    """

    metric: str | None = None
    """The logged metric that shows the fault."""
    lasts: bool | None = None
    """Whether the fault goes on to the end of the log. A failure that leaves this unset does."""
    in_evaluation: bool | None = None
    """Whether only an evaluation shows the fault, so that the training itself is sound."""
    in_other_metric: bool | None = None
    """Whether only a metric beside the losses shows it, which says the same."""
    lasts_from: int | None = None
    """The step from which the fault lasts, if it showed before that, briefly or in another metric."""
    diverged_at: int | None = None
    """The step at which the loss began to climb, if that was before the finding's own."""
    steps: Sequence[int] | None = None
    """The steps of a fault that came several times."""
    classes: int | None = None
    """The number of classes or tokens for which the loss is at chance."""
    nan: int | None = None
    """The number of NaN values in the first tensor."""
    inf: int | None = None
    """The number of infinite values in the first tensor."""
    median_cosine: float | None = None
    """The cosine that the model's other matrices keep with their old values."""
    first_name: str | None = None
    """The tensor or module in which a recording saw the first NaN or Inf."""
    first_kind: str | None = None
    """What `first_name` is: a weight, an input, an output, the loss or a gradient."""
    blocks: Sequence[str] | None = None
    """The blocks that show the fault."""
    checkpoints: Sequence[str] | None = None
    """The names of the run's checkpoints that show the fault."""

    def as_evidence(self) -> dict[str, Any]:
        """Returns the fields that are set, by name."""
        return {name: value for name, value in structs.asdict(self).items() if value is not None}


class Finding(Struct, kw_only=True):
    """One cause, with all the tensors that show it."""

    rule: str
    severity: Severity
    tensors: list[str] = field(default_factory=list)
    step: int | None = None
    files: list[str] = field(default_factory=list)
    line: int | None = None
    """The line in the first of `files`, for a finding in source code."""
    message: str
    advice: str
    evidence: dict[str, Any] = field(default_factory=dict)
    """The statistics behind the message; of the first tensor, where there are several."""
    suppressed: Literal["waiver", "baseline"] | None = None
    follows: str | None = None
    """In a run: the rule of the first finding in the chain of causes that this one continues."""
    fix: FixKind | None = None
    """Whether `tfdebug fix` mends it: by default (`safe`), or with `--from` (`donor`)."""

    @property
    def facts(self) -> Facts:
        """The typed part of `evidence`."""
        return Facts(**{name: value for name, value in self.evidence.items() if name in Facts.__struct_fields__})

    def of_run(self, name: str) -> "Finding":
        """Returns a copy that names its run, for a report of several."""
        return structs.replace(self, message=f"{name}: {self.message}", evidence=self.evidence | {"run": name})


class Skipped(Struct, frozen=True):
    """A check that lacked its input."""

    check: str
    reason: str


class SourceFile(Struct):
    path: str
    format: str
    bytes: int


class Waiver(Struct, frozen=True, forbid_unknown_fields=True):
    """Accepts a rule's findings on some tensors, or on all if none are named."""

    rule: str
    reason: str
    tensors: tuple[str, ...] = ()


class Policy(Struct, frozen=True, kw_only=True):
    """The settings that turn measurements into a verdict."""

    fail_on: FailOn = "error"
    allow_incomplete: bool = False
    load: bool = False
    """Whether `inspect` has the model's own library load it, as with `--load`."""
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    rules: dict[str, dict[str, str | float]] = field(default_factory=dict)
    """The `severity` and the thresholds of each rule that the policy file mentions."""
    waivers: tuple[Waiver, ...] = ()
    config: str | None = None
    baseline: str | None = None
    passed_over: tuple[str, ...] = ()
    """Policy files that were not used, because they lie within what is being judged."""

    def runs(self, rule: str) -> bool:
        """Returns whether `select` and `ignore` leave this rule in force."""
        return rule not in self.ignore and (not self.select or rule in self.select)


class Deduction(Struct):
    rule: str
    points: int


class Summary(Struct, kw_only=True):
    headline: str = ""
    """The result in one sentence."""
    health_score: int | None = None
    """100 less the deductions; null if the check was incomplete and found no error. The gate never uses it."""
    deductions: list[Deduction] = field(default_factory=list)
    other_weights: list[str] = field(default_factory=list)
    """Sets of weights in a folder that were not judged."""


class Report(Struct, kw_only=True, tag_field="command"):
    """What every command reports."""

    schema_version: int = SCHEMA_VERSION
    tfdebug_version: str = VERSION
    inputs: list[str]
    """The paths as they were given."""
    sources: list[SourceFile] = field(default_factory=list)
    verdict: Verdict = "incomplete"
    complete: bool = False
    exit_code: int = exit_codes.COULD_NOT_JUDGE
    error: str | None = None
    """Why nothing could be judged; only for one of several paths."""
    policy: Policy = field(default_factory=Policy)
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)

    takes_many: ClassVar[bool] = False
    """Whether its inputs are alike, as dumps or ranks are, and not one set against another."""

    @property
    def command(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def active_findings(self) -> list[Finding]:
        """The findings that no waiver or baseline suppresses."""
        return [finding for finding in self.findings if not finding.suppressed]

    @property
    def unread(self) -> list[str]:
        """What went unread, and why. A report is complete if nothing did."""
        return [each.reason for each in self.skipped if each.check == UNREAD]

    def fails_gate(self, finding: Finding) -> bool:
        """Returns whether a finding is severe enough to make the exit code 1."""
        floor = SEVERITY_RANK.get(self.policy.fail_on)
        return floor is not None and not finding.suppressed and SEVERITY_RANK[finding.severity] >= floor

    @property
    def tables(self) -> list[str]:
        """The names that `rows` takes."""
        from tfdebug.analyzers.core.tables import table_names

        return table_names(self)

    def rows(self, table: str = "findings") -> list[dict[str, Any]]:
        """Returns one of the report's tables as flat dicts, which `pandas.DataFrame` takes."""
        from tfdebug.analyzers.core.tables import table_rows

        return table_rows(self, table)

    def render(self, format: Format = "table", *, all: bool = False) -> str:
        """Returns what the command prints in this format. With `all`, it lists every row and finding."""
        return str(_presenter().render(self, format, all=all))

    def save(self, path: PathLike, format: Format | None = None, *, all: bool = False) -> None:
        """Writes the report in this format, or in the one that the suffix names: .json, .html, .md, .xml, or else text.

        The file appears whole or not at all, and never replaces an input or a file of a checkpoint.
        """
        _presenter().save(self, path, format, all=all)

    def __str__(self) -> str:
        return self.render().rstrip("\n")

    def __repr__(self) -> str:
        return printable(f"<{type(self).__name__} {self.verdict.upper()}: {self.summary.headline}>")

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """Shows the text in IPython's terminal, or the short form within a list or a dict."""
        printer.text(repr(self) if len(printer.stack) > 1 else str(self))

    def _repr_html_(self) -> str:
        """Shows the HTML report in Jupyter."""
        return str(_presenter().notebook_html(self))


def _presenter() -> Any:
    """Returns the module that shows and saves a report.

    This is the one place where the analyzers reach up to `cli`. They never do so themselves: only a caller's `print`,
    `render` or `save` leads here.
    """
    return import_module("tfdebug.cli.in_python")
