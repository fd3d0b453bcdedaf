"""Chooses the metrics that a report charts."""

from collections.abc import Iterator, Sequence
from typing import get_args

from tfdebug.analyzers.commands.dynamics.downsample import downsample
from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.report import CurveKind, StoredCurve
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.wording import listed
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.column_names import words
from tfdebug.loaders.training.logs.log import MAX_CHOICES_SHOWN, Log, Series
from tfdebug.loaders.training.logs.roles import Role, role_of

_MAX_EVAL_CURVES = 12
_MAX_CURVES_OF_A_ROLE = 4
"""How many share a chart by default. A detector logs a score for each of 80 classes."""


def stored_curves(history: History, asked: Sequence[str]) -> list[StoredCurve]:
    """Returns the curves that have a role, and those whose names match one of the `asked` globs, downsampled."""
    drawn: dict[tuple[str, bool], StoredCurve] = {}
    for series, kind in (*_with_a_role(history), *((series, "metric") for series in _matching(history.log, asked))):
        if series and len(series.values) and (key := (series.name, kind == "other_loss")) not in drawn:
            drawn[key] = downsample(series, kind)
    return list(drawn.values())


def _with_a_role(history: History) -> Iterator[tuple[Series | None, CurveKind]]:
    log, other = history.log, history.other
    yield history.logged_loss, "loss"
    yield other.loss if other else None, "other_loss"
    yield from ((series, "eval_loss") for series in log.eval_losses[:_MAX_EVAL_CURVES])
    yield log.learning_rate, "learning_rate"
    yield log.grad_norm, "grad_norm"
    yield log.batch_size, "batch_size"
    yield log.reward, "reward"
    yield from ((series, "loss_term") for series in log.loss_terms[:_MAX_CURVES_OF_A_ROLE])
    for role in get_args(Role):
        own = sorted((each for each in log.metrics if role_of(each.name) == role), key=lambda s: len(words(s.name)))
        yield from ((series, role) for series in own[:_MAX_CURVES_OF_A_ROLE])


def _matching(log: Log, asked: Sequence[str]) -> list[Series]:
    """Returns the metrics that the globs match, in any letter case. Raises an error for a glob that matches none."""
    matches = []
    for glob in asked:
        is_match = globs.matcher([glob.casefold()])
        if not (own := [series for series in log.metrics if is_match(series.name.casefold())]):
            names = listed([repr(series.name) for series in log.metrics], most=MAX_CHOICES_SHOWN)
            raise TfdebugError(f"--metric {glob!r} matches none of {names}")
        matches += own
    return matches
