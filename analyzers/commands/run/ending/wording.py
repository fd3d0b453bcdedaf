"""Words how a job ended, and what to do about each kind of crash."""

from os.path import basename

from tfdebug.analyzers.commands.run.ending.report import UNFINISHED, Cause, Ending
from tfdebug.analyzers.core.wording import numbered
from tfdebug.loaders.training.output.failures import WAITING, Kind
from tfdebug.loaders.training.recording_format import ENDED

_EVENTS: dict[Kind, str] = {
    "gpu-memory": "ran out of GPU memory",
    "host-memory": "ran out of host memory",
    "disk-full": "could not write to its disk",
    "loss-scale": "stopped at its minimum loss scale",
    "worker-killed": "lost a data-loader worker",
    "signal": "was killed",
    "collective-timeout": "timed out waiting for a rank",
    "peer-lost": "lost a rank",
    "time-limit": "reached its time limit",
    "pre-empted": "was pre-empted",
    "node-failure": "lost a node",
    "interrupted": "was stopped with Ctrl-C",
    "cancelled": "was cancelled",
    "terminated": "was ended by a signal",
}

_ADVICE: dict[Kind, str] = {
    "gpu-memory": "Lower the batch size and accumulate gradients, cap the sequence length, or checkpoint activations.",
    "host-memory": "Ask for more memory, or use fewer data-loader workers, and look for what grows with each step.",
    "disk-full": "Free space or quota, and keep fewer checkpoints.",
    "loss-scale": "The gradients overflow at every loss scale, so training had already diverged. Lower the learning "
    "rate, or warm up for longer.",
    "gpu-error": "CUDA reports errors late, so run that step with CUDA_LAUNCH_BLOCKING=1. A device-side assertion "
    "usually means that an index or a label is out of range. An ECC error is a hardware fault.",
    "numerical": "Find the first NaN or Inf before that step, and look at the learning rate and the data there.",
    "exception": "Fix that error before you restart the job.",
    "worker-killed": "The worker probably ran out of memory or shared memory. Use fewer workers, or give the job "
    "more memory.",
    "signal": "Run with PYTHONFAULTHANDLER=1 to see where it crashed. A compiled extension or a driver is the usual "
    "cause.",
    "collective-timeout": "A rank hung, died or skipped a collective call: read its output. Raise the time-out only "
    "if one rank does long work alone, such as saving a checkpoint.",
    "peer-lost": "Another rank died first, and left no error here: read its output, and its node's system log.",
    "time-limit": "Resume the job with a longer time limit, or have it requeue itself.",
    "pre-empted": "Nothing is wrong with the job. Resume it, or have it requeue itself.",
    "node-failure": "Nothing shows a fault in the job. Resume it on another node.",
    "interrupted": "Resume the job, unless you meant to end it here.",
    "cancelled": "Resume the job, unless you meant to end it here.",
    "terminated": "The job aborted, or something else stopped it. Look in the scheduler's and the system's logs.",
    "exit-code": "This file shows no error, so look in the output of the process that exited.",
}
_KILLED = (
    "SIGKILL usually comes from the kernel when host memory runs out. Look in dmesg or the scheduler's accounting."
)
_LATE_EXCEPTION = (
    "The earlier steps ran, so look at what is different about this one: its batch, an evaluation, or saving a "
    "checkpoint. A resumed job may hit the same error."
)


def position(ending: Ending) -> str:
    """Returns a phrase such as ` at step 131 of 200`, with its space. Empty if the position is unknown."""
    in_epoch = ""
    if ending.planned_steps is None and ending.epoch is not None and ending.planned_epochs:
        in_epoch = f" in epoch {ending.epoch:,} of {ending.planned_epochs:,}"
    if not ending.step or (in_epoch and ending.step == ending.epoch):
        return in_epoch
    out_of = f" of {ending.planned_steps:,}" if ending.step <= (ending.planned_steps or 0) else ""
    return f" at step {ending.step:,}{out_of}" + (in_epoch and f",{in_epoch}")


def opening(ending: Ending) -> str | None:
    """Returns the sentence that opens a run's headline, or None if the files say nothing of the ending."""
    where = position(ending)
    if cause := ending.cause:
        on_rank = "" if cause.rank is None or cause.kind in WAITING else f" on rank {cause.rank}"
        if event := _EVENTS.get(cause.kind):
            return f"The job {event}{on_rank}{where}."
        name = "" if cause.kind == "exit-code" else cause.error.partition(":")[0].rpartition(".")[2]
        return f"The job crashed{on_rank}{where}" + (
            f", with {name}." if name.isidentifier() and name[0].isupper() else "."
        )
    is_short = (ending.step or 0) < (ending.planned_steps or 0) - 1
    if ending.status == "finished":
        return f"The job finished{' early' * is_short}{where}."
    if ending.status == "running":
        return f"The job is still running,{where}."
    if ending.status == UNFINISHED:
        return f"The job stopped making progress{where}."
    return f"The run's files end{where}." if is_short and ending.step else None


def cause_message(cause: Cause) -> str:
    """Returns the error with its place, and what it did to the other ranks."""
    waited = cause.kind in WAITING
    on_rank = "" if cause.rank is None or waited else f", rank {cause.rank}"
    place = f", at {cause.place}" if cause.place else ""
    source = "the recording" if basename(cause.file) == ENDED else basename(cause.file)
    sentences = [f"In {source}{on_rank}{place}: {_closed(cause.error)}"]
    if cause.led_to:
        sentences.append(f"That led to {_closed(cause.led_to)}")
    if cause.waiting_ranks:
        ranks = numbered("Rank", cause.waiting_ranks)
        sentences.append(
            f"{ranks} {'failed while waiting for another rank' if waited else 'failed later, while waiting'}."
        )
    if waited and cause.rank is not None:
        sentences.append(f"Rank {cause.rank} was not waiting, so look there.")
    if not cause.is_certain:
        sentences.append("The job caught and printed this error, and logged no step after it.")
    return " ".join(sentences)


def cause_advice(cause: Cause, ending: Ending) -> str:
    """Returns the remedy that fits a kind of cause."""
    if ending.planned_steps and (ending.step or 0) >= ending.planned_steps:
        return f"The training itself was complete, so check that its model was saved. {_ADVICE[cause.kind]}"
    if cause.kind == "exception" and ending.step:
        return _LATE_EXCEPTION
    is_killed = cause.kind == "signal" and any(word in cause.error for word in ("KILL", "Killed", "ray."))
    return _KILLED if is_killed else _ADVICE[cause.kind]


def _closed(error: str) -> str:
    return error if error.endswith((".", "!", "?", "*")) else f"{error}."
