"""Chooses a run's log. A job often writes the same curve several times, and some copies end sooner than others."""

import os
import re
from itertools import takewhile
from pathlib import Path

import numpy as np
from msgspec import Struct, field

from tfdebug.loaders.checkpoints.file_kinds import names_a_data_set
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.training.logs.beside import failures_in_printed_logs, non_finite_loss, start_and_end
from tfdebug.loaders.training.logs.column_names import is_epoch, is_loss, step_columns
from tfdebug.loaders.training.logs.csv import find_layout
from tfdebug.loaders.training.logs.file_names import (
    LOG_WORD,
    is_event_name,
    is_table_name,
    likeliest_printed,
)
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.logs.log import EmptyLogError, Log, LogChoice, NoLogError, NoLossError
from tfdebug.loaders.training.logs.printed.last_words import LOSS_BEFORE_VALUE
from tfdebug.loaders.training.logs.run_choice import UnknownRunError
from tfdebug.loaders.training.logs.tensorboard import load_events
from tfdebug.loaders.training.logs.trackers.stores import find_stores, load_stores, names_a_store
from tfdebug.loaders.training.power.load import is_power_log
from tfdebug.loaders.training.runs.find import RunFolder, shared_depth
from tfdebug.loaders.training.runs.saved_checkpoint import identify

_LIGHTNING = "metrics.csv"
_PLAIN_LOG_WORD = re.compile(r"log(?!it)|histor|progress|metric", re.IGNORECASE)
"""Words that make a table a log, where `results.csv` or `train.csv` may have a row for each sample."""
_LOGGED_LOSS = re.compile(rf"{LOSS_BEFORE_VALUE}(-?\d*\.\d|-?nan)", re.IGNORECASE)
_MIN_LOGGED_LOSSES = 3
"""How many times a text must give a loss to be a log. A printed config or a final score gives one or two."""
_SAME_CURVE = 0.05
"""How far a printed loss may lie from a logged one, since it is rounded, and may be of other ranks."""
_MAX_CONTINUATION_BYTES = 2**26
"""The size up to which a printed log is read beside a better one, which takes a second or a few."""
_MAX_GUESSES = 64
_MAX_GUESS_BYTES = 2**29
"""The size up to which a table is tried as a log. A larger `train.jsonl` is a data set."""


class Candidate(Struct, frozen=True):
    """A log that may be read. Several paths are TensorBoard's event files, or trackers' stores."""

    label: str
    paths: tuple[str, ...]
    is_store: bool = False


class LogPlan(Struct, frozen=True):
    """The logs to try for a run."""

    root: str
    states: list[Candidate] = field(default_factory=list)
    """The Trainer's state files, newest first. Each repeats the ones before it."""
    certain: list[Candidate] = field(default_factory=list)
    """Files that are known to be logs, so that a failure to read one is reported."""
    guesses: list[Candidate] = field(default_factory=list)
    """Files that may be logs, judged only if there is no other. Failing is no fault, unless one holds losses."""
    printed: list[str] = field(default_factory=list)
    """All files that are named as printed logs, the likeliest first."""
    stores: list[Candidate] = field(default_factory=list)
    """What trackers keep in the folder. They may hold other jobs' runs too, so the run's own files go first."""

    @property
    def paths(self) -> list[str]:
        return [path for each in (*self.states[:2], *self.certain, *self.stores, *self.guesses) for path in each.paths]


class FoundLog(Struct, frozen=True):
    """The log that was chosen, and why others could not be read."""

    label: str | None = None
    log: Log | None = None
    failures: list[str] = field(default_factory=list)
    """Why each log that was found went unread."""
    rejection: str | None = None
    """If no log was read: why it was empty, or why the likeliest guess was none."""
    is_no_log: bool = False
    """Whether the files that had to be logs are sound, and print no metric."""


