"""Picks the files that the last job printed, from a folder that may hold those of earlier jobs too."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.training.logs.file_names import modified_seconds, newest_first

MAX_FILES = 1024
_SAME_JOB_SECONDS = 3600
"""How much older than the newest a file may be, and still be of the same job, if its name does not say so."""
_COPY_SECONDS = 60
"""Jobs that ended closer together than this are ordered by their names, since a copy may have set their dates."""

_RANK = re.compile(
    r"(?<![a-z])(?<!lora[_-])(?:rank|node|worker(?:log)?|gpu|proc|task)[_.=-]?(\d{1,6})(?!\d)"
    r"|(?<=attempt_\d/)(\d{1,6})(?=/)"  # torchrun's --log-dir
    r"|(?<=\d_)(\d{1,4})(?=_log\.)"  # submitit
    r"|(?<=\d{4}[.-])(\d{1,3})(?=\.(?:out|err)$)",  # srun's %j-%t
    re.IGNORECASE,
)
_STREAM = re.compile(r"(\.[a-z]+)+$|(?<=\.)[oe](?=\d+$)|(?<![a-z])(std)?(out(put)?|err(or)?)s?(?![a-z])", re.IGNORECASE)
_ATTEMPT = re.compile(r"(?<=\d{8}_\d{6}-)\w+|(?<=none_)\w+|\d+")
"""What differs between two starts of one job: numbers, and the random names that W&B and torchrun give."""


def rank_of_file(path: str) -> int | None:
    """Returns the rank whose output a file holds, if its name or its folder's says so."""
    found = list(_RANK.finditer("/".join(path.split("/")[-3:])))
    is_a_rank = found and not found[-1][0].lower().startswith(("node", "gpu"))
    return int(found[-1][found[-1].lastindex or 0]) if is_a_rank else None


def job_of(path: str) -> str:
    """Returns what all the files of one job share: their path, without the rank and the stream."""
    *folders, name = _RANK.sub("", path).split("/")
    return "/".join(_STREAM.sub("", part) for part in (*folders, name))


def family_of(path: str) -> str:
    """Returns what the files of all the starts of one job share."""
    return _ATTEMPT.sub("", job_of(path))


def of_the_last_job(paths: Iterable[str], beside: str = "") -> list[str]:
    """Leaves out earlier attempts, which may have failed and been resumed: lower job numbers, and old files.

    A file is old next to the newest of them, or to the file `beside`.
    """
    jobs: dict[str, list[str]] = defaultdict(list)
    for path in newest_first(paths):
        jobs[job_of(path)].append(path)
    ended = {job: modified_seconds(files[0]) for job, files in jobs.items()}
    families: dict[str, list[str]] = defaultdict(list)
    for job, files in jobs.items():
        families[family_of(files[0])].append(job)
    newest = max([*ended.values(), modified_seconds(beside) if beside else 0])
    kept: list[str] = []
    for attempts in families.values():
        recent = (job for job in attempts if ended[attempts[0]] - ended[job] < _COPY_SECONDS)
        last = max(recent, key=natural_key)
        if not kept or newest - ended[last] < _SAME_JOB_SECONDS:
            kept += jobs[last]
    return kept[:MAX_FILES]


def streams_beside(path: str, names: Iterable[str]) -> list[str]:
    """Returns the paths of those names in a file's folder that are of the same job."""
    paths = (os.path.join(os.path.dirname(path), name) for name in names)
    return [each for each in paths if job_of(each) == job_of(path)]
