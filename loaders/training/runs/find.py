"""Walks a run's folder, and sorts what it holds into checkpoints, logs, gradient dumps and recordings."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from msgspec import Struct, field, structs

from tfdebug.loaders.checkpoints import file_kinds, folders
from tfdebug.loaders.checkpoints.configs import SIDECAR_NAMES
from tfdebug.loaders.checkpoints.file_kinds import names_optimizer_state
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import Name, names_gradients, ordinals, parse_name
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.limits import MAX_FOLDER_DEPTH, MAX_FOLDERS
from tfdebug.loaders.training.recording import is_recording
from tfdebug.loaders.training.runs.restarts import split_superseded
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint, holds_weights, weights_of
from tfdebug.loaders.training.runs.several import RunPlace, Save, holds_a_job, split_runs

MAX_STRAY_FILES = 1000
"""How many files of tensors outside the checkpoints are opened. More are a data set, and are reported as unread."""
_MAX_DATED_FILES = 100
"""How many of a run's files are asked for their date, to tell the newest run."""

_UNNUMBERED_CHECKPOINT = re.compile(r"final|best|last|model|checkpoint|ckpt|weights|lora", re.IGNORECASE)
_WHOLE_CHECKPOINT = re.compile(r"final|best|last|checkpoint|ckpt")
"""Matches a file that is a checkpoint of its own, and no part of a model that lies beside it."""
_KEPT_FOLDER = re.compile(r"(?<![a-z])(final|best|last|latest)(?![a-z])", re.IGNORECASE)
_ATTEMPT = re.compile(r"(?<![a-z])(seed|fold|version|run|trial)[-_=]?[0-9]")
"""Matches a series that another training wrote, where any other is a second model of the same one."""
_VERSION_FOLDER = re.compile(r"(?<=version_)[0-9]+")
_NOT_OUTPUT = ("__pycache__", "node_modules", "site-packages")


class RunFolder(Struct, kw_only=True):
    """What a training job's output folder holds."""

    path: str
    checkpoints: list[SavedCheckpoint] = field(default_factory=list)
    """The checkpoints: the numbered ones in order, and then the others."""
    strays: list[SavedCheckpoint] = field(default_factory=list)
    """The other files and folders that may hold weights or an optimizer's state."""
    gradient_dumps: list[str] = field(default_factory=list)
    recording: str | None = None
    loose_files: list[str] = field(default_factory=list)
    """The files that are none of the above, and so may be logs."""
    passed_over: list[str] = field(default_factory=list)
    """The path of the newest checkpoint of each other series."""
    other_versions: list[SavedCheckpoint] = field(default_factory=list)
    """The checkpoints of Lightning's other `version_N`, newest first. This run may have been resumed from one."""
    remarks: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """Where a limit stopped the search."""
    runs: list[RunPlace] = field(default_factory=list)
    """If the folder holds several runs, all of them. Everything else here is of the `newest`."""
    newest: RunPlace | None = None

    @property
    def scope(self) -> str:
        """The folder that holds this run and no other."""
        return self.newest.path if self.newest else self.path


class _Entry(Struct, frozen=True):
    """A file or folder that may be a checkpoint or a dump."""

    path: str
    name: Name
    companions: tuple[str, ...] = ()
    has_weights: bool = True

    @property
    def parent(self) -> str:
        return os.path.dirname(self.path)


class _Contents(Struct):
    """All that a walk found."""

    entries: list[_Entry] = field(default_factory=list)
    dumps: list[_Entry] = field(default_factory=list)
    recordings: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    unsearched: list[str] = field(default_factory=list)


