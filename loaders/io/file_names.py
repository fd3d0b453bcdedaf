"""Reads what the name of a file or a folder says: its step, epoch and rank, and whether it holds gradients.

A number that a step word labels is the step. Without such a word, the step is the number that varies in a series.
Every command that opens a file needs the rank. The other patterns are left for `re` to compile on first use.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath

from msgspec import Struct

MAX_DIGITS = 15
"""A longer number is an identifier, and counts nothing."""

_RANK = re.compile(r"(?<!lora[_-])(?<![a-z])(rank[_-]?)([0-9]{1,6})", re.IGNORECASE)

_SERIES_ID = r"(?<![a-z])(?:rank|seed|fold|version|run|trial|shard|[dpt]p|bf|fp)[-_=]?[0-9]+"
"""A number that tells one series from another."""
_METRIC = r"(?<==)-?[0-9]+\.[0-9]+(?:e[-+]?[0-9]+)?|(?<![0-9.])[0-9]+\.[0-9]+|(?<=[-_=])(?:nan|inf)(?![a-z])"
_NUMBER = rf"(?P<series_id>{_SERIES_ID})|{_METRIC}|(?P<count>[0-9]+)"
_SETTING = (
    r"(?<![a-z])(?:lr|wd|bs|size|r|alpha|dim|len|layer|block|head|expert|gpu|node|worker|loss|acc)"
    r"[-_=]?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?"
)
_PHASE = r"(?<![a-z])(?:stage|phase|part|v)[-_=]?[0-9]+"
"""A number that is no step, but orders checkpoints: the step may start again in each stage."""
_SCIENTIFIC = r"(?<![0-9])[0-9](?:\.[0-9]+)?e-[0-9]+"
_MODEL_SIZE = r"(?<![0-9])[0-9]+[bm](?![a-z])"
_SHARD = r"(?<![0-9])[0-9]+[-_]of[-_][0-9]+"
_DAY = r"20[1-9][0-9][-_.]?(?:0[1-9]|1[0-2])[-_.]?[0-3][0-9]"
_TIME = r"[-_t ][0-2][0-9][-_:.]?[0-5][0-9](?:[-_:.]?[0-5][0-9])?"
_UNIX_TIME = r"1[5-9][0-9]{8}(?:[0-9]{3})?"
_DATE = rf"(?<![0-9])(?:{_DAY}(?:{_TIME})?|{_UNIX_TIME})(?![0-9])"
_NOT_A_STEP = "|".join((_SERIES_ID, _SETTING, _DATE, _SHARD, _SCIENTIFIC, _METRIC, _MODEL_SIZE))

_STEP_COUNT = r"([0-9]+(?:\.[0-9]+)?k(?![a-z])|[0-9]+)"
_COUNT_AFTER_WORD = rf"(?:=(?![0-9]+\.0*[1-9])|[-_]?(?!0\.[0-9])){_STEP_COUNT}"
"""It is no fraction, since Lightning names a metric `loss_step=0.25`."""
_COUNT_BEFORE_WORD = rf"(?<![0-9])(?<![0-9]\.){_STEP_COUNT}"
_STEP = rf"(?<![a-z])(?:global|train|grads?)?(?:step|iter|iteration|update|ba){_COUNT_AFTER_WORD}"
_STEPS_JOINED_TO_COUNT = rf"{_COUNT_BEFORE_WORD}(?:steps|iters)(?![0-9])"
_STEPS_THEN_COUNT = rf"(?<![a-z])(?:steps|iters|iterations|updates){_COUNT_AFTER_WORD}"
_COUNT_THEN_STEPS = rf"{_COUNT_BEFORE_WORD}[-_](?:steps|iters)"
_EPOCH = r"(?<![a-z])(?:epochs?|ep)[-_=]?([0-9]+)"
_CHECKPOINT_NUMBER = r"checkpoint[-_=]?([0-9]+)"
_SEPARATE_NUMBER = r"(?<![a-z0-9])(?:epoch|grads?|gradients?|checkpoint|ckpt)?([0-9]+)(?![a-z0-9])"

_LIGHTNING_REPEAT = r"-v[0-9]+$"
"""Lightning's suffix for a name that was taken."""
_SEPARATE_BLANK = r"(^|[-_=.]|checkpoint|ckpt)#"
_CHECKPOINT_WORD = r"checkpoint|ckpt|step|iter|epoch|model|weights|snapshot"
_SIDE_COPY_WORD = r"(?<![a-z])(ema|swa|best|tmp|temp|backup)(?![a-z])"
_STANDARD_FOLDER = r"(checkpoint|ckpt|(global_)?step|iter|epoch)[-_=]?#"
_GRADIENTS = r"(?<![a-z])grad(ient)?s?(?![a-z])(?![-_]?(norm|acc|clip|scal|check))"


