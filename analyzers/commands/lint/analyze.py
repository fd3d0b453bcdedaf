"""Runs the rules on each script in turn, and keeps only what they found."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import structs

from tfdebug.analyzers.commands.lint.options import LintOptions
from tfdebug.analyzers.commands.lint.report import LintReport
from tfdebug.analyzers.commands.lint.rules import RULES
from tfdebug.analyzers.commands.lint.script import Script
from tfdebug.analyzers.commands.lint.suppressions import Suppressions
from tfdebug.analyzers.commands.lint.syntax_tree import PastLimitError
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import SEVERITY_RANK, Skipped
from tfdebug.analyzers.core.rule import Hit, Rule
from tfdebug.analyzers.core.wording import counted
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.scripts import Code, find_scripts, load_code

_TRIGGER_WORDS = (("backward",), ("weights_only",), (".step()",), ("state_dict", "save"), ("ntropy", "oftmax"))
"""Sets of words, one of which a file must hold in full for any rule to fire. Most files hold none.

Two lack their first letter, to match both `cross_entropy` and `CrossEntropyLoss`.
"""

_HitsByRule = dict[str, list[Hit]]
"""The hits in all files, by the name of their rule."""


def analyze(options: LintOptions, gate: Gate, pool: Pool) -> LintReport:
    inputs = Inputs(options.labels, gate)
    paths = options.paths
    failures: list[str] = []
    scripts = {fs.real(script): script for path in paths for script in find_scripts(path, failures)}
    if not scripts:
        raise TfdebugError(failures[0] if failures else f"{', '.join(paths)}: holds no Python script or notebook")
    report = LintReport(inputs=inputs.labels)
    found: _HitsByRule = defaultdict(list)
    uses_torch = False
    for path in scripts.values():
        try:
            code = load_code(path)
            hits = list(_hits(code, report))
        except TfdebugError as error:
            failures.append(str(error))
            continue
        for rule, hit in hits:
            found[rule].append(hit)
        inputs.list_files([StoredFile(code.file, "notebook" if code.notebook else "Python")])
        if code.text:
            report.summary.lines += code.text.removesuffix("\n").count("\n") + 1
        uses_torch = uses_torch or "torch" in code.text
    for failure in failures:
        inputs.mark_unread(failure)
    if inputs.sources and not uses_torch:
        report.skipped.append(Skipped("other frameworks", "no file mentions torch, and the rules know only PyTorch"))
    inputs.finish(report, map(_replaying, RULES), found)
    report.findings.sort(key=lambda f: (bool(f.suppressed), -SEVERITY_RANK[f.severity], f.files, f.line or 0))
    unread = f"; {len(failures):,} could not be checked" if failures else ""
    checked = f"{count_findings(report).capitalize()} in {counted(len(report.sources), 'file')}{unread}."
    report.summary.headline = checked if report.sources else "No file could be checked."
    return report


def _hits(code: Code, report: LintReport) -> Iterator[tuple[str, Hit]]:
    """Yields each unsuppressed hit in one file with its rule's name, and updates the summary's counts."""
    if not any(all(word in code.text for word in words) for words in _TRIGGER_WORDS):
        return
    try:
        script = Script(code.tree)
    except PastLimitError as error:
        raise TfdebugError(f"{code.file.path}: past the limit of {error}") from error
    if script.calls_named["backward"] or script.calls_named["manual_backward"]:
        report.summary.training_files += 1
    hits = {(rule.name, hit.line or 1): hit for rule in RULES for hit in rule.check(script) if isinstance(hit, Hit)}
    suppressions = Suppressions(code.text if hits else "")
    for (rule, code_line), hit in hits.items():
        if suppressions.cover(rule, code_line):
            report.summary.silenced += 1
        else:
            place, line = code.locate(code_line)
            yield rule, structs.replace(hit, message=f"{place}: {hit.message}", files=[code.file.path], line=line)


def _replaying(rule: Rule[Script]) -> Rule[_HitsByRule]:
    """Returns a rule that yields the hits that this one has already found.

    The gate runs each rule once, and by then the syntax trees are gone.
    """
    return Rule(rule.name, rule.severities, lambda found: found[rule.name])
