"""Picks one of the runs that an input holds, and words what the report says about that."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.log import alternatives


class UnknownRunError(TfdebugError):
    """The input is sound, and holds no run of the name that `--run` gives."""


class NamedRun(Struct, kw_only=True):
    """What a run can be chosen by."""

    name: str
    aliases: tuple[str, ...] = ()
    """What else `--run` accepts. The first is its id, if it has one."""
    started: float = 0.0
    """When it started, in any unit that the runs of one input share."""


R = TypeVar("R", bound=NamedRun)


def matching_runs(runs: Sequence[R], wanted: str | None, origin: str) -> list[R]:
    """Returns the runs that `wanted` names, the newest first. Of a tie, the later is newer.

    Returns all if `wanted` is None, or if no run has a name. `load_log` reports the latter, for every format.
    """
    runs = sorted(runs, key=lambda run: run.started)[::-1]
    if wanted is None or not any(run.name for run in runs):
        return list(runs)
    folded = wanted.strip().rstrip("/").casefold()
    found = [run for run in runs if wanted in (run.name, *run.aliases)]
    found = found or [run for run in runs if folded in map(str.casefold, (run.name, *run.aliases))]
    if found:
        return found
    raise UnknownRunError(f"{origin}: no run is named {wanted!r}; choose {listed_runs(runs)} with --run")


def listed_runs(runs: Sequence[NamedRun]) -> str:
    """Returns the runs as alternatives in a sentence. Those that share a name come with their ids."""
    counts = Counter(run.name for run in runs)
    return alternatives(
        [f"{run.name!r} ({run.aliases[0]})" if run.aliases and counts[run.name] > 1 else repr(run.name) for run in runs]
    )


def choice_remarks(chosen: NamedRun, runs: Sequence[NamedRun], wanted: str | None, default: str) -> list[str]:
    """Returns the remark that names the run, if there were several. `default` says which is taken without `--run`."""
    if len(runs) < 2:
        return []
    if wanted is None:
        others = [run for run in matching_runs(runs, None, "") if run is not chosen]
        return [f"Of {len(runs):,} runs, {default} was read: {chosen.name!r}. Use --run to read {listed_runs(others)}."]
    if (namesakes := len(matching_runs(runs, wanted, ""))) > 1:
        run_id = "".join(f": {alias}" for alias in chosen.aliases[:1])
        return [f"Of {namesakes:,} runs named {wanted!r}, {default} was read{run_id}."]
    return [f"Of {len(runs):,} runs, {chosen.name!r} was read."]
