"""The view of `energy`: the totals, each with what it rests on, and a row for each GPU."""

from collections.abc import Callable, Mapping, Sequence

from tfdebug.analyzers.commands.energy.costs import energy_text, mass_text, money_text, time_text
from tfdebug.analyzers.commands.energy.report import Consumption, EnergyReport, Factors, GpuStats
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.cli.views import Presentation
from tfdebug.cli.views.ranking import note_on_rest
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Sparkline, Table, prioritized_columns

_MAX_GPUS = 16


def page(report: EnergyReport, presentation: Presentation) -> Page:
    summary = report.summary
    if summary.total is None:
        return Page([], [])
    sections: list[Section] = [totals({"Total": summary.total}, summary.factors, summary.remarks)]
    if not report.gpus:
        return Page([], sections)
    shown = report.gpus[: None if presentation.spacious or presentation.listing.all else _MAX_GPUS]
    note = note_on_rest(len(shown), len(report.gpus))
    columns = prioritized_columns({"GPU": 0, "Energy": 0, "Mean W": 1, "Peak W": 3, "Missing": 2, "Power over time": 4})
    sections.append(Table("GPUs", columns, list(map(_cells, shown)), note))
    subtitle = [counted(sum(gpu.readings for gpu in report.gpus), "reading")]
    if models := list(dict.fromkeys(gpu.model for gpu in report.gpus if gpu.model)):
        subtitle.append(listed(models))
    return Page(subtitle, sections)


def totals(parts: Mapping[str, Consumption], factors: Factors, remarks: Sequence[str]) -> Table:
    """Returns the table of time, energy, emissions and cost, with a column for each of the `parts`."""
    rows: list[list[Cell]] = [
        ["time", *(time_text(part.seconds) for part in parts.values()), None],
        [
            "GPUs",
            *(f"{energy_text(part.kwh)} {part.basis}" for part in parts.values()),
            _factor_text("{:,.10g} W", factors.watts),
        ],
    ]
    derived: list[tuple[str, str, Callable[[float], str], str | None]] = [
        ("facility", "facility_kwh", energy_text, _factor_text("PUE {:g}", factors.pue)),
        ("CO2e", "co2e_kg", mass_text, _factor_text("{:g} g/kWh", factors.grid_intensity)),
        ("cost", "cost", money_text, _factor_text("{:g} per kWh", factors.price)),
    ]
    for title, key, text, factor in derived:
        if factor:
            rows.append([title, *(f"{text(getattr(part, key) or 0)} estimated" for part in parts.values()), factor])
    flags = {"--pue": factors.pue, "--grid-intensity": factors.grid_intensity, "--price": factors.price}
    lacking = [flag for flag, value in flags.items() if value is None]
    notes = list(remarks)
    if factors.watts is None:
        notes.append("CPUs, memory and the rest of the machine are not counted.")
    if lacking:
        notes.append(f"Not given: {listed(lacking)}.")
    return Table("Energy", [Column(""), *map(Column, parts), Column("Given", 1)], rows, " ".join(notes))


def _factor_text(form: str, factor: float | None) -> str | None:
    return None if factor is None else form.format(factor)


def _cells(gpu: GpuStats) -> list[Cell]:
    energy = "unknown" if gpu.kwh is None else energy_text(gpu.kwh)
    missing = time_text(gpu.missing_seconds) if gpu.missing_seconds else None
    return [gpu.name, energy, gpu.mean_watts, gpu.peak_watts, missing, Sparkline(gpu.watts)]
