"""The rules of `architecture`: those of `inspect` that need only headers, and one of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfdebug.analyzers.commands.architecture.report import ConfigCheck
from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_unpartitioned, needs_whole_model
from tfdebug.analyzers.common.rules import adapters
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.common.rules.structure import STRUCTURE_RULES
from tfdebug.analyzers.core.rule import Hit, Skip, rule


@dataclass(frozen=True)
class DescribedModel(MeasuredModel):
    """The subject of the rules: a model of which only the headers were read, with the checks of its config."""

    config_checks: Sequence[ConfigCheck] = ()


@rule("warning", needs=[needs_whole_model, needs_unpartitioned])
def config_mismatch(model: DescribedModel) -> Iterator[Hit | Skip]:
    """The config gives another depth, width, feed-forward size, or number of experts or key heads than the shapes.

    A loader builds the model from the config. It then fails on the shapes or, where the weights have more blocks or
    experts, drops the rest with only a line in its log. It is a warning because an architecture may give a key a
    meaning of its own.

    Remedy: restore the config that was saved with these weights.
    """
    if not model.config_checks:
        has_config = any(each.config and not each.is_adapter for each in model.anatomy.components)
        yield Skip("the config gives no size that the shapes show" if has_config else "no config.json describes it")
    if mismatches := [check for check in model.config_checks if not check.agrees]:
        facts = [f"{each.key} is {each.config:,}, and the weights have {each.weights_text}" for each in mismatches]
        yield Hit(
            message=f"The config's {'; its '.join(facts)}.",
            advice="Restore the config that was saved with these weights. A loader fails, or drops what is extra.",
            evidence={each.key: {"config": each.config, "weights": each.weights} for each in mismatches},
        )


RULES = (
    *FILE_RULES,
    *STRUCTURE_RULES,
    adapters.dead_adapter,
    config_mismatch,
)
