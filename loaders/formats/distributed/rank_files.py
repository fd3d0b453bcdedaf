"""Loads a model or an optimizer that is saved as a file for each rank.

Shards that state their own placements are joined into whole tensors. Any others stay apart, under their rank's name.
"""

from contextlib import suppress

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.distributed import rank_groups, ranks, verl
from tfdebug.loaders.formats.distributed.rank_groups import RankGroup
from tfdebug.loaders.formats.distributed.shard_join import NotJoinableError, join_ranks, mesh_size
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, SavedOptimizer


def load(folder: str) -> Checkpoint:
    """Loads the model in a folder of rank files, or in a run or a step of verl's."""
    if group := rank_groups.model_group(folder):
        return load_group(group)
    if isinstance(inner := verl.model_folder(folder), Checkpoint):
        return inner
    if group := rank_groups.model_group(inner):
        return load_group(group)
    raise TfdebugError(f"{inner}: holds no rank files of a model; name the folder that holds its weights")


def load_optimizer_ranks(folder: str) -> Checkpoint | None:
    """Loads the optimizer's rank files from the same folders as `load`, or returns None if there are none.

    The tree is a torch optimizer's `state_dict()`. If the ranks cannot be joined, it has one under each rank's name.
    """
    group = rank_groups.optimizer_group(folder)
    if group is None and isinstance(inner := verl.model_folder(folder), str) and inner != folder:
        group = rank_groups.optimizer_group(inner)
    if group is None:
        return None
    state = load_group(group)
    state.move_to_other_tensors(state.tensors)
    state.optimizer = SavedOptimizer()
    return state


def load_group(group: RankGroup) -> Checkpoint:
    labels = ["rank_" + "_".join(f"{number:02}" for number in rank) for rank in group.names]
    parts = dict(zip(labels, fs.for_each(load_part, group.paths), strict=True))
    size = mesh_size(parts.values())
    absence = _absence(group, size)
    if size:
        with suppress(NotJoinableError):
            return join_ranks(parts, group.path, absence)
    whole = Checkpoint(is_partition=True, tree={label: part.tree for label, part in parts.items()})
    for label, part in parts.items():
        ranks.add_rank(whole, part, f"{label}/")
    whole.defects = ranks.without_repeated_notes([*whole.defects, *filter(None, [absence])])
    return whole


def _absence(group: RankGroup, mesh_size: int) -> Defect | None:
    """Returns a defect that names the missing files, by the ranks' numbering and by the size of their mesh."""
    size = group.world_size or (mesh_size if len(min(group.names)) == 1 else 0)
    is_counted_from_one = not group.world_size and len(group.names) == mesh_size
    if is_counted_from_one or not (holes := ranks.absent_ranks(group.names, [size])):
        return None
    why = f"from a checkpoint saved by {size:,} ranks" if size > len(group.names) else "though a later rank is there"
    return ranks.missing_files_defect(group.folder, [group.name_of(rank) for rank in holes], why)
