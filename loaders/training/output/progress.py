"""Reads how far training has got from one printed line, and knows the lines that announce its end."""

import re
from typing import Literal

from msgspec import Struct

from tfdebug.loaders.training.logs.printed.last_words import LOSS_BEFORE_VALUE

_COUNT = r"(\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15})"
_OUT_OF = rf"{_COUNT}(?![.\d]\d)(?:\]? ?(?:/| of) *{_COUNT}(?![./]?\d))?"
_STEP = re.compile(
    rf"(?<![a-z_/])(?:(?:global|train)[_ ]?)?(?:step|iter|iteration|num_updates)[ \t:=#\[('\"]*{_OUT_OF}"
)
_EPOCH = re.compile(rf"(?<![a-z_/])epoch(?:\(train\))?[ \t:=#\[(]*{_OUT_OF}")
_BAR = re.compile(r"\d{1,3}%\|[^|]*\| *(\d{1,15})/(\d{1,15})")
_UNNAMED = re.compile(r"(?<![\w./:-])(\d{1,15}) ?/ *(\d{1,15})(?![./]?\d)")
_METRIC = re.compile(rf"{LOSS_BEFORE_VALUE}(\{{|tensor\(|-?\d*\.\d|-?nan|inf)|reward[\w/]{{0,30}}['\" :=]+-?\d*\.\d")
_EVALUATION = re.compile(r"(?<![a-z])(val(id(at\w+)?)?|eval\w*|test(ing)?|sanity)(?![a-z])")
_OTHER_BAR = re.compile(r"(?<![a-z])(predict|sampl|generat|load|writ|map|tokeniz)")
_TRAINING_LOOP = re.compile(r"train|step|epoch|iter|tun")
_TRACKERS = ("wandb:", "comet info:")
"""What begins the lines in which a tracker sums up the losses as the process exits, also after a crash."""
_LABEL_LENGTH = 60
"""How much of the text before a bar or a loss may say which loop it is of. Further left lie paths and names."""

Closing = Literal["certain", "likely", "early"]
"""A framework's own last line; a script's, which a shell may also print after a crash; or an early stop."""

_CLOSINGS: dict[Closing, re.Pattern[str]] = {
    "early": re.compile(
        r"early[ -]?stop(ping|ped)?(:? +(triggered|at|after|since|due|reached|activated|criteri\w+ (met|reached))\b"
        r"|[.!]*$)|stopp(ing|ed) (training )?early|signaling trainer to stop"
    ),
    "certain": re.compile(
        r"train_runtime|`trainer\.fit` stopped|done training in|\[after training is done\]|\d epochs completed in"
        r"|training completed\. do not forget"
    ),
    "likely": re.compile(
        r"(training|tuning) (is |has |was )?(finished|completed?|done|ended)\b|(finished|completed|done) training"
        r"|training (took|time:?) \d+:\d\d:"
    ),
}


class Progress(Struct, frozen=True, kw_only=True):
    """The counters in one line of training."""

    step: int | None = None
    total: int | None = None
    epoch: int | None = None
    epochs: int | None = None
    source: Literal["step", "count", "bar", "bare bar", "none"] = "none"
    """What `step` is from: a counter named so, one without a name, or a bar. A bare bar may be of any loop."""

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch or 0, self.step or 0


def progress_in(line: str) -> Progress | None:
    """Returns the counters of a line in lower case, or None if it is no line of training."""
    if line.startswith(_TRACKERS):
        return None
    metric = _METRIC.search(line) if "loss" in line or "reward" in line else None
    bar = _BAR.search(line) if "%|" in line else None
    if metric is None and bar is None and "/" not in line:
        return None
    label = line[: bar.start()].strip() if bar else line[: metric.end()] if metric else line
    if _EVALUATION.search(label[-_LABEL_LENGTH:]) or (bar and _OTHER_BAR.search(label)):
        return None
    step: int | None
    total: int | None
    epoch, epochs = _counts(_EPOCH.search(line))
    if bar:
        if label and not (metric or _TRAINING_LOOP.search(label)):
            return None
        step, total = int(bar[1]), int(bar[2])
        if "epoch" in label and epoch is None:
            return Progress(epoch=step, epochs=total)
        return Progress(
            step=step, total=total, epoch=epoch, epochs=epochs, source="bar" if label or metric else "bare bar"
        )
    step, total = _counts(_STEP.search(line))
    if step is not None and (metric or total):
        return Progress(step=step, total=total, epoch=epoch, epochs=epochs, source="step")
    if metric is None:
        return Progress(epoch=epoch, epochs=epochs) if epochs else None
    step, total = _counts(_UNNAMED.search(_EPOCH.sub("", line[: metric.start()])))
    if step is None or total is None or step > total:
        return Progress(epoch=epoch, epochs=epochs)
    return Progress(step=step, total=total, epoch=epoch, epochs=epochs, source="count")


def _counts(found: re.Match[str] | None) -> tuple[int | None, int | None]:
    """Returns a counter's count and its total."""
    if found is None:
        return None, None
    return int(found[1].replace(",", "")), int((found[2] or "0").replace(",", "")) or None


def closing_in(line: str) -> Closing | None:
    """Returns how a line in lower case announces the end of training, if it does."""
    if not ("train" in line or "stop" in line or "tuning" in line or "completed" in line):
        return None
    closing = next((closing for closing, words in _CLOSINGS.items() if words.search(line)), None)
    return None if closing == "likely" and _EPOCH.search(line) else closing
