"""Runs a command line. This is the one place where errors become messages and exit codes."""

import os
from collections.abc import Callable, Sequence

from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.options import OptionError
from tfdebug.cli.safe_text import print_to_stderr
from tfdebug.loaders.errors import RemoteError, TfdebugError
from tfdebug.loaders.io.urls import redact_secrets


def run(arguments: Sequence[str], was_interrupted: Callable[[], bool] = lambda: False) -> int:
    with redact_secrets(arguments) as shown:
        return _run(shown, was_interrupted)


def _run(arguments: Sequence[str], was_interrupted: Callable[[], bool]) -> int:
    try:
        try:
            return _dispatch(arguments)
        finally:
            if was_interrupted():  # a library that is interrupted as it is imported raises an error of its own
                raise KeyboardInterrupt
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
