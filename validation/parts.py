"""The four parts of the validation. Each adds its cases to a record."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch

import tfdebug
from validation import adapters, tiny, training
from validation.checkpoint import Checkpoint, loading_problems
from validation.faults import FAULTS, Fault, NotApplicable
from validation.published import published_models
from validation.record import Record

_PUBLISHED = "Published models"
_COPIES = "Published models, cast to bfloat16 and sharded"
_TINY = "Tiny models, freshly initialised"
_NOISY = "Tiny models, with noise added"
_FAULTS_IN_TINY_MODEL = 8
"""How many of the faults each tiny model draws. All of them would take over three times as long."""


@dataclass(frozen=True)
class Plan:
    seed: int = 0
    only: str = ""
    """Text that the name of a model, a class or a scenario has to contain."""
    all_faults: bool = False
    announce: Callable[[str], None] = lambda name: None

    def chooses(self, name: str) -> bool:
        is_chosen = self.only.lower() in name.lower()
        if is_chosen:
            self.announce(name)
        return is_chosen


def validate_published(record: Record, plan: Plan) -> None:
    for model in published_models():
        if not plan.chooses(model.name):
            continue
        try:
            folder = model.download()
        except Exception as error:  # the hub's client raises those of several libraries
            record.could_not_run(_PUBLISHED, model.name, error)
            continue
        record.expect_clean(_PUBLISHED, f"{model.name}: healthy", partial(tfdebug.inspect, folder), folder)
        healthy = Checkpoint.read(folder)
        record.largest = max(record.largest, (sum(each.numel() for each in healthy.tensors.values()), model.name))
        if model.gets_faults:
            with _scratch() as copy:
                healthy.cast(torch.bfloat16).write(copy, shards=3)
                record.expect_clean(_COPIES, f"{model.name}: bfloat16", partial(tfdebug.inspect, copy), copy)
            _plant(record, "Published models", model.name, folder, FAULTS, plan.seed)


def validate_tiny(record: Record, plan: Plan) -> None:
    for name in filter(plan.chooses, tiny.class_names()):
        with _scratch() as folder:
            try:
                model = tiny.build(name, plan.seed)
                model.save_pretrained(folder)
            except Exception as error:  # another version of transformers may refuse the small sizes
                record.could_not_run(_TINY, name, error)
                continue
            if problems := loading_problems(name, folder):
                record.could_not_run(_TINY, name, f"transformers does not load it whole: {min(problems)}")
                continue
            record.expect_clean(_TINY, f"{name}: fresh", partial(tfdebug.inspect, folder), folder)
            tiny.add_noise(model)
            model.save_pretrained(folder)
            record.expect_clean(_NOISY, f"{name}: with noise", partial(tfdebug.inspect, folder), folder)
            drawn = FAULTS if plan.all_faults else Random(f"{plan.seed} {name}").sample(FAULTS, _FAULTS_IN_TINY_MODEL)
            _plant(record, "Tiny models", name, folder, drawn, plan.seed)


def validate_adapters(record: Record, plan: Plan) -> None:
    for name in filter(plan.chooses, adapters.CLASSES):
        with _scratch() as folder:
            adapters.validate(record, name, plan.seed, folder)


def validate_training(record: Record, plan: Plan) -> None:
    for scenario in training.SCENARIOS:
        for repeat in range(training.REPEATS) if plan.chooses(scenario.name) else ():
            with _scratch() as folder:
                training.validate(record, scenario, plan.seed * training.REPEATS + repeat, folder)


PARTS = {
    "published": validate_published,
    "tiny": validate_tiny,
    "adapters": validate_adapters,
    "training": validate_training,
}


def _plant(record: Record, group: str, name: str, source: Path, faults: Iterable[Fault], seed: int) -> None:
    healthy = Checkpoint.read(source)
    class_name = healthy.config["architectures"][0]
    usual_problems = loading_problems(class_name, source)
    rows = {fault.kind: f"{group}, faults in {fault.kind}" for fault in FAULTS}
    for row in rows.values():  # so that their order does not depend on the sample
        record.rows.setdefault(row, [])
    for fault in faults:
        case = f"{name}: {fault.name}"
        with _scratch() as folder, suppress(NotApplicable):
            tensor = fault.plant(healthy, folder, Random(f"{seed} {case}"))
            # A name or a size that the loader does not mind is no fault.
            if fault.kind in ("names", "config") and loading_problems(class_name, folder) <= usual_problems:
                continue
            inspect = partial(tfdebug.inspect, folder)
            record.expect_fault(rows[fault.kind], case, inspect, folder, fault.rules, tensor)


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="tfdebug-validation-") as folder:
        yield Path(folder)
