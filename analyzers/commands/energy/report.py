"""The report of `energy`, and its part of the report of `run`. A quantity is null if its factor was not given."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary

Basis = Literal["measured", "estimated"]


class Factors(Struct, kw_only=True):
    """The factors that the user gave."""

    watts: float | None = None
    """The stated draw of all the GPUs together."""
    pue: float | None = None
    """The power usage effectiveness: the facility's power divided by that of its machines."""
    grid_intensity: float | None = None
    """The grid's emissions, in grams of CO2e for each kWh."""
    price: float | None = None
    """The price of one kWh, in any currency."""


class Consumption(Struct, kw_only=True):
    """The energy that was drawn over some time, with its emissions and cost."""

    basis: Basis
    """Whether `kwh` was measured. The quantities after it rest on stated factors, and are always estimates."""
    seconds: float
    kwh: float
    facility_kwh: float | None = None
    """`kwh` times the PUE."""
    co2e_kg: float | None = None
    """The emissions from `facility_kwh`, or from `kwh` if no PUE was given."""
    cost: float | None = None
    """The price of `facility_kwh`, or of `kwh` if no PUE was given."""


class GpuStats(Struct, kw_only=True):
    """The energy and power of one GPU in a power log."""

    name: str
    file: str
    model: str | None
    readings: int
    seconds: float
    """The time that its readings cover."""
    missing_seconds: float
    """The time within its log for which it has no readings."""
    kwh: float | None
    """Its energy. Null if no two readings cover any time."""
    mean_watts: float | None
    peak_watts: float | None
    watts: list[float | None]
    """Its mean power in each of a series of equal periods that span its log."""


class EnergySummary(Summary, kw_only=True):
    total: Consumption | None = None
    factors: Factors = field(default_factory=Factors)
    missing_kwh: float = 0
    """An estimate of the energy in the gaps, at each GPU's mean power. It is not included in `total`."""
    remarks: list[str] = field(default_factory=list)


class EnergyReport(Report, kw_only=True, tag="energy"):
    takes_many = True

    summary: EnergySummary = field(default_factory=EnergySummary)
    gpus: list[GpuStats] = field(default_factory=list)


class Spending(Struct, kw_only=True):
    """The energy that a training run drew."""

    total: Consumption
    after_fault: Consumption | None = None
    """The part from the first fault to the last step."""
    factors: Factors = field(default_factory=Factors)
    remarks: list[str] = field(default_factory=list)