def plan_logs(run: RunFolder, recorded: str | None, given: str | None) -> LogPlan:
    """Lists the logs to try: the one that was `given`, or else the run's files and its `recorded` metrics."""
    if given is not None:
        return LogPlan(run.path, certain=[_single(given)])
    files = sorted(run.loose_files, key=lambda path: (_nearness(run, path), natural_key(path)))
    by_name = {os.path.basename(path): path for path in files}  # the nearest, and then `version_1` over `version_0`
    states = [
        os.path.join(checkpoint.path, TRAINER_STATE) for checkpoint in run.checkpoints if checkpoint.ordinal is not None
    ]
    certain = [by_name.get(TRAINER_STATE), by_name.get(_LIGHTNING), recorded]
    plan = LogPlan(
        run.path,
        states=[_single(path) for path in reversed(states) if fs.is_file(path)],
        certain=[_single(path) for path in certain if path],
    )
    if events := list(filter(is_event_name, files)):
        events = [path for path in events if _nearness(run, path) == _nearness(run, events[-1])]
        plan.certain.append(Candidate(_common_path(events) or run.path, tuple(events)))
    by_name = {name: path for name, path in by_name.items() if path not in certain and not is_in_a_data_set(run, path)}
    tables = list(filter(is_table_name, by_name.values()))
    tables.sort(key=lambda path: (not LOG_WORD.search(os.path.basename(path)), -_nearness(run, path)))
    plan.printed.extend(likeliest_printed(by_name.values()))
    plan.guesses.extend(map(_single, [*tables, *plan.printed][:_MAX_GUESSES]))
    if any(map(names_a_store, files)) and (stores := find_stores(run.scope)):
        plan.stores.append(
            Candidate(_common_path(stores).removesuffix("/meta.yaml") or run.path, tuple(stores), is_store=True)
        )
    return plan


def _common_path(paths: list[str]) -> str:
    """Returns the start that the paths share. `os.path.commonpath` would take a slash from a URL."""
    columns = zip(*(path.split("/") for path in paths), strict=False)
    return "/".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns))


def _nearness(run: RunFolder, path: str) -> int:
    """Counts the folders that lead to both this file and the checkpoints."""
    return shared_depth(path, run.checkpoints[0].path) if run.checkpoints else 0


def is_in_a_data_set(run: RunFolder, path: str) -> bool:
    """Whether a file lies in a side folder named like a data set, whose tables may have a column `loss` too."""
    aside = Path(path).parts[max(_nearness(run, path), len(Path(run.path).parts)) : -1]
    return any(map(names_a_data_set, aside)) and not any("log" in part.lower() for part in aside)


def _single(path: str) -> Candidate:
    return Candidate(path, (path,))


def read_furthest(plan: LogPlan, choice: LogChoice) -> FoundLog:
    """Reads the planned logs, and returns the one that reaches the highest step.

    Of logs that end together, the first is taken: a state has no rounding, and events are float32.
    """
    errors: list[TfdebugError] = []
    logs: list[tuple[str, Log]] = []
    states, certain = _own_logs(plan, choice)
    for state in states:
        logs = _read(plan.root, state, choice, errors)
        if logs or isinstance(errors[-1], EmptyLogError):
            break
    logs += [read for each in certain for read in _read(plan.root, each, choice, errors)]
    if not states and not certain and not choice.patterns:
        logs = [read for each in plan.stores for read in _read(plan.root, each, choice, errors)]
    # A job that saves before its first logging step has an empty log, and nothing is wrong with that. Nor is it a
    # fault that a second logger got other metrics than the loss.
    rejections: list[TfdebugError] = [error for error in errors if isinstance(error, EmptyLogError)]
    doubts: list[str] = []
    if not states and not certain and not logs:
        logs = _read_guesses(plan, choice, doubts, rejections)
    if logs and not logs[0][1].lines and choice.run is None:
        logs += _printed_continuation(plan, max((log for _, log in logs), key=_last_step), choice)
    harmless = (EmptyLogError, NoLossError, UnknownRunError) if logs else EmptyLogError
    failures = [str(error) for error in errors if not isinstance(error, harmless)] + doubts
    if not logs:
        is_no_log = bool(errors) and all(isinstance(error, NoLogError) for error in errors)
        return FoundLog(failures=failures, rejection=str(rejections[0]) if rejections else None, is_no_log=is_no_log)
    label, log = max(logs, key=lambda read: (read[1].objective != "evaluation", _last_step(read[1])))
    clocks = (each.clock for _, each in logs if each.clock)  # the Trainer's state has no dates, and its events do
    log.clock = max(clocks, key=lambda clock: (clock.is_dated, clock.steps[-1]), default=None)
    return FoundLog(label, log, failures)


def _printed_continuation(plan: LogPlan, log: Log, choice: LogChoice) -> list[tuple[str, Log]]:
    """Returns the printed log, if it has the same curve and goes on for longer. A state ends at the last save."""
    for path in plan.printed[:2]:  # a job's output and its errors
        if sum(file.size for file in identify(path)) > _MAX_CONTINUATION_BYTES:
            continue
        for label, printed in _read(plan.root, _single(path), choice, []):
            ours, theirs = log.judged, printed.judged
            if ours and theirs and np.count_nonzero(theirs.steps > ours.steps[-1]) >= _MIN_LOGGED_LOSSES:
                _, here, there = np.intersect1d(ours.steps, theirs.steps, return_indices=True)
                if 2 * np.isclose(ours.values[here], theirs.values[there], rtol=_SAME_CURVE).sum() > len(here):
                    return [(label, printed)]
    return []


