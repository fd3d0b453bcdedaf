"""The kinds of failure that end a job, the words by which each is known, and which of several came first."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from msgspec import Struct

Kind = Literal[
    "gpu-memory",
    "host-memory",
    "disk-full",
    "loss-scale",
    "gpu-error",
    "numerical",
    "exception",
    "worker-killed",
    "signal",
    "collective-timeout",
    "time-limit",
    "pre-empted",
    "node-failure",
    "interrupted",
    "cancelled",
    "peer-lost",
    "terminated",
    "exit-code",
]

OWN_ERRORS: tuple[Kind, ...] = (
    *("gpu-memory", "host-memory", "disk-full", "loss-scale", "gpu-error", "numerical", "exception"),
)
"""What goes wrong within a process, and is not an echo of a failure elsewhere."""
WAITING: tuple[Kind, ...] = ("collective-timeout", "peer-lost")
"""What befalls the ranks that wait for one that has failed."""
DELIBERATE: tuple[Kind, ...] = ("interrupted", "cancelled")
"""What a person does to a job, and is no crash."""
STOPS: tuple[Kind, ...] = ("time-limit", "pre-empted", "node-failure", *DELIBERATE)
"""What ends a job from outside. Any error after one is only the job going down."""
_PRECEDENCE: tuple[tuple[Kind, ...], ...] = (
    OWN_ERRORS,
    ("worker-killed",),
    ("signal",),
    ("collective-timeout",),
    STOPS,
    ("peer-lost",),
    ("terminated",),
    ("exit-code",),
)
"""Each group is often a mere consequence of those before it."""

_WORDS: dict[Kind, str] = {
    "interrupted": r"^KeyboardInterrupt|^Detected KeyboardInterrupt|got signal: 2\b|SIGINT",
    "time-limit": r"DUE TO TIME LIMIT|^TERM_RUNLIMIT|job killed: walltime",
    "pre-empted": r"DUE TO (PREEMPTION|JOB REQUEUE)|^TERM_PREEMPT",
    "node-failure": r"DUE TO NODE FAILURE",
    "cancelled": r"\*\*\* (JOB|STEP) .* CANCELLED AT|^TERM_OWNER",
    "gpu-memory": r"(CUDA|HIP|MPS|XPU|NPU|Cuda failure)[\w :']{0,20}out of memory|CU\w+_ALLOC_FAILED"
    r"|OOM when allocating|RESOURCE_EXHAUSTED: Out of memory|^torch\.(cuda\.)?OutOfMemoryError",
    "host-memory": r"[Oo][Oo][Mm][-_ ][Kk]ill(ed\b| event)|: Out Of Memory|Exceeded (job|step) memory limit|ENOMEM"
    r"|^[\w.]*MemoryError|[Cc]an(not|'t) allocate memory|std::bad_alloc|running low on memory|^TERM_MEMLIMIT",
    "worker-killed": r"DataLoader worker \(pid.*(killed by signal: (?!Terminated|Hangup)|exited unexpectedly)"
    r"|insufficient shared memory|unable to (write to file|allocate shared memory\S*( for file)?) </torch_",
    "disk-full": r"No space left on device|[Dd]isk quota exceeded|PytorchStreamWriter failed writing"
    r"|inline_container.*unexpected pos",
    "loss-scale": r"Minimum loss scale reached|loss scale already at minimum",
    "collective-timeout": r"collective operation timeout|Timed out waiting \d+ms|NCCL.{0,40}timed? ?out"
    r"|watchdog got stuck|Socket Timeout|wait timeout after|Timed out after \d+ seconds waiting for clients",
    "gpu-error": r"(CUDA|HIP) error|CU(BLAS|DNN)_STATUS_|cuDNN error|uncorrectable (ECC|NVLink)",
    "peer-lost": r"gloo.*Connection (closed|reset) by peer|NCCL communicator was aborted|ncclRemoteError"
    r"|remote process exited|DistNetworkError|Rendezvous(Connection|Closed)Error",
    "signal": r"SIG(SEGV|KILL|BUS|ILL|FPE)\b|Segmentation fault|\bKilled\b|Bus error|Illegal instruction"
    r"|Floating point exception|^[\w.]*(ActorDiedError|RayActorError|WorkerCrashedError)",
    "terminated": r"SIG(TERM|ABRT|HUP)\b|\b(Terminated|Aborted|Hangup)\b|SignalException",
    "exit-code": r"ChildFailedError|ProcessExitedException|[Ee]xited with (exit )?code|exits with return code"
    r"|CalledProcessError: Command '\['[^']*(python|torchrun|deepspeed)",
    "numerical": r"(?i)\b(nans?|infs?|non-?finite|not finite)\b|^FloatingPointError",
}
"""The first that matches an error's text gives its kind."""

