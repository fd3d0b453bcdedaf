"""Reads a run's plan and the ends of its output, and for a watch reads them again only when they change."""

from collections.abc import Iterable

from tfdebug.loaders.training.output.read import Output, read_outputs
from tfdebug.loaders.training.runs.find import RunFolder
from tfdebug.loaders.training.runs.outputs import output_files
from tfdebug.loaders.training.runs.plan import Plan, read_plan
from tfdebug.loaders.training.runs.saved_checkpoint import identify


class EndingSources:
    """What says how a job ended, beside its log and its checkpoints."""

    def __init__(self, given_log: str | None) -> None:
        self._given_log = given_log
        self._plan_files: object = None
        self._output_files: object = None
        self.plan = Plan()
        self.outputs: list[Output] = []

    def update(self, folder: RunFolder, logs: Iterable[str]) -> None:
        states = [path for path in folder.loose_files if path.endswith((".json", ".yaml"))][:64]
        files = identify(*states, *(each.path for each in folder.checkpoints[-3:])), len(folder.loose_files)
        if files != self._plan_files:
            self._plan_files, self.plan = files, read_plan(folder)
        self.update_outputs(folder, logs)

    def update_outputs(self, folder: RunFolder, logs: Iterable[str]) -> None:
        """`logs` are the files that the run's loss was last read from."""
        paths = output_files(folder, self._given_log, logs)
        if (printed := (paths, identify(*paths), self.plan.steps)) != self._output_files:
            self._output_files, self.outputs = printed, read_outputs(paths, self.plan.steps)

    @property
    def given_log_is_output(self) -> bool:
        """Whether the file given with `--log` shows a job's progress or its end, with or without any loss."""
        return any(
            each.path == self._given_log and (each.failures or each.closing or each.progress) for each in self.outputs
        )
