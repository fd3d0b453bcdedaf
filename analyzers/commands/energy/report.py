"""The report of `energy`, and its part of the report of `run`. A figure whose factor was not given is None."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary

Basis = Literal["measured", "estimated"]


class Factors(Struct, kw_only=True):
    """As the user gave them."""

    watts: float | None = None
    """Of all the GPUs together."""
    pue: float | None = None
    grid_intensity: float | None = None
    """Grams of CO2e for a kWh."""
    price: float | None = None
    """Of a kWh, in any currency."""


class Consumption(Struct, kw_only=True):
    basis: Basis
    """Of `kwh`. The figures after it rest on stated factors, and are always estimates."""
    seconds: float
    kwh: float
    facility_kwh: float | None = None
    """`kwh` times the PUE."""
    co2e_kg: float | None = None
    """Of `facility_kwh`, or without a PUE of `kwh`. So is `cost`."""
    cost: float | None = None


class GpuStats(Struct, kw_only=True):
    name: str
    file: str
    model: str | None
    readings: int
    seconds: float
    """The time that its readings cover."""
    missing_seconds: float
    kwh: float | None
    """None if no two readings cover any time."""
    mean_watts: float | None
    peak_watts: float | None
    watts: list[float | None]
    """The mean over each of equal stretches of its log."""


class EnergySummary(Summary, kw_only=True):
    total: Consumption | None = None
    factors: Factors = field(default_factory=Factors)
    missing_kwh: float = 0
    """An estimate for the gaps, at each GPU's mean power. It is no part of `total`."""
    remarks: list[str] = field(default_factory=list)


class EnergyReport(Report, kw_only=True, tag="energy"):
    takes_many = True

    summary: EnergySummary = field(default_factory=EnergySummary)
    gpus: list[GpuStats] = field(default_factory=list)


class Spending(Struct, kw_only=True):
    """What a run drew."""

    total: Consumption
    after_fault: Consumption | None = None
    """From the first fault to the last step."""
    factors: Factors = field(default_factory=Factors)
    remarks: list[str] = field(default_factory=list)
