"""The rules of `saliency`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.saliency.report import HeadImportance, SaliencyReport
from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.common.rules.vocabulary import untrained_tokens
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, numbered
from tfdebug.loaders.tensors.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Saliency(MeasuredModel):
    """What the rules of `saliency` judge.

    Only the model's vocabulary was scanned, so that `untrained-tokens` can judge it as `inspect` does.
    """

    report: SaliencyReport
    inputs: Inputs

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return self.inputs.checkpoints


def _needs_heads(saliency: Saliency) -> str | None:
    return None if saliency.report.heads else "no importance by head"


@rule("error")
def non_finite(saliency: Saliency) -> Iterator[Hit]:
    """A weight, its gradient or an input gradient holds NaN or Inf.

    One such value leaves every share undefined. The sums of the other tensors still hold.

    Remedy: find out which with `inspect` and `gradients`, and use an earlier step.
    """
    report = saliency.report
    tables = saliency.where(saliency.stats["nan"] + saliency.stats["inf"] > 0)
    names = [saliency.tensors[index].name for index in tables]
    names += [tensor.name for tensor in report.tensors if tensor.importance is None]
    for name in dict.fromkeys(names):
        yield Hit(
            message=f"{name} or its gradient holds NaN or Inf.",
            advice="`tfdebug inspect` and `tfdebug gradients` say which, and where. Use an earlier step.",
            tensors=[name],
            step=report.summary.step,
            plural="weights or their gradients hold NaN or Inf",
        )
    if bad := [token for token in report.tokens if token.attribution is None]:
        yield Hit(
            message=f"The embedding or its gradient holds NaN or Inf for {counted(len(bad), 'token')}, from position "
            f"{bad[0].position} of sequence {bad[0].sequence}.",
            advice="`tfdebug gradients` says where it began. Use an earlier step.",
            step=report.summary.input_step,
            evidence={"count": len(bad)},
        )


@rule("warning")
def no_gradient(saliency: Saliency) -> Iterator[Hit]:
    """Every product of a weight or an input with its gradient is zero.

    There is then nothing to rank, which must not read as a model in which nothing matters.

    Remedy: take the dump after `backward()` and before `zero_grad()`.
    """
    report = saliency.report
    for kind, stats in (
        ("weight", [tensor.importance for tensor in report.tensors]),
        ("input", [token.attribution for token in report.tokens]),
    ):
        if set(stats) == {0}:
            yield Hit(
                message=f"Every {kind} times its gradient is zero.",
                advice="Take the dump after backward() and before zero_grad().",
            )


@rule("info", needs=[_needs_heads])
def idle_head(
    saliency: Saliency,
    *,
    ratio: Annotated[float, "A head's importance over the median head's, below which it is listed."] = 1e-3,
) -> Iterator[Hit]:
    """The loss on this batch hardly depends on a head.

    Good models have such heads, and another batch may need them.

    Remedy: none is needed. Before pruning the head, confirm it on other batches.
    """
    stacks: dict[str, list[HeadImportance]] = {}
    for head in saliency.report.heads:
        stacks.setdefault(head.stack, []).append(head)
    idle: dict[str, list[int]] = {}
    for heads in stacks.values():
        importance = np.array([head.importance for head in heads], np.float64)
        for index in np.flatnonzero(importance < ratio * median(importance)).tolist():
            idle.setdefault(heads[index].layer, []).append(heads[index].head)
    if idle:
        layer, numbers = next(iter(idle.items()))
        yield Hit(
            message=f"The loss hardly depends on {counted(sum(map(len, idle.values())), 'head')}, such as "
            f"{numbered('head', numbers)} of {layer}.",
            advice="Before pruning them, confirm this on other batches.",
            step=saliency.report.summary.step,
            evidence={"heads": idle},
        )


RULES = (*FILE_RULES, non_finite, no_gradient, untrained_tokens, idle_head)