def _own_logs(plan: LogPlan, choice: LogChoice) -> tuple[list[Candidate], list[Candidate]]:
    """Returns the states and the certain logs, unless the user's choice is about a printed log or a tracker."""
    is_elsewhere = (choice.patterns and plan.guesses) or (choice.run is not None and plan.stores)
    return ([], []) if is_elsewhere else (plan.states, plan.certain)


def _read_guesses(
    plan: LogPlan, choice: LogChoice, failures: list[str], rejections: list[TfdebugError]
) -> list[tuple[str, Log]]:
    """Returns the first guess that is a log of the training, or else the first of an evaluation.

    If none can be read, adds to `failures` those that look like a log.
    """
    rejected: dict[str, str] = {}
    evaluations: list[tuple[str, Log]] = []
    for guess in plan.guesses:
        path, errors = guess.label, list[TfdebugError]()
        if is_table_name(path) and sum(file.size for file in identify(path)) > _MAX_GUESS_BYTES:
            rejected[path] = f"{path}: is over {_MAX_GUESS_BYTES:,} bytes, so it is read only with --log"
        elif not is_power_log(path) and (logs := _read(plan.root, guess, choice, errors)):
            log = logs[0][1]
            is_slight = log.objective == "evaluation" or bool(log.lines)
            if is_slight and log.judged and len(log.judged.steps) < _MIN_LOGGED_LOSSES and not non_finite_loss(log):
                continue
            if log.objective != "evaluation":
                return logs
            evaluations += logs
        rejections += errors
        if errors and not isinstance(errors[0], EmptyLogError):
            rejected[path] = str(errors[0])
    failures += [reason for path, reason in rejected.items() if _looks_like_a_log(path)]
    return evaluations[:1]


def _looks_like_a_log(path: str) -> bool:
    """Whether a file's start or end gives losses, or its header is a log's. One that cannot be opened may be one."""
    name = os.path.basename(path)
    try:
        start, end = start_and_end(path)
    except TfdebugError:
        return bool(LOG_WORD.search(name))
    if name.lower().endswith(".gz") and "\n" not in start:
        return bool(LOG_WORD.search(name))
    if not name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return max(len(_LOGGED_LOSS.findall(text)) for text in (start, end)) >= _MIN_LOGGED_LOSSES
    header = layout.header if (layout := find_layout(start)) else []
    signs = (
        any(map(is_loss, header)),
        step_columns(header) or any(map(is_epoch, header)),
        _PLAIN_LOG_WORD.search(name),
    )
    return sum(map(bool, signs)) > 1


def faults_of_other_logs(plan: LogPlan, found: FoundLog) -> list[str]:
    """Returns why the logs beside the one that is judged cannot be taken for copies of it."""
    if found.log is None or non_finite_loss(found.log):
        return []
    tables = [each.label for each in plan.guesses if is_table_name(each.label) and each.label != found.label]
    faults = [_fault_of_table(path) for path in filter(_looks_like_a_log, tables)]
    return [*filter(None, faults), *failures_in_printed_logs(plan.printed, found.label or "")]


def _fault_of_table(path: str) -> str | None:
    """Returns why a second log cannot be passed over: it is damaged, or a loss in it is NaN."""
    try:
        try:
            log = load_log(path)
        except NoLossError as error:
            log = load_log(path, LogChoice(error.choices[0]))
    except EmptyLogError:
        return None
    except TfdebugError as error:
        return str(error)
    if name := non_finite_loss(log):
        return f"{path}: {name} holds NaN or Inf, and was not judged; pass it with --log"
    return next(iter(log.unread), None)


def _read(root: str, candidate: Candidate, choice: LogChoice, errors: list[TfdebugError]) -> list[tuple[str, Log]]:
    """Returns a list of the labelled log, or else an empty list after adding the failure to `errors`."""
    try:
        if candidate.is_store:
            return [(candidate.label, load_stores(root, candidate.paths, choice))]
        if len(candidate.paths) == 1:
            return [(candidate.label, load_log(candidate.label, choice))]
        return [(candidate.label, load_events(root, list(map(fs.file, candidate.paths)), choice))]
    except TfdebugError as error:
        errors.append(error)
        return []


def _last_step(log: Log) -> int:
    return int(log.judged.steps[-1]) if log.judged and len(log.judged.steps) else -1
