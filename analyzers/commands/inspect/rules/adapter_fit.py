"""The rule on an adapter against its base."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfdebug.analyzers.commands.inspect.fitness import InspectedModel
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted

if TYPE_CHECKING:
    from tfdebug.analyzers.commands.inspect.adapter_fit import ModuleFit

_OTHER_BASE = "Use the base model that the adapter was trained on{named}."
_WORDING = {
    "other prefix": (
        "The base model has {count} under a different prefix: {module} is called {base_name} there.",
        "A loader would match none of them. Rename the factors, or load the base in the class that was trained.",
    ),
    "other width": (
        "The base model has a different width in {count}: {module} needs a weight of {shape}, but {base_name} is "
        "{base_shape}.",
        _OTHER_BASE,
    ),
    "other vocabulary": (
        "The vocabulary size differs in {count}: {module} is {shape}, but {base_name} is {base_shape}.",
        "If tokens were added for training, call resize_token_embeddings on the base before loading the adapter.",
    ),
    "fewer blocks": ("The base model has too few blocks for {count}, such as {module}.", _OTHER_BASE),
    "other model": (
        "The base model lacks {count}, such as {module}. The adapter was probably trained on another model.",
        _OTHER_BASE,
    ),
    "no prefix": (
        "The names of {count} do not start with 'base_model.model.', such as {module}.",
        "PeftModel would match none of them. Add that prefix, or save the adapter with save_pretrained.",
    ),
    "not targeted": (
        "The config does not target {count}, such as {module}, so PEFT would drop their factors.",
        "Restore target_modules, exclude_modules and layers_to_transform to their values in training.",
    ),
    "other rank": (
        "The rank in the config differs from the stored rank in {count}, such as {module}.",
        "PEFT will refuse the adapter. Restore r and rank_pattern to their values in training.",
    ),
    "other method": (
        "The config's use_dora disagrees with the magnitude vectors that are stored in {count}, such as {module}.",
        "Restore use_dora to its value in training. If it was true, save the adapter again with its vectors.",
    ),
}


@rule("error", "warning")
def adapter_mismatch(model: InspectedModel) -> Iterator[Hit]:
    """With `--base MODEL`: an adapted module is missing from the base model, or has a different shape there.

    A loader refuses a wrong shape, and silently skips a name that it does not know, so that the adapter does nothing.
    Each likely cause is one finding, named in `evidence.cause`: `other prefix`, `other width`, `fewer blocks` or `other
    model`. A different vocabulary size (`other vocabulary`) is a warning, since resizing the base's embedding solves
    it. A PEFT adapter must also agree with its own config (`no prefix`, `not targeted`, `other rank` and `other
    method`); with `--load`, PEFT decides that instead.

    Differences that loaders handle are allowed, such as a tied head, GPT-2's transposed weights and stacked experts.
    Some modules cannot be checked, which makes the report incomplete: those of a pipeline component that the base
    lacks, those that the base stores in a layout that tfdebug cannot map, and all of an adapter that is not a LoRA.

    Remedy: use the base and the config that the adapter was trained with, or rename its factors.
    """
    fits = model.fitness.fits
    trained_on = model.anatomy.components[0].config.get("base_model_name_or_path")
    named = f"; its config names {trained_on}" if isinstance(trained_on, str) and trained_on else ""
    for cause, (message, advice) in _WORDING.items():
        if misfits := [fit for fit in fits if fit.cause == cause]:
            evidence = _evidence(misfits[0])
            share = f"{len(misfits):,} of {counted(len(fits), 'adapted module')}"
            yield model.hit(
                [model.anatomy.index_of[name] for fit in misfits for name in fit.tensors],
                message.format(count=share, **evidence),
                advice.format(named=named),
                severity="warning" if cause == "other vocabulary" else "error",
                evidence=evidence,
            )


def _evidence(fit: "ModuleFit") -> dict[str, object]:
    base_shape = None if fit.base_shape is None else list(fit.base_shape)
    return {
        "cause": fit.cause,
        "module": fit.module,
        "shape": list(fit.shape),
        "base_name": fit.base_name,
        "base_shape": base_shape,
    }
