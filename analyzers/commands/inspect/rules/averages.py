"""The rule on an averaged copy of the weights, such as an EMA."""

from collections.abc import Iterator

from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_values
from tfdebug.analyzers.core.rule import Hit, RunTraits, rule
from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.averages import STALE_ADVICE, pair_averages
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.tensors.nested import names_an_average


@rule(
    "warning",
    needs=[needs_values],
    in_run=RunTraits(headline="the averaged weights never move", normal="early on"),
)
def stale_ema(model: MeasuredModel) -> Iterator[Hit]:
    """The averaged copy of the weights is still as initialised, although the model has been trained.

    Every norm gain of the average is one constant, where the live gain has moved. Its update was never called, so
    whatever samples from the average, or exports it, gets an untrained model.

    Remedy: use the live weights. Update the average after each optimizer step, and keep it in float32.
    """
    anatomy = model.anatomy
    if not model.other_weights and not any(names_an_average(group.pattern) for group in anatomy.groups):
        return
    pairs = pair_averages(model.tensors, [tensor for tensor, _ in model.other_weights])
    stats = {tensor.name: own for tensor, own in model.other_weights}
    stats |= {model.tensors[index].name: model.stats[index] for index in model.where(model.stats["count"] > 1)}
    trained = [
        stats[average.name]
        for live, average in pairs
        if {live.name, average.name} <= stats.keys() and stats[live.name]["min"] < stats[live.name]["max"]
        if anatomy.group_of(anatomy.index_of[live.name]).role is Role.NORM_GAIN
    ]
    if trained and all(own["min"] == own["max"] == 1 for own in trained):
        yield Hit(
            message=f"The averaged weights (EMA) still have {counted(len(trained), 'norm gain')} at exactly 1, "
            "although the live model has been trained.",
            advice=STALE_ADVICE,
            tensors=[average.name for _, average in pairs],
            evidence={"at_init": len(trained)},
        )
