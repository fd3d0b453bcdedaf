"""Lists the runs of a folder that holds nothing but a tracker's store."""

from collections import Counter

from tfdebug.loaders.training.logs.file_names import is_printed_name
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.trackers.stores import find_stores
from tfdebug.loaders.training.runs.find import RunFolder
from tfdebug.loaders.training.runs.several import RunPlace


def tracked_runs(folder: RunFolder, store: str, log: Log) -> tuple[list[RunPlace], RunPlace] | None:
    """Returns the runs of the `store` that a log was read from, oldest first, and its own. None if it is alone."""
    if log.run is None:
        return None
    from tfdebug.loaders.training.logs.trackers.load import live_runs

    runs = live_runs(find_stores(folder.path))
    # A database's runs have no folders, so each would be blamed for the crash that one job printed.
    if len(runs) < 2 or (any(run.folder is None for run in runs) and any(map(is_printed_name, folder.loose_files))):
        return None
    namesakes = Counter(run.name for run in runs)
    places = [
        RunPlace(
            run.folder or folder.path,
            log_folder=store,
            is_certain=False,
            stored_run=run.aliases[0],
            name=f"{run.name} ({run.aliases[0][:8]})" if namesakes[run.name] > 1 else run.name,
        )
        for run in runs
    ]
    own = [place for place, run in zip(places, runs, strict=True) if run.name == log.run]
    return (places, own[-1]) if own else None
