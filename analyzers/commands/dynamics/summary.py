"""Summarises a run: its statistics, and its result in one sentence."""

import numpy as np

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.reinforcement.levels import mean_ends
from tfdebug.analyzers.commands.dynamics.reinforcement.signals import MARGIN, PAIR_ACCURACY, REWARD_PART
from tfdebug.analyzers.commands.dynamics.report import DynamicsReport, DynamicsSummary, Trend
from tfdebug.analyzers.commands.dynamics.trend import find_convergence, find_trend, levels_at_ends
from tfdebug.analyzers.compute.curve import MIN_POINTS, Curve
from tfdebug.analyzers.core.gate import count_findings
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import listed, number, percent, valid_text
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.logs.roles import total_rewards

_EVENTS = {
    "non-finite": "NaN or Inf appears at step {:,}",
    "divergence": "The loss diverges at step {:,}",
    "not-learning": "Nothing is learned from step {:,}",
    "resume-jump": "The loss jumps at the resume at step {:,}",
    "suspicious-loss": "The loss is suspiciously low from step {:,}",
    "logit-growth": "The attention logits grow from step {:,}",
    "adversarial-imbalance": "One side of the GAN wins from step {:,}",
    "policy-collapse": "The policy collapses at step {:,}",
    "reward-collapse": "The reward collapses at step {:,}",
    "no-gradient": "The gradients stop at step {:,}",
    "lr-zero": "The learning rate drops to 0 at step {:,}",
    "lr-discontinuity": "The learning rate leaves its schedule at step {:,}",
    "loss-spike": "The loss spikes at step {:,}",
    "overfitting": "The model overfits after step {:,}",
    "regression": "The run falls behind the other run from step {:,}",
}
"""The headline's opening for each rule whose finding can lead it."""


def summarise(history: History) -> DynamicsSummary:
    """Returns the statistics of a run that do not depend on the findings."""
    log, loss = history.log, history.loss
    summary = DynamicsSummary(
        lr_schedule=history.schedule.shape,
        warmup_end=history.schedule.warmup_end,
        peak_lr=float(history.rate.values.max()) if history.rate else None,
        median_grad_norm=median(history.grad_norm.values) if history.grad_norm else None,
        overflows=int(np.count_nonzero(~np.isfinite(log.grad_norm.values))) if log.grad_norm else 0,
        plateaus=history.plateaus,
        batch_changes=history.batch_changes,
        resumed_at=log.resumed_at,
        run=log.run and valid_text(log.run),
        metrics=[valid_text(series.name) for series in log.metrics],
        lines=log.lines,
        remarks=[valid_text(remark) for remark in (*log.remarks, *_idle_parts(history))],
    )
    if (judged := log.judged) and len(judged.steps):
        summary.judged_metric = valid_text(judged.name)
        summary.loss_metric = summary.judged_metric if log.loss else None
        summary.points = len(judged.steps)
        summary.first_step, summary.last_step = int(judged.steps[0]), int(judged.steps[-1])
    summary.reward_metric = valid_text(history.reward.name) if history.reward else None
    if history.reward and not log.loss:
        summary.trend = find_trend(history.reward)
    if loss:
        best = int(np.argmin(loss.values))
        summary.first_loss = float(loss.values[0])
        summary.final_loss = median(loss.values[-loss.block_width :])
        summary.best_loss, summary.best_step = float(loss.values[best]), loss.step(best)
        summary.trend = find_trend(loss)
        if not history.is_centred and summary.trend != "unknown":
            summary.noise = loss.noise
            summary.convergence = find_convergence(loss, history.plateaus, summary.trend)
    if history.evaluations:
        first = history.evaluations[0]
        best = int(np.argmin(first.values))
        summary.best_eval_loss, summary.best_eval_step = float(first.values[best]), int(first.steps[best])
    return summary


def _idle_parts(history: History) -> list[str]:
    """Returns a remark on the parts of the reward that never vary. Sound runs have them too, so it is no finding."""
    parts = history.signals.get(REWARD_PART, ())
    idle = [part.name for part in parts if len(part.values) >= 2 * MIN_POINTS and not np.ptp(part.values)]
    return [f"nothing is learned from {listed(idle)}, which never {'vary' if idle[1:] else 'varies'}"] if idle else []


def conclude(report: DynamicsReport, history: History) -> None:
    """Corrects the summary's convergence from the findings, and adds the headline."""
    summary = report.summary
    rules = {finding.rule for finding in report.findings}
    onset = history.breakdown
    stays_non_finite = onset is not None and onset.ends_training
    if "divergence" in rules or stays_non_finite:
        summary.convergence = "diverged"
    elif summary.convergence == "converged" and rules & {"lr-zero", "no-gradient"}:
        summary.convergence = "stalled"
    first = next((f for f in report.active_findings if f.severity != "info" and f.rule in _EVENTS), None)
    event = _EVENTS[first.rule].format(first.step) if first else _describe_trend(summary, history)
    summary.headline = f"{event}: {count_findings(report)}."


def _describe_trend(summary: DynamicsSummary, history: History) -> str:
    """Describes the trend of the reward, the margin or the loss, for a headline with no finding to lead it."""
    if history.reward and len(history.reward) >= MIN_POINTS:
        is_reward = total_rewards([history.reward.name], or_scores=True)  # --loss may have named an accuracy
        subject = "The reward" if is_reward else valid_text(history.reward.name)
        return _describe_means(subject, history.reward.values)
    for margin in history.signals.get(MARGIN, ()):
        if len(margin.values) >= MIN_POINTS:
            return _describe_preferences(margin.values, history)
    if history.loss is None:
        return "There is no training loss to judge"
    if summary.trend == "unknown":
        return "Too few losses are logged to tell a trend"
    if history.log.objective == "adversarial":
        return "These are GAN losses, which do not measure progress"
    if history.is_centred:
        return "The loss is centred on 0, and does not measure progress"
    subject = "The evaluation loss" if history.log.objective == "evaluation" else "The loss"
    return _describe_curve(subject, history.loss, summary.trend)


def _describe_preferences(margins: Floats, history: History) -> str:
    sentence = _describe_means("The margin", margins)
    for accuracy in history.signals.get(PAIR_ACCURACY, [])[:1]:
        share = float(accuracy.values[-max(len(accuracy.values) // 10, 1) :].mean())
        if 0 <= share <= 1:
            sentence += f", and {percent(share)} of the last pairs are ranked correctly"
    return sentence


def _describe_means(subject: str, values: Floats) -> str:
    if (ends := mean_ends(values)) is None:
        return f"{subject} stays at about {number(float(values.mean()))}"
    first, final = ends
    return f"{subject} {'falls' if final < first else 'rises'} from {number(first)} to {number(final)}"


def _describe_curve(subject: str, curve: Curve, trend: Trend) -> str:
    if trend == "oscillating":
        return f"{subject} oscillates without a trend"
    if trend == "plateaued":
        return f"{subject} stays at about {number(median(curve.values))}"
    first, final = map(number, levels_at_ends(curve, trend))
    return f"{subject} {'falls' if trend == 'decreasing' else 'rises'} from {first} to {final}"
