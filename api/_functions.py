"""The commands as functions. Each returns the report that the command prints, and its keywords are the flags."""

from typing import get_args

from msgspec import structs

from tfdebug._arguments import Words, gate_for, takes_urls, words
from tfdebug.analyzers.casts import CastTarget
from tfdebug.analyzers.comparison.compare import compare_weights
from tfdebug.analyzers.comparison.pairs import CompareOptions
from tfdebug.analyzers.comparison.records import CompareReport
from tfdebug.analyzers.gradients.gradients import GradientOptions, analyse_gradients
from tfdebug.analyzers.gradients.records import GradientsReport
from tfdebug.analyzers.optimizer.optimizer import OptimizerOptions, analyse_optimizer
from tfdebug.analyzers.optimizer.records import OptimizerReport
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.report import FailOn, Report
from tfdebug.analyzers.saved import read_reports
from tfdebug.analyzers.weights.inspect import inspect_weights
from tfdebug.analyzers.weights.model import InspectOptions
from tfdebug.analyzers.weights.records import InspectReport
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.load import Weights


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
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> InspectReport:
    """Are these weights healthy?

    `source` is a file, a model folder, a shard index, or a mapping of names to NumPy arrays or torch tensors. A fault
    in it is a finding of the report; `TfdebugError` means that it could not be judged at all.
    """
    if cast not in (None, *get_args(CastTarget)):
        raise TfdebugError(f"cast is {cast!r}, and must be one of {', '.join(get_args(CastTarget))}")
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), source)
    options = InspectOptions(words(include), words(exclude), variant, key, headers_only, tensor, cast, verify)
    with Pool(threads, cluster=cluster) as pool:
        report = inspect_weights(source, options, gate, pool)
    return structs.replace(report, tensors=list(report.tensors))


@takes_urls
def compare(
    a: Weights,
    b: Weights,
    *,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: Words = (),
    rename: Words = (),
    tensor: str | None = None,
    adapter: Weights | None = None,
    expect_equal: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    expect_frozen: Words = (),
    expect_changed: Words = (),
    threads: int | None = None,
    cluster: str | None = None,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> CompareReport:
    """What changed from `a` to `b`, by how much, and what kind of change is it? Each is a source as for `inspect`."""
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), a, b)
    expected = (expect_equal, rtol, atol, words(expect_frozen), words(expect_changed))
    options = CompareOptions(
        words(include), words(exclude), variant, words(key), words(rename), tensor, adapter, *expected
    )
    with Pool(threads, cluster=cluster) as pool:
        report = compare_weights(a, b, options, gate, pool)
    return structs.replace(report, tensors=list(report.tensors))


@takes_urls
def gradients(
    *dumps: Weights | list[Weights],
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: str | None = None,
    weights: Weights | None = None,
    loss_scale: float | None = None,
    threshold: float | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> GradientsReport:
    """Do gradients explode, vanish or stop, and where? Each is a source as for `inspect`; several form a series."""
    sources = [source for dump in dumps for source in (dump if isinstance(dump, list) else [dump])]
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), *sources)
    options = GradientOptions(words(include), words(exclude), variant, key, weights, loss_scale, threshold)
    with Pool(threads, cluster=cluster) as pool:
        report = analyse_gradients(sources, options, gate, pool)
    return structs.replace(report, tensors=list(report.tensors))


@takes_urls
def optimizer(
    source: Weights,
    *,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    weights: Weights | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> OptimizerReport:
    """Is the optimizer state sound, and how large are its updates? `source` is a path, or a `state_dict()`."""
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), source)
    with Pool(threads, cluster=cluster) as pool:
        return analyse_optimizer(source, OptimizerOptions(words(include), words(exclude), variant, weights), gate, pool)


@takes_urls
def load_report(path: PathLike) -> Report:
    """Opens a report that `--format json` saved, as the type of its command."""
    report, *others = read_reports(path)
    if others:
        raise TfdebugError(f"{path}: holds {len(others) + 1} reports, one on each line")
    return report
