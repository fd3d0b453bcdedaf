"""Chooses the metrics that a report charts."""

from collections.abc import Collection, Iterator, Sequence
from typing import get_args

from tfdebug.analyzers.commands.dynamics.downsample import downsample
from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.report import CurveKind, StoredCurve, marked_steps
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import listed, valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.column_names import words
from tfdebug.loaders.training.logs.log import MAX_CHOICES_SHOWN, Log, Series
from tfdebug.loaders.training.logs.roles import Role, role_of

_MAX_EVAL_CURVES = 12
_MAX_CURVES_OF_A_ROLE = 4
"""How many share a chart by default. A detector logs a score for each of 80 classes."""
_ONLY_IF_NAMED = ("reward_spread", "truncation", "clipping", "mismatch")
"""The signals of a policy that say little until they are part of a finding."""


def stored_curves(history: History, asked: Sequence[str], findings: Sequence[Finding] = ()) -> list[StoredCurve]:
    """Returns the curves that have a role, that a finding names, or that match an `asked` glob, downsampled."""
    named = {name for finding in findings for name in marked_steps(finding)}
    others = [series for series in history.log.metrics if valid_text(series.name) in named]
    others += _matching(history.log, asked)
    drawn: dict[tuple[str, bool], StoredCurve] = {}
    for series, kind in (*_with_a_role(history, named), *((series, "metric") for series in others)):
        if series and len(series.values) and (key := (series.name, kind.startswith("other_"))) not in drawn:
            drawn[key] = downsample(series, kind)
    return list(drawn.values())


def _with_a_role(history: History, named: Collection[str]) -> Iterator[tuple[Series | None, CurveKind]]:
    log, other = history.log, history.other
    yield history.logged_loss, "loss"
    if other and log.reward and other.reward:
        yield other.reward, "other_reward"
    elif other:
        yield other.loss, "other_loss"
    yield from ((series, "eval_loss") for series in log.eval_losses[:_MAX_EVAL_CURVES])
    yield log.learning_rate, "learning_rate"
    yield log.grad_norm, "grad_norm"
    yield log.batch_size, "batch_size"
    yield log.reward, "reward"
    yield from ((series, "loss_term") for series in log.loss_terms[:_MAX_CURVES_OF_A_ROLE])
    for signal, curves in history.signals.items():
        most = 0 if signal.chart in _ONLY_IF_NAMED else _MAX_CURVES_OF_A_ROLE
        for series in (*curves[:most], *(each for each in curves if valid_text(each.name) in named)):
            yield series, signal.chart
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
