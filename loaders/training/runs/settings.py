"""Gathers a run's settings from wherever its tools keep them: arguments, configs, checkpoints and trackers.

No pickle or YAML tag is executed, and Hydra's `${...}` is not resolved.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tfdebug.loaders.checkpoints.configs import ADAPTER_CONFIG, MODEL_CONFIG
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.training.logs.trackers.stores import find_stores, names_a_store
from tfdebug.loaders.training.runs.find import RunFolder, shared_depth
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint, optimizer_of
from tfdebug.loaders.training.runs.settings_files import PICKLE_SUFFIXES, read_config
from tfdebug.loaders.training.runs.settings_values import MAX_VALUES, Setting, flatten

__all__ = ["Setting", "read_settings"]

_TRAINER_FILES = ("training_args.bin", ADAPTER_CONFIG, MODEL_CONFIG, TRAINER_STATE)
_CONFIG_FILE = re.compile(
    r"(.*[._-])?(args|arguments|config|configuration|cfg|conf|h?params|hyper_?param(eter)?s|hyp|opts?|options|settings"
    r"|flags)([._-].*)?\.(json|ya?ml|toml|pkl)",
    re.IGNORECASE,
)
_NO_CONFIG_FILE = re.compile(
    r"tokenizer|generation|processor|sentence|result|metric"
    r"|^(params\.pkl$|(pyproject|tfdebug|environment|conda|meta|multirun)\.)",
    re.IGNORECASE,
)
_IN_A_WANDB_RUN = re.compile(r"run-[^/]*/files(/|$)")
"""W&B's `config.yaml` repeats, in wrappers, what its store holds."""
_MAX_CONFIG_FILES = 8
_CONFIG_KEYS = (
    *("hyper_parameters", "datamodule_hyper_parameters", "hparams", "config", "cfg", "args", "train_args"),
    *("training_args", "opt", "opts", "options", "model_args", "model_config", "model_kwargs"),
)
"""The keys under which a checkpoint holds settings."""
_NAMES_A_RATE = re.compile(r"(^|[._])(lr|learning_rate)0?$")
_OPTIMIZER_SETTINGS = ("weight_decay", "betas", "eps", "momentum", "nesterov")
_TRIED_CHECKPOINTS = 3
"""How many of the newest checkpoints are tried, since a job may have died while it saved."""


def read_settings(folder: RunFolder, stored_run: str | None = None) -> dict[str, Setting]:
    """Returns a run's settings by dotted key, such as `learning_rate` or `optim.lr`, without any secret.

    A key does not say which file it is from, and where two files have it, the one nearer to the training wins. A file
    that cannot be read is passed over. `stored_run` picks one of a tracker's runs, where the newest is not meant.
    """
    settings: dict[str, Setting] = {}
    for config in _configs(folder, stored_run, settings):
        for key, value in flatten(config).items():
            if len(settings) < MAX_VALUES:
                settings.setdefault(key, value)
    return settings


def _configs(folder: RunFolder, stored_run: str | None, known: dict[str, Setting]) -> Iterator[Tree]:
    """Yields each config of a run, the surest first. `known` has what those before it gave."""
    numbered = [each for each in reversed(folder.checkpoints) if each.ordinal is not None][:_TRIED_CHECKPOINTS]
    newest = numbered + [each for each in folder.checkpoints if each.ordinal is None][:_TRIED_CHECKPOINTS]
    places = [each.path for each in newest if fs.is_folder(each.path)]
    for name in _TRAINER_FILES:
        yield next(filter(None, (read_config(os.path.join(place, name)) for place in places)), None)
    saved = next(filter(None, map(_saved_state, newest)), {})
    yield from (saved.get(key) for key in _CONFIG_KEYS)
    yield from map(read_config, _config_files(folder))
    yield from map(read_config, _other_configs_within(places[0]) if places else ())
    if any(map(names_a_store, folder.loose_files)):
        from tfdebug.loaders.training.logs.trackers.load import load_config

        yield load_config(find_stores(folder.scope), stored_run)
    if not any(map(_NAMES_A_RATE.search, known)):
        yield _optimizer_settings(saved) or next(filter(None, map(_separate_optimizer_settings, newest)), None)


def _saved_state(checkpoint: SavedCheckpoint) -> dict[str, Tree]:
    """Returns all that a checkpoint of one pickle holds. No tensor is read."""
    state = read_config(checkpoint.path) if checkpoint.path.endswith(PICKLE_SUFFIXES) else None
    return state if isinstance(state, dict) else {}


def _config_files(folder: RunFolder) -> list[str]:
    """Returns the run's files that are named as configs: of each name, the one nearest to the checkpoints."""

    def nearness(path: str) -> tuple[int, int, object]:
        shared = shared_depth(path, folder.checkpoints[0].path) if folder.checkpoints else 0
        return shared, -path.count("/"), natural_key(path)

    files = [path for path in folder.loose_files if _is_a_config(path, folder.scope)]
    by_name = {os.path.basename(path): path for path in sorted(files, key=nearness)}
    nearest = sorted(by_name.values(), key=nearness, reverse=True)[:_MAX_CONFIG_FILES]
    nearest.sort(key=lambda path: os.path.basename(path) in (MODEL_CONFIG, TRAINER_STATE))
    return [*_hydra_config(folder), *nearest]


def _is_a_config(path: str, scope: str) -> bool:
    """Whether a file is named as a config, or is YAML or TOML at the top of the run, as a copy of a recipe is."""
    folder, name = os.path.split(path)
    if name in _TRAINER_FILES:
        return True
    is_recipe = folder == scope and name.lower().endswith((".yaml", ".yml", ".toml"))
    is_named = is_recipe or _CONFIG_FILE.fullmatch(name)
    return bool(is_named) and not _NO_CONFIG_FILE.search(name) and not _IN_A_WANDB_RUN.search(folder)


def _hydra_config(folder: RunFolder) -> list[str]:
    """Returns the config in the hidden folder that Hydra makes at the top of a job, if there is one."""
    first = next((each.path for each in folder.checkpoints), None) or next(iter(folder.loose_files), folder.scope)
    above = [first]
    while len(above[-1]) > len(folder.path):
        above.append(os.path.dirname(above[-1]))
    paths = (os.path.join(place, ".hydra", "config.yaml") for place in (folder.scope, *above))
    return list(islice(filter(fs.is_file, paths), 1))


def _other_configs_within(checkpoint: str) -> list[str]:
    with suppress(OSError):
        paths = (os.path.join(checkpoint, name) for name in fs.names(checkpoint) if name not in _TRAINER_FILES)
        return [path for path in paths if _is_a_config(path, checkpoint)][:_MAX_CONFIG_FILES]
    return []


def _separate_optimizer_settings(checkpoint: SavedCheckpoint) -> dict[str, Tree]:
    with suppress(TfdebugError):
        if path := optimizer_of(checkpoint):
            return _optimizer_settings(read_config(path))
    return {}


def _optimizer_settings(state: Tree) -> dict[str, Tree]:
    """Returns the settings of a torch optimizer's first group. A scheduler keeps the rate it began with there."""
    holders = [state, *state.values()] if isinstance(state, dict) else []
    for holder in (each[0] if isinstance(each, list) and each else each for each in holders):
        groups = holder.get("param_groups") if isinstance(holder, dict) else None
        if isinstance(groups, list) and groups and isinstance(group := groups[0], dict) and "lr" in group:
            rate = group.get("max_lr", group.get("initial_lr", group["lr"]))
            return {"optimizer": {"lr": rate} | {key: group[key] for key in _OPTIMIZER_SETTINGS if key in group}}
    return {}
