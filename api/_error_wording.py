"""Rewords errors for a caller in Python, who passes keywords where the command line takes flags."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tfdebug.analyzers.core.command_names import COMMAND_NAMES
from tfdebug.analyzers.core.options import Flag, OptionError, Options, declared_options
from tfdebug.loaders.errors import TfdebugError

_MENTION = re.compile(
    rf"""`tfdebug\ (?P<command>{"|".join(COMMAND_NAMES)})`
    | `[^`-][^`]*`  # any other command line stays as it is
    | (?<![^\s(`]) (?P<flag>--[a-z]+(-[a-z]+)*) (?![\w/-]|\.\w)
      (\ (?P<value>[0-9]+\b|[A-Z]{{2,}}\b|'[^']*'))?
    """,
    re.VERBOSE,
)


@contextmanager
def errors_name_keywords(*option_classes: type[Options]) -> Iterator[None]:
    """Rewrites the flags of these options in a `TfdebugError` that leaves the block: `--key` becomes `key=`."""
    try:
        yield
    except TfdebugError as error:
        keywords = {
            option.spec.long or f"--{option.name.replace('_', '-')}": option.name
            for each in option_classes
            for option in declared_options(each)
            if isinstance(option.spec, Flag)
        }
        error.args = tuple(_reworded(part, keywords) if isinstance(part, str) else part for part in error.args)
        if isinstance(error, OptionError):
            error.problem = _reworded(error.problem, keywords)
        raise


def _reworded(message: str, keywords: Mapping[str, str]) -> str:
    def in_python(found: re.Match[str]) -> str:
        if found["command"]:
            return f"tfdebug.{found['command']}()"
        return f"{keywords[found['flag']]}={found['value'] or ''}" if found["flag"] in keywords else found[0]

    return _MENTION.sub(in_python, message)