class Name(Struct, frozen=True, kw_only=True):
    """The numbers in a name, and what they mean."""

    template: str
    """The name in lower case, with `#` for each number that may change from one checkpoint to the next."""
    counts: tuple[int, ...]
    """The whole numbers that the template leaves out."""
    step_candidates: tuple[int, ...]
    """The counts that are not known to be something else, such as a learning rate, a shard or a date."""
    step: int | None
    """The number that a step word labels, or that of the Trainer's `checkpoint-500`."""
    epoch: int | None
    checkpoint_number: int | None
    """The number after the word `checkpoint`, which may count steps or epochs."""
    likely_step: int | None
    """The step, or else the last candidate that is no part of a word, as in `grads_500`."""

    @property
    def is_labelled(self) -> bool:
        """Whether it states a step or an epoch."""
        return self.step is not None or self.epoch is not None

    @property
    def is_numbered(self) -> bool:
        """Whether it may be one of a series: `model_50` may, and `resnet50` may not."""
        return self.is_labelled or bool(self.counts and re.search(_SEPARATE_BLANK, self.template))

    @property
    def is_standard(self) -> bool:
        """Whether a folder of this name is a checkpoint, whatever it holds."""
        return bool(re.fullmatch(_STANDARD_FOLDER, self.template))

    @property
    def likelihood(self) -> tuple[bool, bool]:
        """A sort key that is higher for a name that is more likely of the run's main series of checkpoints."""
        return not re.search(_SIDE_COPY_WORD, self.template), bool(re.search(_CHECKPOINT_WORD, self.template))


def parse_name(stem: str) -> Name:
    """Reads the numbers in the name of a file or a folder."""
    stem = re.sub(_LIGHTNING_REPEAT, "", stem.lower())
    counts = []

    def blank(found: re.Match[str]) -> str:
        if found["series_id"] or len(found["count"] or "") > MAX_DIGITS:
            return found[0]
        if found["count"]:
            counts.append(int(found["count"]))
        return "#"

    template = re.sub(_NUMBER, blank, stem)
    masked = re.sub(_NOT_A_STEP, "~", stem)
    step = counts[0] if template == "checkpoint-#" and counts else _number_at_step_word(stem, masked)
    separate_numbers = _numbers(_SEPARATE_NUMBER, re.sub(_PHASE, "~", masked))
    return Name(
        template=template,
        counts=tuple(counts),
        step_candidates=tuple(_numbers(r"[0-9]+", masked)),
        step=step,
        epoch=_first_known(_numbers(_EPOCH, stem)),
        checkpoint_number=_first_known(_numbers(_CHECKPOINT_NUMBER, stem)),
        likely_step=_first_known([step, *reversed(separate_numbers)]),
    )


def _number_at_step_word(stem: str, masked: str) -> int | None:
    """Returns the number at a step word. A plural comes last, since it often labels a setting: `warmup_steps_100`."""
    return _first_known(
        [
            *_numbers(_STEP, stem),
            *_numbers(_STEPS_JOINED_TO_COUNT, stem),
            *_numbers(_STEPS_THEN_COUNT, masked),
            *_numbers(_COUNT_THEN_STEPS, stem),
        ]
    )


def _numbers(pattern: str, text: str) -> list[int]:
    """Returns the numbers that a pattern finds. `10k` is 10,000."""
    found = [each for each in re.findall(pattern, text) if len(each) <= MAX_DIGITS]
    return [round(1000 * float(each[:-1])) if each.endswith("k") else int(each) for each in found]


