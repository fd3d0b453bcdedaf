"""Chooses a run's log. A job often writes the same curve several times, and some copies end sooner than others."""

import os
import re
from pathlib import Path

from msgspec import Struct, field

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.logs.load import load_log
from tfdebug.loaders.logs.log import Log
from tfdebug.loaders.logs.tensorboard import load_events
from tfdebug.loaders.runs.find import RunFolder
from tfdebug.loaders.runs.names import natural_order
from tfdebug.loaders.runs.saves import TRAINER_STATE, identify
from tfdebug.loaders.sources import LocalFile

_LIGHTNING = "metrics.csv"
_TABLE = re.compile(r".*\.(csv|tsv|jsonl|ndjson)", re.IGNORECASE)
_LOG_WORD = re.compile(r"log|metric|histor|train|result|loss|progress|slurm|nohup|std(out|err)|output", re.IGNORECASE)
_TEXT = re.compile(r".*\.(log|out|txt|json)", re.IGNORECASE)
_MOST_GUESSES = 8
_LARGEST_GUESS_BYTES = 2**29
"""A larger `train.jsonl` is a data set."""


class Candidate(Struct, frozen=True):
    """One log. Several paths are TensorBoard's event files."""

    label: str
    paths: tuple[str, ...]


class LogPlan(Struct, frozen=True):
    root: str
    states: list[Candidate] = field(default_factory=list)
    """The Trainer's, newest first. Each repeats the ones before it."""
    certain: list[Candidate] = field(default_factory=list)
    guesses: list[Candidate] = field(default_factory=list)
    """Files that may be logs. They are tried only if there is no other, and failing is no fault."""

    @property
    def paths(self) -> list[str]:
        return [path for each in (*self.states[:2], *self.certain, *self.guesses) for path in each.paths]


class FoundLog(Struct, frozen=True):
    label: str | None = None
    log: Log | None = None
    failures: list[str] = field(default_factory=list)
    rejection: str | None = None
    """If no log was read: why the likeliest guess was not."""


def plan_logs(run: RunFolder, recorded: str | None, given: str | None) -> LogPlan:
    if given is not None:
        return LogPlan(run.path, certain=[_single(given)])
    files = sorted(run.loose_files, key=natural_order)
    by_name = {os.path.basename(path): path for path in files}  # the last, so `version_1` over `version_0`
    states = [os.path.join(save.path, TRAINER_STATE) for save in run.saves if save.ordinal is not None]
    certain = [by_name.get(TRAINER_STATE), by_name.get(_LIGHTNING), recorded]
    plan = LogPlan(
        run.path,
        [_single(path) for path in reversed(states) if os.path.isfile(path)],
        [_single(path) for path in certain if path],
    )
    if events := [path for path in files if "tfevents" in os.path.basename(path) and ".profile-empty" not in path]:
        plan.certain.append(Candidate(os.path.commonpath(events) or run.path, tuple(events)))
    if not plan.states and not plan.certain:
        tables = [path for name, path in by_name.items() if _TABLE.fullmatch(name)]
        texts = [path for name, path in by_name.items() if _TEXT.fullmatch(name) and _LOG_WORD.search(name)]
        tables.sort(key=lambda path: not _LOG_WORD.search(os.path.basename(path)))
        plan.guesses.extend(map(_single, [*tables, *texts][:_MOST_GUESSES]))
    return plan


def _single(path: str) -> Candidate:
    return Candidate(path, (path,))


def read_furthest(plan: LogPlan, loss: str | None) -> FoundLog:
    """Of logs that end together, the first is taken: a state has no rounding, and events are float32."""
    failures: list[str] = []
    logs: list[tuple[str, Log]] = []
    for state in plan.states:
        if logs := _read(plan.root, state, loss, failures):
            break
    logs += [read for each in plan.certain for read in _read(plan.root, each, loss, failures)]
    rejections: list[str] = []
    for guess in plan.guesses:
        if not logs and sum(file.size for file in identify(guess.label)) <= _LARGEST_GUESS_BYTES:
            logs = _read(plan.root, guess, loss, rejections)
    if not logs:
        return FoundLog(failures=failures, rejection=next(iter(rejections), None))
    return FoundLog(*max(logs, key=lambda read: _last_step(read[1])), failures)


def _read(root: str, candidate: Candidate, loss: str | None, failures: list[str]) -> list[tuple[str, Log]]:
    try:
        if len(candidate.paths) == 1:
            return [(candidate.label, load_log(candidate.label, loss))]
        return [(candidate.label, load_events(Path(root), list(map(LocalFile.at, candidate.paths)), loss))]
    except TfdebugError as error:
        failures.append(str(error))
        return []


def _last_step(log: Log) -> int:
    return int(log.loss.steps[-1]) if log.loss and len(log.loss.steps) else -1