_FATAL_LINE = re.compile(
    r"\*\*\* (JOB|STEP) \S+ (ON \S+ )?CANCELLED .*"
    r"|Detected \d+ oom[-_]kill event.*|Exceeded (job|step) memory limit.*"
    r"|srun: error: \S+ tasks? [\d,-]+: (Out Of Memory|Killed|Segmentation fault|Bus error|Aborted|Exited with).*"
    r"|^TERM_(RUNLIMIT|MEMLIMIT|PREEMPT|OWNER): .*|PBS: job killed: walltime.*"
    r"|(?:(?<=\d )|^|(?<=\]))(Killed|Segmentation fault|Bus error|Aborted|Illegal instruction|Terminated"
    r"|Floating point exception)( \(core dumped\)|: \d+)?(?=$| {2,}\S|(?<=dumped\)) )"
    r"|Fatal Python error: (Segmentation fault|Bus error|Aborted|Illegal instruction)"
    r"|Watchdog caught collective operation timeout.*|watchdog thread terminated with exception: .*"
    r"|^  what\(\): .*|^Detected KeyboardInterrupt|Minimum loss scale reached \(.*"
    r"|^ERROR: Unexpected bus error encountered in worker.*|\] exits with return code = -?\d+"
    r"|(?<=\] )failed \(exitcode: -?\d+\) local_rank: \d+|(?<=api:)failed \(exitcode: -?\d+\) local_rank: \d+"
)
"""What a scheduler, a shell, a launcher or a runtime prints as a process dies."""
_HINT = re.compile(r"CANCELLED|ill|TERM_|rror|fault|Abort|Illegal|Termin|atchdog|what\(|Keyboard|exit|exce|Exce|Minim")
"""A word of each fatal line, which is far quicker to search for."""
_EXIT_CODE = re.compile(r"(?:exitcode: |return code = |with (?:exit )?code )(-?\d+)")
_SIGNALS = {2: "SIGINT", 4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV"}
_SIGNALS |= {1: "SIGHUP", 15: "SIGTERM"}
_SHELL_SIGNAL_BASE = 128
_RANK = re.compile(r"\bRank (\d{1,6})\]|local_rank: (\d{1,6})|\btask (\d{1,6}):|\b[Pp]rocess (\d{1,6}) terminated")
MAX_ERROR_LENGTH = 2000


class Failure(Struct, kw_only=True):
    """One error in a job's output."""

    kind: Kind
    error: str
    """Its first line. Of chained exceptions, this is the one that came first."""
    led_to: str | None = None
    """The last of chained exceptions."""
    place: str | None = None
    """The innermost frame of the user's own code, such as `train.py:62 in main`."""
    rank: int | None = None
    line: int = 0
    """Where it ends, among the lines that were read."""
    is_fatal: bool = True
    """False for an exception that never reached the top of the stack, and so may only have been logged."""
    precedes_flush: bool = False
    """Whether earlier steps may be printed after it, because it is written before Python empties its buffer."""


@lru_cache(maxsize=64)  # the ranks of a job print the same error
def kind_of(error: str) -> Kind:
    """Returns the kind of an exception's or a fatal message's text."""
    return next((kind for kind, words in _WORDS.items() if re.search(words, error)), "exception")


def fatal_message(text: str) -> Failure | None:
    """Returns the failure that a line outside any traceback announces, if it does."""
    if not (_HINT.search(text) and (found := _FATAL_LINE.search(text))):
        return None
    error = found[0].removeprefix("  what():").strip()
    kind = kind_of(error)
    if code := _EXIT_CODE.search(error):
        number = int(code[1])
        signal = _SIGNALS.get(-number) or _SIGNALS.get(number - _SHELL_SIGNAL_BASE)
        error = f"killed by {signal}" if signal else f"exited with code {number}"
        kind = kind_of(error)
    return Failure(kind=kind, error=error, rank=rank_in(text))


def rank_in(text: str) -> int | None:
    """Returns the rank that a message is about."""
    found = _RANK.search(text)
    return int(found[found.lastindex or 0]) if found else None


def first_to_fail(failures: Sequence[Failure]) -> Failure:
    """Returns the failure that best explains the others. Of equals, the first is taken."""
    return min(failures, key=_precedence)


def _precedence(failure: Failure) -> tuple[bool, int]:
    group = next(index for index, kinds in enumerate(_PRECEDENCE) if failure.kind in kinds)
    return failure.kind == "exit-code" or not failure.is_fatal, group
