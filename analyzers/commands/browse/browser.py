"""A checkpoint, or the checkpoints of a run, with a place among them."""

from dataclasses import replace
from functools import lru_cache

from tfdebug.analyzers.commands.browse.condition import Condition
from tfdebug.analyzers.commands.browse.open_checkpoint import OpenCheckpoint
from tfdebug.analyzers.commands.browse.report import BrowseReport
from tfdebug.analyzers.commands.browse.search import find_first
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.options import Selection
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.runs.find import find_run
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint, weights_of

_KEPT_VISITS = 3
"""Enough to step back and forth without measuring again. Each holds the figures of every tensor."""


class Browser:
    """Opening reads no values. The place starts at a run's newest checkpoint."""

    def __init__(self, path: str, selection: Selection, gate: Gate) -> None:
        self.path, self._gate = path, gate
        self.visit = lru_cache(_KEPT_VISITS)(self._open)
        """The checkpoint at a place in `saves`."""
        try:
            run, variant_chose_series = find_run(path, selection.variant)
            saves, self.remarks = run.saves, run.remarks
        except TfdebugError:  # a file, or a path that the loader will complain of
            saves, self.remarks, variant_chose_series = [], [], False
        numbered = sum(save.ordinal is not None for save in saves)
        self._selection = selection
        if numbered > 1 or not self._open_as_one(or_raise=not saves):
            if not any(weights_of(save.path) for save in reversed(saves)):
                raise TfdebugError(f"{path}: none of its checkpoints holds weights")
            self.saves = saves
            self._selection = replace(selection, variant=None) if variant_chose_series else selection
        self.place = max(min(numbered, len(self.saves)) - 1, 0)

    def _open_as_one(self, *, or_raise: bool) -> bool:
        """A model's folder can hold one numbered thing, such as DeepSpeed's `global_step500`, and be no run."""
        self.saves = [SavedCheckpoint(name=self.path, path=self.path)]
        try:
            self.visit(0)
        except TfdebugError:
            if or_raise:
                raise
            return False
        return True

    def _open(self, place: int) -> OpenCheckpoint:
        return OpenCheckpoint(self.saves[place], self.saves[place - 1] if place else None, self._selection, self._gate)

    @property
    def here(self) -> OpenCheckpoint:
        return self.visit(self.place)

    def step(self, by: int) -> None:
        if not 0 <= self.place + by < len(self.saves):
            raise TfdebugError(f"no checkpoint comes {'after' if by > 0 else 'before'} {self.saves[self.place].name}")
        self.place += by

    def first(self, condition: Condition, pool: Pool) -> BrowseReport:
        """Leaves the place as it is. If the condition holds, the report's last checkpoint is where."""
        visit = self._open if len(self.saves) > 1 else self.visit  # so that a search pushes out no kept visit
        return find_first(self.path, self.saves, visit, condition, self._gate, pool)
