"""Converts energy to emissions and money, by the user's own factors, and formats such quantities."""

from tfdebug.analyzers.commands.energy.options import PowerOptions
from tfdebug.analyzers.commands.energy.report import Basis, Consumption, Factors
from tfdebug.analyzers.core.wording import number


def factors_of(options: PowerOptions) -> Factors:
    """Returns the factors that the user gave, for the report."""
    return Factors(
        watts=options.stated_watts, pue=options.pue, grid_intensity=options.grid_intensity, price=options.price
    )


def consumption(basis: Basis, seconds: float, kwh: float, options: PowerOptions) -> Consumption:
    """Returns an amount of energy with the facility's energy, the emissions and the cost that follow from it."""
    billed = kwh * (options.pue or 1)
    return Consumption(
        basis=basis,
        seconds=seconds,
        kwh=kwh,
        facility_kwh=None if options.pue is None else billed,
        co2e_kg=None if options.grid_intensity is None else billed * options.grid_intensity / 1000,
        cost=None if options.price is None else billed * options.price,
    )


def energy_text(kwh: float) -> str:
    return f"{number(kwh)} kWh" if kwh >= 0.1 else f"{number(1000 * kwh)} Wh"


def mass_text(kg: float) -> str:
    return f"{number(kg)} kg" if kg >= 1 else f"{number(1000 * kg)} g"


def money_text(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 0.1 else number(cost)


def time_text(seconds: float) -> str:
    if seconds >= 3600:
        return f"{number(seconds / 3600)} h"
    if seconds >= 60:
        return f"{number(seconds / 60)} min"
    return f"{number(seconds)} s"


def consumption_text(spent: Consumption) -> str:
    """Formats a consumption, as in "1.2 kWh in 2 h (measured)"."""
    return f"{energy_text(spent.kwh)} in {time_text(spent.seconds)} ({spent.basis})"
