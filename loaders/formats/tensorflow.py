"""TensorFlow's checkpoints and SavedModels, which are recognised only to say how to convert them."""

import os
import re
from typing import NoReturn

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.io.sources import File

_BUNDLE_SUFFIX = re.compile(r"\.(index|data-[0-9]{5}-of-[0-9]{5})$")


def decline(file: File) -> NoReturn:
    raise _declined(file.path, "checkpoint", _BUNDLE_SUFFIX.sub("", file.path))


def decline_folder(folder: str) -> NoReturn:
    names = list_folder(folder)
    if "saved_model.pb" in names:
        raise _declined(folder, "SavedModel", os.path.join(folder, "variables", "variables"))
    prefixes = [_BUNDLE_SUFFIX.sub("", name) for name in names if _BUNDLE_SUFFIX.search(name)]
    latest = max(prefixes, key=natural_key, default="")
    raise _declined(folder, "checkpoint", os.path.join(folder, latest))


def _declined(path: str, kind: str, prefix: str) -> TfdebugError:
    return TfdebugError(
        f"{path}: a TensorFlow {kind}, which tfdebug does not read. Convert it to weights.npz in Python: "
        f"import numpy, tensorflow as tf; r = tf.train.load_checkpoint({prefix!r}); "
        "numpy.savez('weights.npz', **{k.removesuffix('/.ATTRIBUTES/VARIABLE_VALUE'): r.get_tensor(k) "
        "for k, t in r.get_variable_to_dtype_map().items() if t != tf.string})"
    )
