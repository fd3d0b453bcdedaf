"""Finds how long a run was meant to be, in the Trainer's state, in Lightning's, and in the run's settings."""

import os
import re
from contextlib import suppress

from msgspec import Struct, structs

from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE, count_in
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.logs.beside import start_and_end
from tfdebug.loaders.training.runs.find import RunFolder
from tfdebug.loaders.training.runs.settings import Setting, read_settings
from tfdebug.loaders.training.runs.settings_files import read_config

_STEPS = re.compile(
    r"(max|num|n|total)_(train(ing)?_)?(steps|iters?|iterations|updates?)|train_(iters|steps)|steps", re.IGNORECASE
)
_EPOCHS = re.compile(r"((max|num|n|total)_)?(train_)?epochs|max_epoch", re.IGNORECASE)
_TRAINING_SECTION = re.compile(r"((train(er|ing)?|solver|optimization|runner|run)(_?(args|cfg|config|params))?)?", re.I)
"""The sections in which such a key is of the training. An environment or a sampler has its `max_steps` too."""
_STOPS_EARLY = re.compile(r"early_?stop|patience|max_time|time_limit|exit_(duration|interval)", re.IGNORECASE)
_STATE_FIELD = re.compile(
    r'"(global_step|max_steps|save_steps|should_training_stop|train_runtime)"\s*:\s*(\d{1,15}|true)'
)


class Plan(Struct, frozen=True, kw_only=True):
    """What a run's files say of its length."""

    steps: int | None = None
    epochs: int | None = None
    is_exact: bool = False
    """Whether a trainer worked out `steps`. A setting may be a cap that no run reaches, or count something else."""
    may_stop_early: bool = False
    """Whether a rule, such as early stopping, may end the run without a word."""
    stopped_at: int | None = None
    """The step at which the trainer says that it ended the training."""
    save_steps: int | None = None
    exports_each_save: bool = False
    """Whether a model beside the checkpoints is no sign of the end."""


def read_plan(run: RunFolder) -> Plan:
    """Returns what is known of the run's planned length, which may be nothing."""
    if state := _trainer_state(run):
        return Plan(
            steps=state["max_steps"] or None,
            is_exact=True,
            stopped_at=state.get("global_step") if {"should_training_stop", "train_runtime"} & set(state) else None,
            save_steps=state.get("save_steps"),
            exports_each_save=any(each.is_export for each in run.checkpoints)
            and read_settings(run).get("push_to_hub") is True,
        )
    # A checkpoint's folder holds no plan but the Trainer's, and its optimizer is slow to open.
    settings = read_settings(
        structs.replace(run, checkpoints=[each for each in run.checkpoints if fs.is_file(each.path)])
    )
    scheduled, stops_early = _lightning_state(run)
    stops_early |= any(_is_set(value) and _STOPS_EARLY.search(key) for key, value in settings.items())
    return Plan(
        steps=_count(settings, _STEPS) or scheduled, epochs=_count(settings, _EPOCHS), may_stop_early=stops_early
    )


def _trainer_state(run: RunFolder) -> dict[str, int]:
    """Returns some fields of the Trainer's furthest state, with 1 for true. Empty if no state has `max_steps`."""
    saved = (os.path.join(each.path, TRAINER_STATE) for each in run.checkpoints if each.ordinal is not None)
    loose = [path for path in run.loose_files if os.path.basename(path) == TRAINER_STATE]
    states = []
    for path in (*loose[:1], *list(filter(fs.is_file, saved))[-2:]):
        with suppress(TfdebugError):
            fields = _STATE_FIELD.findall("".join(start_and_end(path)))  # they lie around the whole log
            states.append({name: 1 if value == "true" else int(value) for name, value in fields})
    states = [state for state in states if "max_steps" in state]
    return max(states, key=lambda state: state.get("global_step", 0), default={})


def _lightning_state(run: RunFolder) -> tuple[int | None, bool]:
    """Returns the steps of a Lightning checkpoint's one-cycle schedule, and whether it has an early stopping."""
    paths = [each.path for each in run.checkpoints if each.path.endswith(".ckpt")]
    state = read_config(paths[-1]) if paths else None
    if not isinstance(state, dict):
        return None, False
    schedulers, callbacks = state.get("lr_schedulers"), state.get("callbacks")
    first = schedulers[0] if isinstance(schedulers, list) and schedulers else None
    is_stepwise = count_in(first, "last_epoch") == count_in(state, "global_step")
    stops_early = isinstance(callbacks, dict) and any("EarlyStopping" in str(name) for name in callbacks)
    return count_in(first, "total_steps") if is_stepwise else None, stops_early


def _count(settings: dict[str, Setting], names: re.Pattern[str]) -> int | None:
    """Returns the whole number that the training's settings of such names agree on."""
    counts = set()
    for key, value in settings.items():
        *sections, name = key.split(".")
        is_of_training = _TRAINING_SECTION.fullmatch(sections[-1] if sections else "") and (sections or name != "steps")
        is_a_count = isinstance(value, int | float) and not isinstance(value, bool) and 1 <= value < 2**53
        if is_of_training and is_a_count and names.fullmatch(name):
            counts.add(int(value or 0))
    return counts.pop() if len(counts) == 1 else None


def _is_set(value: Setting) -> bool:
    return bool(value) and value != -1
