"""Accounts for the files beside a model's own, so that none is passed over in silence.

Each is checked for damage, gives its weights to be scanned, is known to be beside the point, or is reported as unread.
In a save, that goes for every file. In any other folder, it goes for configs, tokenizers and further weights.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path

from msgspec import structs

from tfdebug.loaders import limits
from tfdebug.loaders.checkpoints import file_kinds, folders
from tfdebug.loaders.checkpoints.configs import PIPELINE_INDEX
from tfdebug.loaders.checkpoints.folders import WeightSet
from tfdebug.loaders.checkpoints.load import finish_loading, load_stored, load_weight_set
from tfdebug.loaders.checkpoints.whole_files import check_whole
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.probe import Probe, defect_from_error, reject_dangling_link, reject_placeholder_file
from tfdebug.loaders.formats.registry import load_file, recognise
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import names_a_zero_folder, parse_name, ranks_in
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.posix import open_descriptor
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, SavedOptimizer
from tfdebug.loaders.tensors.learned import learned_tensors, names_an_optimizer_tensor, optimizer_tensors
from tfdebug.loaders.tensors.nested import names_an_average
from tfdebug.loaders.tensors.state_keys import names_a_parameter
from tfdebug.loaders.tensors.tensor import Tensor

_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1a]*|(\xff\xfe|\xfe\xff).*", re.DOTALL)


def load_side_files(
    path: str,
    model: Checkpoint,
    *,
    is_variant: bool = False,
    is_save: bool = False,
    companions: Iterable[str] = (),
    known: Collection[str] = (),
) -> Checkpoint:
    """Returns what lies beside the model that was loaded from `path`, or from within it.

    The result has the files' defects, their weights as `other_weights`, and their optimizer state as `other_tensors`.
    `is_variant` says that the user chose the model, and so passed over the folder's other weights. `is_save` says that
    a trainer saved the folder, whatever it holds. `companions` belong to it though they lie elsewhere, and the `known`
    files are judged by the caller.
    """
    is_save = fs.is_folder(path) and (is_save or _is_save(path, model))
    root = path if fs.is_folder(path) else os.path.dirname(path)
    walk = _Walk(root, model, known, is_variant=is_variant, is_save=is_save)
    if fs.is_folder(path):
        walk.add_folder(path, limits.MAX_FOLDER_DEPTH)
    for folder in (component.folder for component in model.components if component.folder is not None):
        if fs.is_folder(path):
            walk.add_folder(folder, 1)
        else:
            walk.add_settings(folder)
    walk.add_paths(filter(fs.exists, companions))
    return walk.found


def load_stray_files(paths: Iterable[str]) -> Checkpoint:
    """Returns the same for files or folders of a run that belong to none of its checkpoints."""
    paths = list(paths)
    walk = _Walk(os.path.dirname(paths[0]), Checkpoint())
    walk.add_paths(paths)
    return walk.found


def _is_save(folder: str, model: Checkpoint) -> bool:
    """Whether a trainer wrote the folder to resume from, as opposed to a model that was exported or published."""
    names = list_folder(folder)
    has_optimizer = any(file_kinds.names_optimizer_state(name) and not name.endswith(".json") for name in names)
    is_distributed = model.is_partition or any(
        each.format == "torch distributed" or ranks_in(os.path.relpath(each.file.path, folder)) for each in model.files
    )
    is_numbered = parse_name(os.path.basename(fs.absolute(folder))).is_standard
    marks = (file_kinds.names_resume_state, file_kinds.names_a_pointer, names_a_zero_folder)
    return has_optimizer or is_distributed or is_numbered or any(mark(name) for name in names for mark in marks)


class _Walk:
    """Goes through a checkpoint's folders, and takes each file that nothing has accounted for yet."""

    def __init__(
        self,
        root: str,
        model: Checkpoint,
        known: Collection[str] = (),
        *,
        is_variant: bool = False,
        is_save: bool = False,
    ) -> None:
        self.found = Checkpoint()
        self._root, self._is_variant, self._is_save = root, is_variant, is_save
        self._known = frozenset(map(fs.normal, known))
        self._accounted = set(self._known)
        self._account_for(model)
        self._model_files = [fs.normal(each.file.path) for each in model.files]
        named = [*self._model_files, *(path for defect in model.defects for path in defect.paths)]
        self._model_folders = {
            str(up) for folder in set(map(os.path.dirname, named)) for up in Path(folder, "_").parents
        }
        self._entered: set[str] = set()

    def add_paths(self, paths: Iterable[str]) -> None:
        """Takes files, and folders as saves of their own."""
        for path in paths:
            if fs.is_folder(path):
                was_save, self._is_save = self._is_save, True
                self.add_folder(path, limits.MAX_FOLDER_DEPTH)
                self._is_save = was_save
            else:
                self._take(path, self._add_file)

    def add_settings(self, folder: str) -> None:
        """Checks only the configs and the tokenizer in a folder."""
        self._take(folder, partial(self._add_named, file_kinds.names_settings))

    def _add_named(self, is_wanted: Callable[[str], bool], folder: str) -> None:
        self.add_paths(_paths(folder, is_wanted))

    def add_folder(self, folder: str, depth: int) -> None:
        if (real := fs.real(folder or ".")) not in self._entered:
            self._entered.add(real)
            self._take(folder, partial(self._add_contents, depth=depth))

    def _take(self, path: str, add: Callable[[str], None]) -> None:
        """Calls `add` unless the path is accounted for. Any failure becomes a defect, so the walk goes on."""
        if fs.normal(path) in self._accounted and not fs.is_folder(path):
            return
        try:
            add(path)
        except DamagedFileError as error:
            self._add_defects(path, [defect_from_error(path, error)])
        except TfdebugError as error:
            self.found.defects.append(Defect(DefectKind.UNREADABLE, (path,), str(error)))
        self._accounted.add(fs.normal(path))

    def _add_contents(self, folder: str, depth: int) -> None:
        if depth < 0:
            raise TfdebugError(f"{folder}: is nested past the limit of {limits.MAX_FOLDER_DEPTH} levels of folders")
        if len(self._entered) > limits.MAX_FOLDERS:
            raise TfdebugError(f"{self._root}: holds folders past the limit of {limits.MAX_FOLDERS:,}")
        sets = folders.find_weight_sets(folder)
        is_pipeline = fs.is_file(os.path.join(folder, PIPELINE_INDEX))
        holds_model = str(Path(folder)) in self._model_folders
        format = folders.find_folder_format(folder, sets)
        if format and not format.is_loose and not holds_model:
            self._add_tensors(folder, load_stored(folder))
        if format and format.owns_every_file:
            return
        if self._is_save and any(ranks_in(found.label) for found in sets):
            self._add_rank_files(folder)
        for found in sets:
            if holds_model and (is_pipeline or self._is_same_model(found)):
                self._accounted.update(map(fs.normal, found.paths))
            elif found.sharded:
                self._take(found.paths[0], partial(self._add_shards, found))
        for path in _paths(folder, lambda name: not name.startswith((".", "__pycache__"))):
            if not fs.is_folder(path):
                self._take(path, self._add_file)
            elif self._belongs(path):
                self.add_folder(path, depth - 1)
            elif is_pipeline:
                self.add_settings(path)
            elif self._is_save and file_kinds.names_data(os.path.basename(path)):  # `target/` may be a second network
                self._take(path, partial(self._add_named, file_kinds.names_a_file_of_weights))

    def _add_rank_files(self, folder: str) -> None:
        """Takes the files that each rank wrote one of, such as the optimizer's, together. So a missing one is seen."""
        from tfdebug.loaders.formats.distributed import rank_files, rank_groups

        judged = rank_groups.optimizer_group(folder) if fs.normal(folder) in self._known else None
        for group in rank_groups.find_groups(folder):
            paths = {fs.normal(path) for path in group.paths}
            if group != judged and paths.isdisjoint(self._accounted):
                self._add_tensors(group.path, rank_files.load_group(group))
                self._accounted |= paths
            elif group == judged:
                self._accounted |= paths

    def _is_same_model(self, found: WeightSet) -> bool:
        """Whether a set of weights is the model in another format or precision: a variant that was not chosen."""
        folder = os.path.dirname(fs.normal(found.paths[0]))
        names = (os.path.basename(path) for path in self._model_files if os.path.dirname(path) == folder)
        if (own := next(filter(None, map(folders.split_name, names)), None)) is None:
            return False
        if self._is_variant:
            return True
        is_alike = found.stem in folders.KNOWN_STEMS and found.is_adapter == own.is_adapter
        return (is_alike or found.stem == own.stem) and not (self._is_save and names_an_average(found.variant))

    def _belongs(self, subfolder: str) -> bool:
        """Whether a subfolder is a part of this checkpoint, and not its logs, its data or another checkpoint."""
        parent, name = os.path.split(subfolder)
        if not self._is_save:
            return bool(file_kinds.names_a_module_folder(name))
        if str(Path(subfolder)) in self._model_folders:
            return True
        if names_a_zero_folder(name):
            return sum(map(names_a_zero_folder, list_folder(parent))) == 1
        if name.isdecimal():  # ranks count from 0 without a gap, and steps do not
            numbers = set(filter(str.isdecimal, list_folder(parent)))
            return numbers == set(map(str, range(len(numbers))))
        return not (parse_name(name).is_standard or file_kinds.names_a_log_folder(name) or file_kinds.names_data(name))

    def _add_shards(self, found: WeightSet, path: str) -> None:
        if self._is_save or not file_kinds.names_an_export(found.label):
            self._add_tensors(path, load_weight_set(found))

    def _add_file(self, path: str) -> None:
        name = os.path.basename(path)
        is_json = name.endswith(".json") and not (file_kinds.names_a_log(name) or file_kinds.names_a_marker(name))
        is_settings = file_kinds.names_settings(name) or (self._is_save and is_json)
        may_hold_weights = file_kinds.has_tensor_suffix(name) and not file_kinds.names_arguments(name)
        is_wanted = self._is_save or is_settings or (may_hold_weights and not file_kinds.names_an_export(name))
        if not is_wanted or open_descriptor(path) is not None:  # the shell may have put the report here
            return
        reject_dangling_link(path)
        if is_settings:
            check_whole(fs.file(path))
        elif not file_kinds.cannot_hold_weights(name):
            self._add_by_content(Probe(fs.file(path)))

    def _add_by_content(self, probe: Probe) -> None:
        path, name = probe.file.path, probe.name
        is_named = file_kinds.has_tensor_suffix(name)
        if not probe.head and not is_named:  # a marker, or the part of a rank that had nothing to save
            return
        format = recognise(probe)
        if format is None and file_kinds.names_a_saved_state(name):
            reject_placeholder_file(probe.head)
            # Outside a save, a pickle may be a scikit-learn scaler that joblib compressed.
            if self._is_save or file_kinds.names_weights(name) or not name.endswith(file_kinds.PICKLE_SUFFIXES):
                self._add_tensors(path, load_file(path))
            return
        # In a form that is not read, these are still known to hold no weights of their own.
        is_explained = file_kinds.names_data(name) or file_kinds.names_an_export(name) or name.endswith(".model")
        if format and (format.suffixes or not is_explained):
            part = load_file(path)
            if is_named or not part.is_damaged:  # some formats' signatures are weak
                self._add_tensors(path, part)
                return
        if self._is_save and not is_explained and (is_named or not _TEXT.fullmatch(probe.head)):
            raise TfdebugError(f"{path}: not a format that tfdebug reads, so its contents were not checked")

    def _add_tensors(self, path: str, part: Checkpoint) -> None:
        """Adds a file's or a folder's defects, and its tensors under names that start with its own."""
        self._account_for(part)
        finish_loading(part, path)
        name = os.path.basename(path)
        learned, harmless = learned_tensors(part), [DefectKind.UNKNOWN_GLOBALS]
        if not self._looks_learned(name, learned):
            learned = []
            harmless += [DefectKind.UNREADABLE]  # such as a second pickle of predictions
        self._add_defects(path, [defect for defect in part.defects if defect.kind not in harmless])
        prefix = f"{self._relative(path)}/"
        is_optimizer = any(map(file_kinds.names_optimizer_state, prefix.split("/")))
        weights = {tensor.name for tensor in part.other_weights}
        for tensor in learned:
            is_state = tensor.name not in weights and (is_optimizer or names_an_optimizer_tensor(tensor.name))
            (self.found.other_tensors if is_state else self.found.other_weights).append(_within(prefix, tensor))
            if not is_state and part.files and self.found.files[-1:] != part.files[-1:]:
                self.found.files += part.files
        self.found.other_tensors += [_within(prefix, tensor) for tensor in optimizer_tensors(part)]
        if self.found.other_tensors:
            self.found.optimizer = SavedOptimizer()

    def _looks_learned(self, name: str, tensors: list[Tensor]) -> bool:
        """Whether a file's tensors are weights or state. Outside a save, some name has to say so."""
        if any(names_a_parameter(each.name) or names_an_optimizer_tensor(each.name) for each in tensors):
            return True
        if file_kinds.names_resume_state(name):
            return False
        return file_kinds.names_weights(name) or (self._is_save and not file_kinds.names_data(name))

    def _add_defects(self, path: str, defects: list[Defect]) -> None:
        folder = self._relative(path) if fs.is_folder(path) else os.path.dirname(self._relative(path))
        place = f"in {folder}/, " if folder else ""
        self.found.defects += [structs.replace(each, detail=place + each.detail, tensors=()) for each in defects]

    def _relative(self, path: str) -> str:
        return os.path.relpath(path, self._root or ".")

    def _account_for(self, checkpoint: Checkpoint) -> None:
        self._accounted.update(fs.normal(each.file.path) for each in checkpoint.files)
        self._accounted.update(fs.normal(path) for defect in checkpoint.defects for path in defect.paths)


def _paths(folder: str, is_wanted: Callable[[str], bool]) -> list[str]:
    return [os.path.join(folder, name) for name in list_folder(folder) if is_wanted(name)]


def _within(prefix: str, tensor: Tensor) -> Tensor:
    return structs.replace(tensor, name=prefix + tensor.name)
