"""Names the settings that differ from those of the run given with `--against`."""

import re

from tfdebug.analyzers.commands.run.report import Against, RunReport, SettingChange, setting_text
from tfdebug.analyzers.commands.run.several.differences import find_differences
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.loaders.training.runs.find import RunFolder
from tfdebug.loaders.training.runs.settings import read_settings

_RULES = ("regression", "runs-part")
_ADVICE_TO_SEARCH = re.compile(r" ?[^.]*what differs[^.]*\.")
"""Matches the sentence with which those rules send the user to look, since they see no settings themselves."""


def add_settings(report: RunReport, folder: RunFolder, other: RunFolder, stored_run: str | None) -> None:
    """Lists the settings that differ in the report's `against`, and names them in the findings on the two runs."""
    assert report.against is not None
    against = report.against
    differences = find_differences([read_settings(folder, stored_run), read_settings(other)])
    ours, theirs = differences.by_run
    against.settings = [SettingChange(name, ours.get(name), theirs.get(name)) for name in differences.names]
    against.settings_compared = differences.compared
    if not differences.compared:
        report.skipped.append(Skipped("settings", "no setting was found in both runs"))
        return
    if differences.unmatched:
        report.skipped.append(Skipped("settings", f"only one of the runs states {differences.unmatched:,} of them"))
    for finding in report.findings:
        if finding.rule in _RULES:
            finding.message += f" {_what_differs(against)}"
            finding.advice = _ADVICE_TO_SEARCH.sub("", finding.advice).lstrip()
            finding.advice = f"{finding.advice} {_what_to_try(against)}".lstrip()
            finding.evidence["settings"] = differences.names


def _what_differs(against: Against) -> str:
    if not against.settings:
        return f"They agree in the {counted(against.settings_compared, 'setting')} that both state."
    changes = [
        f"{each.name} ({setting_text(each.value)} against {setting_text(each.other)})" for each in against.settings
    ]
    return f"The settings differ in {listed(changes)}."


def _what_to_try(against: Against) -> str:
    if not against.settings:
        return "If they were meant to be the same, the cause lies in the data, the code or the hardware."
    first, *rest = against.settings
    if first.name.endswith("seed") and not rest:
        return "Only the seed differs, so run another seed of each before blaming the code."
    more = ", and then the others one at a time" if rest else ""
    return f"Unless that was meant, set {first.name} back to {setting_text(first.other)}{more}."
