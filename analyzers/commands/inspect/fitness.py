"""Runs the checks that look beyond the checkpoint: whether a library loads it, and whether an adapter fits its base."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.core.report import Policy, Report
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint

if TYPE_CHECKING:
    from tfdebug.analyzers.commands.inspect.adapter_fit import ModuleFit
    from tfdebug.analyzers.commands.inspect.load_attempts import LoadAttempt

LOAD_RULE, BASE_RULE = "will-not-load", "adapter-mismatch"


@dataclass
class Fitness:
    """What `--load` and `--base` found. It is empty without them."""

    attempts: "list[LoadAttempt]" = field(default_factory=list)
    """One for each model in the checkpoint."""
    fits: "list[ModuleFit]" = field(default_factory=list)
    """One for each adapted module."""
    unchecked: list[str] = field(default_factory=list)
    """What was asked for and could not be checked, and why. It makes the report incomplete."""

    def conclusions(self, report: Report) -> Iterator[str]:
        """Yields the headline's sentences on these checks. Where one failed, its finding speaks."""
        failed = {finding.rule for finding in report.findings if finding.severity == "error"}
        outcomes = [attempt.outcome for attempt in self.attempts if attempt.is_required]
        if any(outcome.not_checked for outcome in outcomes):
            yield "Whether it loads was not checked."
        elif outcomes and LOAD_RULE not in failed:
            yield f"It loads in {listed(list(dict.fromkeys(outcome.loader for outcome in outcomes)))}."
        if unknown := sum(bool(fit.why_unknown) for fit in self.fits):
            yield f"{unknown:,} of {counted(len(self.fits), 'module')} could not be checked against the base."
        elif self.fits and failed.isdisjoint((BASE_RULE, LOAD_RULE)):
            yield f"The adapter fits the base model ({counted(len(self.fits), 'module')})."


@dataclass(frozen=True)
class InspectedModel(MeasuredModel):
    """The subject of `inspect`'s rules."""

    fitness: Fitness = field(default_factory=Fitness)


def check_fitness(checkpoint: Checkpoint, options: InspectOptions, policy: Policy) -> Fitness:
    """Runs those of the two checks that the options and the policy ask for. Each imports its code only then."""
    fitness = Fitness()
    base = None if options.base is None else _open_base(options)
    if policy.load and policy.runs(LOAD_RULE):
        from tfdebug.analyzers.commands.inspect.load_attempts import attempt_loading

        fitness.attempts = attempt_loading(checkpoint, base, options)
        option = "load=" if isinstance(options.source, Mapping) else "--load"
        fitness.unchecked += [
            f"{option} did not check {each.component.prefix or 'the model'}: {each.outcome.not_checked}"
            for each in fitness.attempts
            if each.is_required and each.outcome.not_checked
        ]
    if base is not None and policy.runs(BASE_RULE):
        from tfdebug.analyzers.commands.inspect.adapter_fit import fit_adapter

        is_loaded = any(not each.outcome.not_checked for each in fitness.attempts)
        fitness.fits = fit_adapter(checkpoint, base, options.labels[0], is_loaded=is_loaded)
        if fitness.attempts and all(each.outcome.is_clean for each in fitness.attempts):
            for fit in fitness.fits:  # PEFT took every factor, and knows better than the headers
                fit.cause = fit.why_unknown = None
        else:
            fitness.unchecked += _unknown_fits(fitness.fits)
    return fitness


def _unknown_fits(fits: "list[ModuleFit]") -> Iterator[str]:
    if not fits:
        yield "--base did not check the adapter: it holds no LoRA factors"
    for why in dict.fromkeys(filter(None, (fit.why_unknown for fit in fits))):
        modules = [fit.module for fit in fits if fit.why_unknown == why]
        yield f"--base did not check {counted(len(modules), 'module')}, such as {modules[0]}: {why}"


def _open_base(options: InspectOptions) -> Checkpoint:
    """Reads the base's headers. A part of a model would make a good adapter look wrong, so it is refused."""
    assert options.base is not None
    base, label = load_checkpoint(options.base, headers_only=True), options.labels[1]
    if defect := next((each for each in base.defects if each.kind.may_lose_tensors), None):
        raise TfdebugError(f"{label}: {defect.detail}")
    if base.part_of is not None or base.is_partition:
        raise TfdebugError(f"{label}: is one part of a model; give --base the whole model")
    if not base.tensors or any(component.is_adapter for component in base.components):
        raise TfdebugError(f"{label}: holds no model; --base takes the model that the adapter was trained on")
    return base
