"""`compare` as a function."""

from typing import Unpack

from msgspec import structs

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.compare.analyze import compare_weights
from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.commands.compare.report import CompareReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import Weights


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
    **gating: Unpack[Gating],
) -> CompareReport:
    """What changed from `a` to `b`, by how much, and what kind of change is it? Each is a source as for `inspect`."""
    gate = gate_for(gating, a, b)
    expected = (expect_equal, rtol, atol, words(expect_frozen), words(expect_changed))
    options = CompareOptions(
        words(include), words(exclude), variant, words(key), words(rename), tensor, adapter, *expected
    )
    with Pool(threads, cluster=cluster) as pool:
        report = compare_weights(a, b, options, gate, pool)
    return structs.replace(report, tensors=list(report.tensors))