def find_run(folder: str, variant: str | None = None) -> tuple[RunFolder, bool]:
    """Finds the run in a folder, and says whether `variant` chose its series, as `ema` does for `ema_100.pt`.

    If it chose none, `variant` is left to choose among the weights within each checkpoint.
    """
    if fs.is_file(folder):
        raise TfdebugError(f"{folder}: is a file; give the folder that the training job wrote to")
    folder = fs.normal(folder)
    if fs.is_folder(folder) and not fs.shows_all(folder):
        raise TfdebugError(f"{folder}: the server does not list this folder, so a run's checkpoints cannot be found")
    contents = _walk(folder)
    run = RunFolder(path=folder)
    all_series = sorted(_find_series(contents.entries), key=_preference, reverse=True)
    asked = [group for group in all_series if variant and variant.lower() in group[0].name.template]
    series = (asked or all_series)[0] if all_series else []
    run.runs = split_runs(folder, _saves(all_series, contents.entries), contents.files, contents.recordings)
    if run.runs and not series:
        return _newest_without_series(run, contents, variant)
    run.newest = next((place for place in run.runs if series[0].path.startswith(place.prefixes)), None)
    run.runs = run.runs if run.newest else []
    others = [group for group in all_series if group is not series]
    twins = [] if asked else [entry for group in others for entry in group]
    numbered = _numbered_checkpoints(series, contents.files, twins)
    run.checkpoints, superseded = split_superseded(numbered + _unnumbered_checkpoints(folder, series, contents.entries))
    run.passed_over = [_numbered_checkpoints(group)[-1].path for group in others]
    versions = [group for group in others if _is_another_version(group[0], series[0])]
    run.other_versions = [checkpoint for group in versions for checkpoint in reversed(_numbered_checkpoints(group))]
    if superseded:
        run.remarks.append(
            "The job was restarted in this folder. The earlier checkpoints of the steps that it repeated are left out."
        )
    if contents.unsearched:
        run.remarks.append(f"The search stopped at {contents.unsearched[0]}, because there are too many folders.")
    for path in contents.unsearched:
        if not file_kinds.names_a_data_set(os.path.relpath(path, folder)):
            run.unread.append(f"{path} was not searched, since the run has more than {MAX_FOLDERS:,} folders")

    is_own = _ownership(run, series, all_series)
    run.loose_files = list(filter(is_own, contents.files))
    run.recording = next(filter(is_own, contents.recordings), None)
    dumps = [entry for entry in contents.dumps if is_own(entry.path)]
    run.gradient_dumps = [entry.path for entry in max(_grouped(dumps), key=len, default=[])]
    if not asked:  # the other series are then variants that were not chosen
        strays = [each for each in _strays(run, contents, superseded) if is_own(each.path)]
        run.strays = strays[:MAX_STRAY_FILES]
        if left := strays[MAX_STRAY_FILES:]:
            run.unread.append(
                f"{left[0].path} and later files were not read, since they are past the limit of {MAX_STRAY_FILES:,} "
                "other files"
            )
    return run, bool(asked)


def _saves(all_series: list[list[_Entry]], entries: list[_Entry]) -> Iterator[Save]:
    for first, *_ in all_series:
        yield Save(first.parent, first.name.template, "series")
    for entry in entries:
        if not entry.name.is_numbered and _UNNUMBERED_CHECKPOINT.search(template := entry.name.template):
            yield Save(entry.parent, template, "checkpoint" if _WHOLE_CHECKPOINT.search(template) else "model")


def _newest_without_series(run: RunFolder, contents: _Contents, variant: str | None) -> tuple[RunFolder, bool]:
    """Finds, of runs that have no numbered checkpoints, the one that saved last, or else the one that logged last."""

    def preference(place: RunPlace) -> tuple[object, ...]:
        saved = [entry.path for entry in contents.entries if entry.path.startswith(place.prefixes)]
        written = saved or [path for path in contents.files if path.startswith(place.prefixes)][:_MAX_DATED_FILES]
        return bool(saved), place.is_certain, _last_minute(written), natural_key(place.path)

    newest = max(run.runs, key=preference)
    found, is_chosen = find_run(newest.path, variant)
    found.loose_files += [path for path in contents.files if path.startswith(newest.prefixes[1:])]
    if _VERSION_FOLDER.search(os.path.basename(newest.path)):  # what Lightning's job printed lies above its versions
        taken = tuple(prefix for place in run.runs for prefix in place.prefixes)
        found.loose_files += [path for path in contents.files if not path.startswith(taken)]
        found.recording = found.recording or next(
            (path for path in contents.recordings if not path.startswith(taken)), None
        )
    found.runs, found.newest = run.runs, newest
    found.remarks.insert(0, _remark_on_newest(len(run.runs), newest.path, run.path))
    return found, is_chosen


