"""The entry point. It imports nothing of its own until the signals are handled, so Ctrl-C is quiet from the start."""

import _thread
import gc
import os
import signal
import sys
from contextlib import suppress

_HANDLED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_received: list[int] = []


def main() -> None:
    if not all(hasattr(signal, name) for name in _HANDLED_SIGNALS):  # Windows has no SIGHUP
        sys.exit(_refuse_system())
    for number in (signal.Signals[name] for name in _HANDLED_SIGNALS):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    sys.unraisablehook = _repeat_interrupt
    code = 0
    try:
        code = _run()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, AttributeError):
                stream.flush()
    except BaseException:
        if not _received:  # an interrupted import may raise anything
            raise
    for fatal in set(_received) - {signal.SIGINT}:  # drafts are removed and workers stopped; now end as it would have
        signal.signal(fatal, signal.SIG_DFL)
        signal.raise_signal(fatal)
    os._exit(128 + _received[0] if _received else code)


def _refuse_system() -> int:
    from tfdebug.analyzers.core.exit_codes import COULD_NOT_JUDGE
    from tfdebug.cli.safe_text import print_to_stderr
    from tfdebug.loaders.errors import NEEDS_POSIX

    print_to_stderr(NEEDS_POSIX)
    return COULD_NOT_JUDGE


def _interrupt(number: int, _frame: object) -> None:
    _received.append(number)
    raise KeyboardInterrupt


def _run() -> int:
    # Reports hold millions of small objects and no cycles, so collecting and freeing them is only a cost.
    gc.set_threshold(200_000, 50, 100)
    # The idle threads that OpenBLAS starts on import would spin on the cores that the scan needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if any(argument.endswith((".h5", ".hdf5", ".keras")) for argument in sys.argv[1:]):
        from tfdebug.loaders.io.isolation_worker import start_for_hdf5

        start_for_hdf5()
    from tfdebug.cli.error_boundary import run

    return run(sys.argv[1:], was_interrupted=lambda: bool(_received))


def _repeat_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python prints and drops an exception in a finalizer. An interrupt that lands there must still end the command."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        _thread.start_new_thread(_thread.interrupt_main, ())  # which comes once the finalizer has returned
    else:
        sys.__unraisablehook__(unraisable)
