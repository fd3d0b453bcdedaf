"""Rejects formats that are recognised and not read. Each error says what to do instead."""

import os
import re
from typing import NoReturn

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.io.zip_archive import read_archive

_BUNDLE_SUFFIX = re.compile(r"\.(index|data-[0-9]{5}-of-[0-9]{5})$")


def reject_gzip(file: File) -> NoReturn:
    raise TfdebugError(f"{file.path}: compressed with gzip. Unpack it with gunzip, and name the file that this gives")


def reject_torch_export(file: File) -> NoReturn:
    raise TfdebugError(
        f"{file.path}: a torch.export archive, which is not read. "
        "Save its weights with torch.save(torch.export.load(PATH).state_dict, 'weights.pt')"
    )


def reject_zip(file: File) -> NoReturn:
    members = [member for member in read_archive(file, 0, file.size).values() if member.name.endswith(SUFFIXES)]
    best = max(members, key=lambda member: ("optimizer" not in member.name, member.size))
    raise TfdebugError(f"{file.path}: a zip that holds {best.name[:200]}. Unzip it, and name that file")


def reject_tar(file: File) -> NoReturn:
    raise TfdebugError(f"{file.path}: a tar archive. Unpack it; if it is a save from before torch 0.4, save it again")


def reject_dcp_part(file: File) -> NoReturn:
    """Rejects one file of a distributed checkpoint, which might pass for a `torch.save` of its last chunk."""
    folder = os.path.dirname(file.path) or "."
    raise TfdebugError(f"{file.path}: one file of a distributed checkpoint; name its folder, {folder}")


def reject_tensorflow(file: File) -> NoReturn:
    raise _tensorflow_error(file.path, "checkpoint", _BUNDLE_SUFFIX.sub("", file.path))


def reject_tensorflow_folder(folder: str) -> NoReturn:
    names = list_folder(folder)
    if "saved_model.pb" in names:
        raise _tensorflow_error(folder, "SavedModel", os.path.join(folder, "variables", "variables"))
    prefixes = [_BUNDLE_SUFFIX.sub("", name) for name in names if _BUNDLE_SUFFIX.search(name)]
    latest = max(prefixes, key=natural_key, default="")
    raise _tensorflow_error(folder, "checkpoint", os.path.join(folder, latest))


def _tensorflow_error(path: str, kind: str, prefix: str) -> TfdebugError:
    return TfdebugError(
        f"{path}: a TensorFlow {kind}, which tfdebug does not read. Convert it to weights.npz in Python: "
        f"import numpy, tensorflow as tf; r = tf.train.load_checkpoint({prefix!r}); "
        "numpy.savez('weights.npz', **{k.removesuffix('/.ATTRIBUTES/VARIABLE_VALUE'): r.get_tensor(k) "
        "for k, t in r.get_variable_to_dtype_map().items() if t != tf.string})"
    )
