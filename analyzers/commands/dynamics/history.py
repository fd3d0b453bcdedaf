"""The subject of the rules: a log with all that was measured on it."""

import math

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.commands.dynamics.batch_size import find_batch_changes
from tfdebug.analyzers.commands.dynamics.non_finite import false_zeros, find_breakdown, is_centred
from tfdebug.analyzers.commands.dynamics.regression import compare_logs
from tfdebug.analyzers.commands.dynamics.reinforcement.collapse import solved_from
from tfdebug.analyzers.commands.dynamics.reinforcement.signals import find_signals
from tfdebug.analyzers.commands.dynamics.schedule import Break, Schedule, read_schedule
from tfdebug.analyzers.commands.dynamics.spikes import end_of_low_start
from tfdebug.analyzers.commands.dynamics.trend import MIN_CHANGE, find_plateaus
from tfdebug.analyzers.compute.curve import LEVEL_WINDOW, MIN_POINTS, Curve, finite_part
from tfdebug.analyzers.compute.series import Steps, count_trailing
from tfdebug.analyzers.core.wording import counted
from tfdebug.loaders.training.logs.log import Log, Series


class History:
    """A log's curves, schedule, plateaus and first NaN, and the steps that findings have explained so far."""

    def __init__(self, log: Log, other: Log | None = None, least_change: float = MIN_CHANGE) -> None:
        self.log, self.other = log, other
        self.logged_loss: Series | None = None
        """The training loss, with a NaN wherever the log hid one behind 0.0."""
        if log.loss:
            self.logged_loss = Series(
                log.loss.name, log.loss.steps, np.where(false_zeros(log), np.nan, log.loss.values)
            )
        self.loss = _curve(self.logged_loss)
        """The finite points of the training loss."""
        self.reward = _curve(log.reward)
        self.signals = find_signals(log)
        """The curves of reinforcement learning or preference training; empty for any other log."""
        self.grad_norm = _curve(log.grad_norm)
        self.rate = _finite(log.learning_rate)
        self.evaluations = [series for series in map(_finite, log.eval_losses) if series]
        self.is_centred = is_centred(log)
        self.breakdown = find_breakdown(log)
        self.schedule = read_schedule(self.rate, log.resumed_at) if self.rate else Schedule()
        self.plateaus = find_plateaus(self.loss, least_change) if self.loss and not self.is_centred else []
        self.batch_size = _finite(log.batch_size)
        self.batch_changes = find_batch_changes(self.batch_size, self.loss) if self.batch_size else []
        self.changes = compare_logs(log, other, self.signals) if other else None
        """How each metric differs from the other run's; None if there is no other run."""
        self.names_causes = True
        """Whether a failure's message names what led up to it: a break in the rate, or the climb before a NaN.

        `run` turns this off, and gives each its own finding.
        """
        self._explained: list[tuple[int, float]] = []
        if self.loss and not self.reward and (top := end_of_low_start(self.loss)):
            self.explain(self.loss.step(0), self.loss.step(top))
        self.solved_at = solved_from(self.signals)
        """The step by which the reward had risen to its highest for good. From then on, no gradient is no fault."""
        if self.solved_at is not None and self.grad_norm and (zeros := count_trailing(self.grad_norm.values == 0)):
            self.explain(max(self.solved_at, self.grad_norm.step(-zeros)))

    @property
    def all_losses(self) -> list[Curve]:
        """The training loss and its terms."""
        return list(filter(None, (self.loss, *map(_curve, self.log.loss_terms))))

    @property
    def _judged(self) -> Curve:
        """The curve that indices refer to: the loss, or the reward in a log without one."""
        curve = self.loss or self.reward
        assert curve is not None
        return curve

    def index_of(self, step: int) -> int:
        """Returns the index of the first judged point from a step on, or else of the last."""
        return min(int(np.searchsorted(self._judged.steps, step)), len(self._judged) - 1)

    def explain(self, first_step: int, last_step: float = math.inf) -> None:
        """Claims the steps that a finding accounts for, so that later rules leave the same cause alone."""
        self._explained.append((first_step, last_step))

    def attend_only_to(self, step: int) -> None:
        """Forgets what was explained, and limits the rules to the points around a step."""
        index = self.index_of(step)
        last = self._judged.step(min(index + LEVEL_WINDOW, len(self._judged) - 1))
        self._explained = [(-(2**62), self.lead_up(index)[0] - 1), (last + 1, math.inf)]

    def are_explained(self, steps: Steps) -> NDArray[np.bool_]:
        """Returns, for each step, whether a finding has claimed it."""
        firsts = np.sort([first for first, _ in self._explained])
        lasts = np.sort([last for _, last in self._explained])
        return np.searchsorted(firsts, steps, "right") > np.searchsorted(lasts, steps)

    def is_explained(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self._explained)

    def lead_up(self, index: int) -> tuple[int, int]:
        """Returns the first and last step within which to look for the cause of what the loss does at an index."""
        judged = self._judged
        reach = min(LEVEL_WINDOW, len(judged) // 20 + 1)
        return judged.step(max(index - reach, 0)), judged.step(min(index + 1, len(judged) - 1))

    def break_before(self, index: int) -> Break | None:
        """Returns the break in the learning rate that leads up to an index of the loss, if there is one."""
        first, last = self.lead_up(index)
        return next((each for each in self.schedule.breaks if each.previous_step < last and each.step >= first), None)

    def follows_restart(self, index: int) -> bool:
        """Whether a cyclical schedule restarts just before an index of the loss."""
        first, last = self.lead_up(index)
        return any(first <= step <= last for step in self.schedule.restarts)


def _finite(series: Series | None) -> Series | None:
    part = series and finite_part(series)
    return part if part and len(part.values) else None


def _curve(series: Series | None) -> Curve | None:
    part = _finite(series)
    return Curve(part) if part else None


def a_loss(history: History) -> str | None:
    """Returns why to skip a rule that needs a loss that measures progress, or None. For a rule's `needs`."""
    if history.loss is None:
        return "the log has no finite training loss"
    if history.log.objective == "adversarial":
        return "a GAN's losses do not measure progress"
    return "the loss is centred on 0, as in policy-gradient training" if history.is_centred else None


def enough_losses(history: History) -> str | None:
    """Returns why there are too few losses to judge a curve, or None. For a rule's `needs`."""
    is_reward = history.log.objective == "reward"
    count = len((history.reward if is_reward else history.loss) or ())
    points = counted(count, "reward") if is_reward else counted(count, "loss", "losses")
    return f"only {points} logged" if count < MIN_POINTS else None


def a_rate(history: History) -> str | None:
    """Returns why to skip a rule that needs the learning rate, or None. For a rule's `needs`."""
    return None if history.rate else "the log has no learning rate"


def a_gradient_norm(history: History) -> str | None:
    """Returns why to skip a rule that needs the gradient norm, or None. For a rule's `needs`."""
    return None if history.grad_norm else "the log has no finite gradient norm"
