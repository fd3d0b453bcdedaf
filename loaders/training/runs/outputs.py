"""Chooses the files that hold what a run's last job printed."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from tfdebug.loaders.io import fs
from tfdebug.loaders.training.logs.file_names import is_printed_name, is_table_name
from tfdebug.loaders.training.logs.last_job import family_of, job_of, of_the_last_job, streams_beside
from tfdebug.loaders.training.runs.find import RunFolder
from tfdebug.loaders.training.runs.logs import is_in_a_data_set

_NO_OUTPUT = re.compile(r"\.json(\.gz)?$|tfevents|(^|/)wandb/(.*/)?debug[^/]*$|\.wandb$|\.db$", re.IGNORECASE)
"""With W&B's own logs, which hold the tracebacks of its retries."""
_ERRORS = re.compile(r"(?<![a-z])(err(or)?s?|out|crash|traceback|console)(?![a-z]).*\.txt$", re.IGNORECASE)
_OF_ANOTHER_TASK = re.compile(
    r"(?<![a-z])(eval|test|infer|predict|download|convert|export|install|setup|build|pip|prep(are|rocess)|tokeniz"
    r"|tensorboard|serve|upload|plot)",
    re.IGNORECASE,
)
_OF_TRAINING = re.compile(r"train|tun(e|ing)|slurm", re.IGNORECASE)


def output_files(run: RunFolder, given: str | None, logs: Iterable[str] = ()) -> list[str]:
    """Returns the last job's output, the newest first. A `given` log takes the place of those that are named alike.

    A job that printed one of the run's `logs` is of the training, whatever its name.
    """
    found = [path for path in run.loose_files if _names_an_output(path) and not is_in_a_data_set(run, path)]
    jobs = set(map(job_of, logs))
    own = [path for path in found if job_of(path) in jobs or not _is_of_another_task(os.path.basename(path))]
    found = own if own or run.checkpoints else found
    if given is None or not fs.is_file(given) or is_table_name(given) or _NO_OUTPUT.search(given):
        return of_the_last_job(found)
    streams = {fs.real(given): given}
    with suppress(OSError):
        for path in streams_beside(given, filter(_names_an_output, fs.names(os.path.dirname(given)))):
            streams.setdefault(fs.real(path), path)
    family = family_of(os.path.basename(given))
    others = [path for path in found if family_of(os.path.basename(path)) != family and fs.real(path) not in streams]
    return [*of_the_last_job(streams.values()), *of_the_last_job(others)]


def _names_an_output(path: str) -> bool:
    return (is_printed_name(path) or bool(_ERRORS.search(os.path.basename(path)))) and not _NO_OUTPUT.search(path)


def _is_of_another_task(name: str) -> bool:
    return bool(_OF_ANOTHER_TASK.search(name)) and not _OF_TRAINING.search(name)
