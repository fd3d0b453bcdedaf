"""Finds the further models of a save, such as a critic or a discriminator, so that their values are judged too."""

import re
from collections.abc import Sequence

import numpy as np

from tfdebug.analyzers.commands.inspect.rules import peers, values, zeros
from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.compute.kernels.records import STATS
from tfdebug.analyzers.compute.measure.scan import Measurements
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Case
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.averages import is_average
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component
from tfdebug.loaders.tensors.dtypes import Record
from tfdebug.loaders.tensors.tensor import Tensor

_RULES = (zeros.zero_tensor, values.outlier_values, zeros.zero_run, peers.scale_outlier, values.negative_variance)
_SECOND_MODEL = re.compile(
    r"((pytorch_)?model(_fsdp)?_[0-9](\.[a-z]+)?"
    r"|[^/]*(critic|discriminator|generator|net_?[dg](?![a-z]))[^/]*|(disc?|d)\.\w+)/",
    re.IGNORECASE,
)
"""Matches the file or folder that a tensor's name starts with. Other weights may be anything, such as a cache."""


def second_models(
    side_files: Checkpoint, measured: Sequence[tuple[Tensor, Record]], pool: Pool
) -> list[Case[MeasuredModel]]:
    """Returns the further models among the weights beside the first, with the rules on their values."""
    found = ((each.name, _SECOND_MODEL.match(each.name)) for each in side_files.other_weights)
    prefixes = {name: match[0] for name, match in found if match and not is_average(name)}
    stats = {tensor.name: own for tensor, own in measured if tensor.name in prefixes}
    tensors = [tensor for tensor, _ in measured if tensor.name in stats]
    if not tensors:
        return []
    anatomy = Anatomy(tensors, [Component(prefix) for prefix in dict.fromkeys(prefixes.values())])
    columns = np.array([stats[tensor.name] for tensor in anatomy.tensors], STATS)
    anatomy.recognise_masks(columns)
    measurements = Measurements(columns, np.ones(len(tensors), np.bool_), {}, {})
    models = MeasuredModel(Checkpoint(tensors=tensors, files=side_files.files), anatomy, measurements, pool)
    return [(_RULES, models)]
