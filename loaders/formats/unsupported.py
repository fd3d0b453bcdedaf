"""Rejects formats that are recognised and not read. Each error says what to do instead."""

import os
import re
from typing import NoReturn

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.io.sources import File

_BUNDLE_SUFFIX = re.compile(r"\.(index|data-[0-9]{5}-of-[0-9]{5})$")


def reject_archive(file: File) -> NoReturn:
    """Rejects an archive that lies among a checkpoint's files. One that the user names is opened before this."""
    raise TfdebugError(
        f"{file.path}: an archive, which is opened only when given directly; run `tfdebug inspect` on it"
    )


def reject_compressed(file: File) -> NoReturn:
    raise TfdebugError(f"{file.path}: compressed with bzip2, xz, Zstandard or 7-Zip, which are not read. Unpack it")


def reject_tflite(file: File) -> NoReturn:
    raise TfdebugError(
        f"{file.path}: a TFLite (LiteRT) model, which tfdebug does not read. Give the weights that it was converted "
        "from, or convert it to ONNX: python -m tf2onnx.convert --tflite PATH --output model.onnx"
    )


def reject_torch_export(file: File) -> NoReturn:
    raise TfdebugError(
        f"{file.path}: a torch.export archive, which is not read. "
        "Save its weights with torch.save(torch.export.load(PATH).state_dict, 'weights.pt')"
    )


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
