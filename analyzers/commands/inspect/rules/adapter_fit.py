"""The rule on an adapter against its base."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfdebug.analyzers.commands.inspect.fitness import InspectedModel
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted

if TYPE_CHECKING:
    from tfdebug.analyzers.commands.inspect.adapter_fit import ModuleFit

_OTHER_BASE = "Use the base that it was trained on{named}."
_WORDING = {
    "other prefix": (
        "The base has {count} under another prefix: {module} is its {base_name}.",
        "A loader would match none of them. Rename the factors, or load the base in the class that was trained.",
    ),
    "other width": (
        "The base has another width in {count}: {module} needs a weight of {shape}, and {base_name} is {base_shape}.",
        _OTHER_BASE,
    ),
    "other vocabulary": (
        "The adapter has another vocabulary in {count}: {module} is {shape}, and {base_name} is {base_shape}.",
        "If tokens were added for training, call resize_token_embeddings on the base before loading the adapter.",
    ),
    "fewer blocks": ("The base lacks the blocks of {count}, such as {module}.", _OTHER_BASE),
    "other model": (
        "The base has nothing like {count}, such as {module}; the adapter seems made for another model.",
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
        "The config states another rank than the factors have in {count}, such as {module}.",
        "PEFT refuses that. Restore r and rank_pattern to their values in training.",
    ),
    "other method": (
        "The config's use_dora disagrees with the magnitude vectors that are stored in {count}, such as {module}.",
        "Restore use_dora to its value in training. If it was true, save the adapter again with its vectors.",
    ),
}


@rule("error", "warning")
def adapter_mismatch(model: InspectedModel) -> Iterator[Hit]:
    """With `--base MODEL`: a LoRA factor finds no module in the base, or one of another shape.

    A loader refuses a wrong shape, and passes over a name that it does not know, so that the adapter does nothing.
    Each likely cause is one finding: another prefix, another width, fewer blocks, or another model. A vocabulary of
    another size is a warning, since resizing the base's embedding mends it. A PEFT adapter must also agree with its
    own config: in its prefix, its targets, its rank and its use of DoRA.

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