def _remark_on_newest(count: int, newest: str, root: str) -> str:
    return f"The folder holds {count:,} runs. The newest was read: {os.path.relpath(newest, root)}."


def _strays(run: RunFolder, contents: _Contents, superseded: list[SavedCheckpoint]) -> Iterator[SavedCheckpoint]:
    """Yields what may hold weights or an optimizer's state, and is no part of a checkpoint or of a data set."""
    known = [*run.checkpoints, *run.other_versions, *superseded]
    taken = {fs.real(path) for each in known for path in (each.path, *each.companions)}
    found = {entry.path: entry.companions for entry in contents.entries if entry.has_weights}
    for path in contents.files:
        name = os.path.basename(path)
        is_state = names_optimizer_state(name) or file_kinds.names_resume_state(name)
        is_in_no_set = name.endswith((".npy", *file_kinds.PICKLE_SUFFIXES)) and file_kinds.names_weights(name)
        if (is_state and file_kinds.has_tensor_suffix(name)) or is_in_no_set:
            found[path] = ()
    for path, companions in found.items():
        relative = os.path.relpath(path, run.path)
        *parents, name = Path(relative).parts
        is_data = any(map(file_kinds.names_a_data_set, parents)) and not file_kinds.names_weights(name)
        if not is_data and taken.isdisjoint((fs.real(path), fs.real(os.path.dirname(path) or "."))):
            taken.add(fs.real(path))
            yield SavedCheckpoint(name=relative, path=path, companions=companions, is_stray=True)


def _ownership(run: RunFolder, series: list[_Entry], all_series: list[list[_Entry]]) -> Callable[[str], bool]:
    """Returns a test of whether a file is the run's own.

    It is if it lies in scope, in no other run, and no nearer to the checkpoints of an experiment of another kind.
    """
    scope = _scope(run, series, all_series)
    elsewhere = (group[0] for group in all_series if group[0].parent != series[0].parent)
    rivals = [each.path for each in elsewhere if all(each.name.likelihood) and Path(each.path).is_relative_to(scope)]
    if rivals and not run.runs:
        run.remarks.append(f"Other folders hold checkpoints too, such as {rivals[0]}. They were not read.")
    own = run.newest.prefixes if run.newest else ()
    others = tuple(prefix for place in run.runs if place is not run.newest for prefix in place.prefixes)

    def is_own(path: str) -> bool:
        if path.startswith(others):
            return False
        is_theirs = any(shared_depth(path, rival) > shared_depth(path, series[0].path) for rival in rivals)
        return not is_theirs and (Path(path).is_relative_to(scope) or path.startswith(own))

    return is_own


def _is_another_version(entry: _Entry, own: _Entry) -> bool:
    return entry.parent != own.parent and _VERSION_FOLDER.sub("", entry.parent) == _VERSION_FOLDER.sub("", own.parent)


def _walk(root: str) -> _Contents:
    contents = _Contents()
    level = [root]
    seen = {fs.real(root)}
    above = {str(parent) for real in seen for parent in Path(real).parents}  # a link may lead back up
    for _ in range(MAX_FOLDER_DEPTH + 1):
        below = []
        for folder in level:
            try:
                subfolders = _add_folder(folder, contents, is_root=folder == root)
            except TfdebugError:  # a checkpoint that was rotated away, or someone else's folder
                if folder == root:
                    raise
                continue
            if len(seen) + len(subfolders) > MAX_FOLDERS:
                contents.unsearched.append(folder)
                continue
            for path in subfolders:
                if (real := fs.real(path)) not in seen and real not in above:
                    seen.add(real)
                    below.append(path)
        level = below
    if contents.unsearched and not contents.entries and not contents.recordings:
        raise TfdebugError(f"{root}: holds over {MAX_FOLDERS:,} folders; give the folder of one run")
    return contents


