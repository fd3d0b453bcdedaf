"""Names the settings that differ from those of the run given with `--against`."""

from tfdebug.analyzers.commands.run.report import Against, RunReport, SettingChange, setting_text
from tfdebug.analyzers.commands.run.rule_traits import REGRESSION, RUNS_PART
from tfdebug.analyzers.commands.run.several.differences import find_differences
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.loaders.training.runs.find import RunFolder
from tfdebug.loaders.training.runs.settings import read_settings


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
    elif differences.unmatched:
        report.skipped.append(Skipped("settings", f"{differences.unmatched:,} were found in only one of the runs"))
    for finding in report.findings:
        if finding.rule in (REGRESSION, RUNS_PART):
            finding.message += f" {_what_differs(against)}" if differences.compared else ""
            finding.advice = _what_to_try(against)


def _what_differs(against: Against) -> str:
    if not against.settings:
        return f"The runs have the same values for the {counted(against.settings_compared, 'setting')} found in both."
    changes = [
        f"{each.name} ({setting_text(each.value)} against {setting_text(each.other)})" for each in against.settings
    ]
    return f"The settings differ in {listed(changes)}."


def _what_to_try(against: Against) -> str:
    if not against.settings_compared:
        return "No setting was found in both runs, so compare the commands, the data and the code."
    if not against.settings:
        return "If the runs should be identical, the cause is in the data, the code or the hardware."
    first, *rest = against.settings
    if first.name.endswith("seed") and not rest:
        return "Only the seed differs, so run another seed of each before blaming the code."
    more = ", and then the others one at a time" if rest else ""
    return f"Unless the change was intended, set {first.name} back to {setting_text(first.other)}{more}."