def _first_known(numbers: Iterable[int | None]) -> int | None:
    return next((number for number in numbers if number is not None), None)


def parse_path(path: str) -> tuple[Name, Name]:
    """Reads the name of a file, and that of its folder."""
    parts = PurePath(path)
    return parse_name(parts.name), parse_name(parts.parent.name)


def labelled_step(path: str) -> int | None:
    """Returns the number that a step word or `checkpoint` labels, in the name of a file or else of its folder."""
    file, folder = parse_path(path)
    return _first_known([file.step, file.checkpoint_number, folder.step, folder.checkpoint_number])


def series_steps(paths: Sequence[str]) -> list[int | None]:
    """Returns the step of each file of a series, or of a lone file, by its name or its folder's.

    Where the names do not tell the files apart, some steps are None or equal.
    """
    names = [parse_path(path) for path in paths]
    labelled = [_first_known([file.step, folder.step]) for file, folder in names]
    is_labelled = None not in labelled
    if is_labelled and len(set(labelled)) > 1:
        return labelled
    likely = [_first_known([file.likely_step, folder.likely_step]) for file, folder in names]
    if len(paths) < 2 or len(set(likely) - {None}) == len(paths):
        return likely
    files = [file for file, _ in names]
    folders = [folder for _, folder in names]
    for series in (files, folders):
        if len({name.template for name in series}) > 1 or not series[0].is_numbered:
            continue
        steps = _last_rising_column(_candidates(series))
        if not steps and not is_labelled:
            steps = _last_rising_column([name.counts for name in series])
        if steps:
            return [*steps]
    return likely


def _candidates(names: Sequence[Name]) -> list[tuple[int, ...]]:
    """Returns each name's step candidates if all have equally many. After a date, `1000` passes for a time of day."""
    rows = [name.step_candidates for name in names]
    return rows if len(set(map(len, rows))) == 1 else []


def _last_rising_column(rows: Sequence[tuple[int, ...]]) -> list[int]:
    """Returns the last column that rises from row to row once they are sorted, or nothing if none does."""
    ordered = sorted(rows)
    for place in reversed(range(min(map(len, rows), default=0))):
        if all(before[place] < after[place] for before, after in pairwise(ordered)):
            return [row[place] for row in rows]
    return []


def ordinals(names: Sequence[Name]) -> list[int]:
    """Returns the numbers that order the checkpoints of one template, which may count steps or epochs.

    These are the first that vary of the step, the epoch, the step candidates and, without a step, the other counts.
    """
    steps = [name.step for name in names if name.step is not None]
    epochs = [name.epoch for name in names if name.epoch is not None]
    labelled = [column for column in (steps, epochs) if len(column) == len(names)]
    candidates = _columns(_candidates(names))
    others = [] if len(steps) == len(names) else _columns([name.counts for name in names])
    for column in (*labelled, *candidates, *others):
        if len(set(column)) > 1:
            return column
    constant = labelled or candidates[::-1] or others[::-1]
    return constant[0] if constant else [0] * len(names)


def _columns(rows: Sequence[tuple[int, ...]]) -> list[list[int]]:
    return [list(column) for column in zip(*rows, strict=False)]


def has_number(name: str) -> bool:
    """Whether a name holds a step, or any number that is no part of a word, as `rank_3` does and `resnet50` not."""
    return parse_name(name).step is not None or bool(_numbers(_SEPARATE_NUMBER, name.lower()))


def ranks_in(name: str) -> list[int]:
    """Returns the ranks in a name or a path, one for each axis of parallelism. `lora_rank_8` has none."""
    return [int(number) for _, number in _RANK.findall(name)]


def rank_template(name: str) -> str:
    """Returns the name with `*` for each rank, which is the same for all ranks' copies of a file."""
    return _RANK.sub(r"\1*", name)


def names_a_zero_folder(name: str) -> bool:
    """Whether a folder is named as DeepSpeed names that of its partitioned state."""
    return bool(re.fullmatch(r"global_step[0-9]+", name))


def names_gradients(name: str) -> bool:
    """Whether a name says that gradients are stored under it, as `grads_100` does and `grad_norm` does not."""
    return bool(re.search(_GRADIENTS, name.lower()))