def _add_folder(folder: str, contents: _Contents, *, is_root: bool) -> list[str]:
    """Adds what one folder holds, and returns the subfolders to go into."""
    names = [name for name in list_folder(folder) if not name.startswith(".") and name not in _NOT_OUTPUT]
    if is_recording(folder):
        contents.recordings.append(folder)
        if not is_root:
            return []
    holds_dumps = not is_root and names_gradients(os.path.basename(folder))
    for found in folders.find_weight_sets(folder):
        if found.suffix != ".npy" and not names_optimizer_state(found.stem):
            parsed = parse_name(".".join(filter(None, (found.stem, found.variant))))
            path, *companions = found.paths
            is_dump = holds_dumps or names_gradients(found.stem)
            (contents.dumps if is_dump else contents.entries).append(_Entry(path, parsed, tuple(companions)))
    subfolders = []
    for name in names:
        if not fs.is_folder(path := os.path.join(folder, name)):
            contents.files.append(path)
        elif folders.was_rotated_away(path):
            continue
        elif not holds_dumps and (entry := _checkpoint_folder(path, names)):
            contents.entries.append(entry)
        elif folder not in contents.recordings or not is_recording(path):
            subfolders.append(path)
    return subfolders


def _checkpoint_folder(path: str, names_beside: Sequence[str]) -> _Entry | None:
    """Returns an entry if the folder is one checkpoint."""
    base = os.path.basename(path)
    name = parse_name(base.removesuffix(".ckpt"))
    with suppress(TfdebugError):
        if name.is_standard:
            return _Entry(path, name, has_weights=weights_of(path) is not None)
        if (name.is_numbered or _KEPT_FOLDER.search(base)) and not names_gradients(base):
            names = list_folder(path)
            is_a_run = any(parse_name(os.path.splitext(n)[0]).is_standard for n in names)
            is_a_run |= name.is_numbered and not name.likelihood[1] and holds_a_job(names, names_beside)
            is_whole = weights_of(path) is not None if name.template == "#" else holds_weights(path)
            return _Entry(path, name) if is_whole and not is_a_run else None
    return _Entry(path, name, has_weights=False) if name.is_standard else None  # it could not be listed


