"""From energy to emissions and money, by the user's own factors; and how such figures read."""

from tfdebug.analyzers.commands.energy.options import PowerOptions
from tfdebug.analyzers.commands.energy.report import Basis, Consumption, Factors
from tfdebug.analyzers.core.wording import number


def factors_of(options: PowerOptions) -> Factors:
    return Factors(
        watts=options.stated_watts, pue=options.pue, grid_intensity=options.grid_intensity, price=options.price
    )


def consumption(basis: Basis, seconds: float, kwh: float, options: PowerOptions) -> Consumption:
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
    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{number(seconds / size)} {unit}"


def consumption_text(spent: Consumption) -> str:
    return f"{energy_text(spent.kwh)} in {time_text(spent.seconds)} ({spent.basis})"
