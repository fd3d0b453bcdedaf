"""Moves among the checkpoints of a run, or holds a single checkpoint."""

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

_MAX_OPEN_CHECKPOINTS = 3
"""Enough to step back and forth without measuring again. Each holds the statistics of every tensor."""


class Browser:
    """A list of checkpoints, and a position in it that starts at the newest. Opening reads no values."""

    def __init__(self, path: str, selection: Selection, gate: Gate) -> None:
        self.path = path
        self._gate = gate
        self._selection = selection
        self.checkpoint_at = lru_cache(_MAX_OPEN_CHECKPOINTS)(self._open)
        """Returns the checkpoint at a position in `checkpoints`, and keeps it open."""
        try:
            run, variant_chose_series = find_run(path, selection.variant)
            found, self.remarks = run.checkpoints, run.remarks
        except TfdebugError:  # a file, or a path that the loader will complain of
            found, self.remarks = [], []
            variant_chose_series = False
        numbered = sum(saved.ordinal is not None for saved in found)
        if numbered > 1 or not self._open_as_one(or_raise=not found):
            if not any(weights_of(saved.path) for saved in reversed(found)):
                raise TfdebugError(f"{path}: none of its checkpoints holds weights")
            self.checkpoints = found
            if variant_chose_series:
                self._selection = replace(selection, variant=None)
        self.position = max(min(numbered, len(self.checkpoints)) - 1, 0)

    def _open_as_one(self, *, or_raise: bool) -> bool:
        """Tries to open the path as a single checkpoint, and returns whether that worked.

        A model's folder can hold one numbered thing, such as DeepSpeed's `global_step500`, and be no run.
        """
        self.checkpoints = [SavedCheckpoint(name=self.path, path=self.path)]
        try:
            self.checkpoint_at(0)
        except TfdebugError:
            if or_raise:
                raise
            return False
        return True

    def _open(self, position: int) -> OpenCheckpoint:
        previous = self.checkpoints[position - 1] if position else None
        return OpenCheckpoint(self.checkpoints[position], previous, self._selection, self._gate)

    @property
    def current(self) -> OpenCheckpoint:
        return self.checkpoint_at(self.position)

    def move(self, by: int) -> None:
        """Moves forward by so many checkpoints, or back if `by` is negative."""
        if not 0 <= self.position + by < len(self.checkpoints):
            direction = "after" if by > 0 else "before"
            raise TfdebugError(f"no checkpoint comes {direction} {self.checkpoints[self.position].name}")
        self.position += by

    def find_first(self, condition: Condition, pool: Pool) -> BrowseReport:
        """Searches for the first checkpoint in which the condition holds, and leaves the position as it is.

        If there is one, it is the last of the report's checkpoints.
        """
        # A search through a run bypasses the cache, so that it evicts no checkpoint that the user has opened.
        open_at = self._open if len(self.checkpoints) > 1 else self.checkpoint_at
        return find_first(self.path, self.checkpoints, open_at, condition, self._gate, pool)
