"""What a job left behind that bears on how it ended."""

from collections.abc import Sequence

from msgspec import Struct

from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.output.read import Output
from tfdebug.loaders.training.recording import RankEnding
from tfdebug.loaders.training.runs.plan import Plan
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint


class Save(Struct, frozen=True):
    """A checkpoint, with its step and the Unix time of its newest file."""

    checkpoint: SavedCheckpoint
    step: int | None
    time: float


class Traces(Struct, frozen=True, kw_only=True):
    plan: Plan
    outputs: Sequence[Output]
    log: Log | None
    saves: Sequence[Save]
    """The series of checkpoints."""
    copies: Sequence[Save]
    """The checkpoints outside it, such as a final model."""
    recorded: Sequence[RankEnding]

    @property
    def log_files(self) -> list[str]:
        return [each.file.path for each in self.log.files] if self.log else []

    @property
    def has_live_log(self) -> bool:
        """Whether there is a log other than the Trainer's state, which always ends at the last save."""
        return self.log is not None and not any(path.endswith(TRAINER_STATE) for path in self.log_files)
