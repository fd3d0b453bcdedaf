"""The entry point, and the one boundary at which errors become messages and exit codes."""

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.options import OptionError
from tfdebug.cli.safe_text import print_to_stderr
from tfdebug.loaders.errors import RemoteError, TfdebugError
from tfdebug.loaders.io.urls import redact_secrets


def main() -> NoReturn:
    # Reports hold millions of small objects and no cycles, so collecting and freeing them is only a cost.
    gc.set_threshold(200_000, 50, 100)
    # The idle threads that OpenBLAS starts on import would spin on the cores that the scan needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if any(argument.endswith((".h5", ".hdf5", ".keras")) for argument in sys.argv[1:]):
        from tfdebug.loaders.io.isolation_worker import start_for_hdf5

        start_for_hdf5()
    code = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):
            stream.flush()
    os._exit(code)


def run(arguments: Sequence[str]) -> int:
    with redact_secrets(arguments) as shown:
        return _run(shown)


def _run(arguments: Sequence[str]) -> int:
    try:
        return _dispatch(arguments)
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
    except OptionError as error:
        print_to_stderr(error.for_flag())
    except TfdebugError as error:
        from tfdebug.cli.suggest_command import with_suggested_command

        print_to_stderr(with_suggested_command(str(error), arguments))
    except RemoteError as error:
        print_to_stderr(str(error))
    except MemoryError:
        print_to_stderr("out of memory")
    except Exception as error:
        if os.environ.get("TFDEBUG_TRACEBACK"):
            raise
        print_to_stderr(
            f"a bug in tfdebug stopped `{' '.join(arguments)}`: {type(error).__name__}: {error}"
            " (TFDEBUG_TRACEBACK=1 shows where)"
        )
    return exit_codes.COULD_NOT_JUDGE


def _dispatch(arguments: Sequence[str]) -> int:
    import typer

    from tfdebug.cli.app import create_app

    app = create_app(arguments[0] if arguments else None)
    try:
        return app(list(arguments) or ["--help"], prog_name="tfdebug", standalone_mode=False) or 0
    except typer.TyperException as error:
        raise TfdebugError(f"{' '.join(error.format_message().split())} (see --help)") from error
