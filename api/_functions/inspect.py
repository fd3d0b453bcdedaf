"""`inspect` as a function."""

from typing import Unpack, get_args

from msgspec import structs

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.inspect.analyze import inspect_weights
from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.commands.inspect.report import InspectReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.casts import CastTarget
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import Weights


@takes_urls
def inspect(
    source: Weights,
    *,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: str | None = None,
    headers_only: bool = False,
    tensor: str | None = None,
    cast: CastTarget | None = None,
    verify: bool = False,
    threads: int | None = None,
    cluster: str | None = None,
    **gating: Unpack[Gating],
) -> InspectReport:
    """Are these weights healthy?

    `source` is a file, a model folder, a shard index, or a mapping of names to NumPy arrays or torch tensors. A fault
    in it is a finding of the report; `TfdebugError` means that it could not be judged at all.
    """
    if cast not in (None, *get_args(CastTarget)):
        raise TfdebugError(f"cast is {cast!r}, and must be one of {', '.join(get_args(CastTarget))}")
    gate = gate_for(gating, source)
    options = InspectOptions(words(include), words(exclude), variant, key, headers_only, tensor, cast, verify)
    with Pool(threads, cluster=cluster) as pool:
        report = inspect_weights(source, options, gate, pool)
    return structs.replace(report, tensors=list(report.tensors))
