"""Finds the settings in which runs differ, without those that differ between any two runs."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.training.runs.settings import Setting

Settings = dict[str, Setting]
_Values = dict[int, Setting]
"""One setting, by the place of each run that has it."""

_INCIDENTAL = re.compile(
    r"(.*\.)?(?:"
    r"(.*_)?(out(put)?s?|log(ging|s)?|saved?|ckpt|checkpoints?|work(ing)?|run|exp(eriment)?|results?|cache|tb|job|te?mp"
    r"|tensorboard|default_root|default_local|project|wandb)_?(dir|path|folder|directory|root|file)|out(put)?|cwd"
    r"|(.*_)?(run|exp|experiment|job|trial|sweep)_?(name|id|num|number)|uuid|experiment|hub_model_id"
    r"|(.*_)?(date|datetime|timestamp)|(start|end|created|launch)_(time|at)|now"
    r"|(local|global|node|ddp|ddp_local)_rank|(local_)?process_index|gpu_id|(master_|main_process_)?port|master_addr"
    r"|dist_url|host(name)?|pid|_setup_devices|_wandb\..*|(wandb|mlflow|comet|hydra|slurm)[._].*|logger\..*"
    r"|distributed_state\.(?!num_processes|distributed_type).*"
    r")|name|id|version|notes|tags|comment",
    re.IGNORECASE,
)
"""Matches the keys that say where, when and under what name a job ran."""
_DATE = re.compile(r"20[0-9]{2}[-_/.]?[01][0-9][-_/.]?[0-3][0-9][-_/T ]{1,2}[0-2][0-9][-_:.]?[0-5][0-9][-_:.0-9]*")
_SPELLINGS = {
    "learning_rate": ("lr", "lr0", "max_lr"),
    "batch_size": ("per_device_train_batch_size", "train_batch_size"),
    "epochs": ("num_train_epochs", "num_epochs", "max_epochs", "n_epochs"),
    "max_steps": ("max_iters", "max_train_steps"),
    "warmup_steps": ("warmup_iters",),
    "weight_decay": ("wd",),
    "name_or_path": ("_name_or_path", "model_name_or_path", "base_model_name_or_path"),
    "dtype": ("torch_dtype",),
}
_USUAL_NAME = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_BY_WEIGHT = (
    re.compile(r"(learning_rate|_lr)$"),
    re.compile(r"(?<!eval_)batch_size|accum|optim|schedul|warmup|decay|beta|clip|grad_norm|(fp|bf)16|precision|dtype"),
    re.compile(r"^(?!.*(seed|\.(log|save_|eval_|hub_|report)|dataloader|workers|tqdm|version))"),
    re.compile(r"seed"),
)
"""The order in which differences are listed: what most often decides a run goes first, and bookkeeping last."""
_MAX_ADDED = 5
"""How many settings a run may lack and still count as not having set them. One that lacks more lacks a file."""


class Differences(Struct):
    """How several runs' settings compare."""

    by_run: list[Settings]
    """Each run's values of the settings that differ, the weightiest first. One that it does not state is absent."""
    names: list[str]
    compared: int
    """How many settings two or more of the runs state."""
    unmatched: int
    """How many only one run states, as when the others lack the file."""


def find_differences(runs: Sequence[Settings]) -> Differences:
    """Compares the settings of two or more runs."""
    settings = _by_setting(runs)
    stated = [{key for key, values in settings.items() if place in values} for place in range(len(runs))]
    layouts = set(map(frozenset, stated))
    added = {key for one in layouts for other in layouts if _lacks_only_a_few(other, one) for key in one - other}
    differing = [
        key
        for key, values in settings.items()
        if len(set(map(_comparable, values.values()))) > 1 or (key in added and any(values.values()))
    ]
    differing.sort(key=_weight)
    compared = sum(len(values) > 1 for values in settings.values())
    return Differences(
        by_run=[
            {valid_text(key): _shown(settings[key][place]) for key in differing if place in settings[key]}
            for place in range(len(runs))
        ],
        names=list(map(valid_text, differing)),
        compared=compared,
        unmatched=sum(len(values) == 1 and key not in added for key, values in settings.items()),
    )


def _lacks_only_a_few(keys: frozenset[str], fuller: frozenset[str]) -> bool:
    return len(fuller - keys) <= min(_MAX_ADDED, len(fuller & keys))


def _by_setting(runs: Sequence[Settings]) -> dict[str, _Values]:
    """Returns each setting's values. Spellings that never disagree, such as `lr` and `optim.lr`, are one setting."""
    by_key: dict[str, _Values] = defaultdict(dict)
    for place, settings in enumerate(runs):
        for key, value in settings.items():
            if not _is_incidental(key, value):
                by_key[key][place] = value
    merged: dict[str, _Values] = {}
    firsts: dict[str, list[str]] = defaultdict(list)
    for key, values in by_key.items():
        namesakes = firsts[_usual_name(key)]
        same = next((other for other in namesakes if _may_be_one(key, other) and _agree(values, merged[other])), None)
        if same is None:
            namesakes.append(key)
        merged[same or key] = values | merged.get(same or key, {})
    return merged


def _is_incidental(key: str, value: Setting) -> bool:
    is_left_open = value == -1 and key == "max_steps"  # the Trainer's state has the count that the epochs come to
    is_process = key == "rank" and value in (0, -1)  # an adapter's rank is above 0
    return is_left_open or is_process or bool(_INCIDENTAL.fullmatch(key))


def _usual_name(key: str) -> str:
    name = key.rpartition(".")[2]
    return _USUAL_NAME.get(name, name)


def _may_be_one(key: str, other: str) -> bool:
    """Whether one key's section lies within the other's. `generator.lr` and `critic.lr` are two settings."""
    shorter, longer = sorted((key.split(".")[:-1], other.split(".")[:-1]), key=len)
    return longer[len(longer) - len(shorter) :] == shorter


def _agree(values: _Values, others: _Values) -> bool:
    return all(_comparable(value) == _comparable(others[place]) for place, value in values.items() if place in others)


def _comparable(value: Setting) -> object:
    """Returns a value without its dates, and with NaN equal to itself."""
    return _DATE.sub("", value) if isinstance(value, str) else _shown(value)


def _shown(value: Setting) -> Setting:
    """Returns a value that strict JSON can hold."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return valid_text(value) if isinstance(value, str) else value


def _weight(key: str) -> int:
    spelled = f"{key.rpartition('.')[0]}.{_usual_name(key)}"
    return next((place for place, words in enumerate(_BY_WEIGHT) if words.search(spelled)), len(_BY_WEIGHT))