def _grouped(entries: list[_Entry]) -> list[list[_Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.parent, entry.name.template].append(entry)
    return list(groups.values())


def _find_series(entries: list[_Entry]) -> list[list[_Entry]]:
    """Groups the numbered entries into series, and drops those without weights.

    `step_1` and `step_2` may hold only pictures, but a lone `checkpoint-500` without weights is a failed checkpoint.
    """
    return [
        group
        for group in _grouped([entry for entry in entries if entry.name.is_numbered])
        if any(entry.has_weights for entry in group) or group[0].name.template == "checkpoint-#"
    ]


def _preference(group: list[_Entry]) -> tuple[object, ...]:
    """Returns a sort key that is highest for the likeliest series: of several runs, the one that saved last."""
    minute = _last_minute([entry.path for entry in group])
    return group[0].name.likelihood, minute, natural_key(group[0].parent), len(group)


def _last_minute(paths: Sequence[str]) -> int:
    """Returns when the last of some files changed. A copy may have lost its dates, so only whole minutes count."""
    with suppress(OSError):
        return int(max((fs.status(path).modified_ns for path in paths), default=0) // 60e9)
    return 0


def _scope(run: RunFolder, series: list[_Entry], all_series: list[list[_Entry]]) -> str:
    """Returns the folder that holds this run and no other, so that another run's log is not taken for its own."""
    root = run.path
    if run.newest:
        run.remarks.append(_remark_on_newest(len(run.runs), run.newest.path, root))
    if not series:
        return root
    own = series[0]
    firsts = [group[0] for group in all_series if group is not series]
    rivals = [entry.parent for entry in firsts if entry.name.template == own.name.template]
    if not rivals:
        return root
    parts = Path(own.parent).relative_to(root).parts
    chain = [fs.normal(os.path.join(root, *parts[:count])) for count in range(len(parts) + 1)]
    scope = next((up for up in chain if not any(Path(r).is_relative_to(up) for r in rivals)), own.parent)
    if not run.newest:
        run.remarks.append(_remark_on_newest(len(rivals) + 1, scope, root))
    return scope


def _numbered_checkpoints(
    series: list[_Entry], files: Sequence[str] = (), twins: Sequence[_Entry] = ()
) -> list[SavedCheckpoint]:
    """Returns the checkpoints of a series in order.

    Each has with it the optimizer files and the `twins`, of other series, that lie beside it under the same numbers.
    """
    if not series:
        return []
    beside = defaultdict(list)
    for path in files:
        folder, name = os.path.split(path)
        if names_optimizer_state(name) and name.endswith(SUFFIXES) and folder == series[0].parent:
            beside[parse_name(os.path.splitext(name)[0]).counts].append(path)
    for twin in twins:
        if twin.parent == series[0].parent and twin.has_weights and not _ATTEMPT.search(twin.name.template):
            beside[twin.name.counts] += [twin.path, *twin.companions]
    checkpoints = [
        SavedCheckpoint(
            name=os.path.basename(entry.path),
            path=entry.path,
            ordinal=ordinal,
            step=entry.name.step if entry.name.step == ordinal else None,
            epoch=entry.name.epoch if ordinal in (entry.name.step, entry.name.epoch) else None,
            companions=(*entry.companions, *beside.get(entry.name.counts, ())),
        )
        for entry, ordinal in zip(series, ordinals([entry.name for entry in series]), strict=True)
    ]
    return sorted(checkpoints, key=lambda checkpoint: (checkpoint.ordinal, len(checkpoint.name), checkpoint.name))


def _unnumbered_checkpoints(root: str, series: list[_Entry], entries: list[_Entry]) -> list[SavedCheckpoint]:
    """Returns checkpoints such as `last.ckpt`, `best.pt` and a final model, but no link to a numbered one."""
    # kohya names its final file as the series without the number.
    final = re.sub(r"[-_=.]?(step|epoch)?[-_=]?#", "", series[0].name.template) if series else None
    named = [
        e
        for e in entries
        if not e.name.is_numbered and (_UNNUMBERED_CHECKPOINT.search(e.name.template) or e.name.template == final)
    ]
    has_checkpoints = any(e.parent == root and _WHOLE_CHECKPOINT.search(e.name.template) for e in named)
    if not series and not has_checkpoints and holds_weights(root) and _is_one_checkpoint(root):
        return [SavedCheckpoint(name=os.path.basename(fs.absolute(root)), path=root)]
    versions = [e.parent for e in named if e is named[0] or _is_another_version(e, named[0])]
    places = [root, series[0].parent] if series else sorted(versions, key=natural_key)[-1:]
    taken = {fs.real(entry.path) for entry in series}
    checkpoints = []
    for entry in named:
        if entry.parent in places and (real := fs.real(entry.path)) not in taken:
            taken.add(real)
            checkpoint = SavedCheckpoint(
                name=os.path.basename(entry.path), path=entry.path, companions=entry.companions
            )
            if entry.name.template.partition(".")[0] in folders.KNOWN_STEMS:
                sidecars = (os.path.join(entry.parent, name) for name in SIDECAR_NAMES)
                checkpoint = structs.replace(
                    checkpoint, is_export=bool(series), companions=(*entry.companions, *sidecars)
                )
            checkpoints.append(checkpoint)
    names = Counter(checkpoint.name for checkpoint in checkpoints)
    return [
        structs.replace(checkpoint, name=str(Path(checkpoint.path).relative_to(root)))
        if names[checkpoint.name] > 1
        else checkpoint
        for checkpoint in checkpoints
    ]


def _is_one_checkpoint(folder: str) -> bool:
    """Whether the folder is itself a checkpoint, with a config or an optimizer beside its weights."""
    sets = folders.find_weight_sets(folder)
    is_known = any(found.stem in folders.KNOWN_STEMS for found in sets)
    return is_known or (folders.find_folder_format(folder, sets) is not None and not is_recording(folder))


def shared_depth(path: str, other: str) -> int:
    """Counts the parts that two paths begin with in common."""
    pairs = zip(Path(path).parts, Path(other).parts, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
