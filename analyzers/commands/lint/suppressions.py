"""The comment that turns a finding off: `# tfdebug: ignore`, or `# tfdebug: ignore[rule, rule]`."""

import io
import re
import tokenize
from contextlib import suppress

_COMMENT = re.compile(r"#\s*tfdebug:\s*ignore(?:\s*\[([^\]]*)\]|(?![\w\[-]))")
_EVERY_RULE = "*"


class Suppressions:
    """The rules that comments turn off on each line.

    A formatter moves a comment about, so it counts for every line of its statement.
    """

    def __init__(self, text: str) -> None:
        self._rules: dict[int, set[str]] = {}
        if not _COMMENT.search(text):
            return
        first_line = 0  # of the current statement; 0 between statements
        rules: set[str] = set()
        with suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(io.StringIO(text).readline):
                if token.type == tokenize.NEWLINE:
                    self._rules |= dict.fromkeys(range(first_line, token.end[0] + 1), rules)
                    first_line = 0
                    rules = set()
                elif token.type == tokenize.COMMENT:
                    if first_line and (found := _COMMENT.search(token.string)):
                        names = _EVERY_RULE if found[1] is None else found[1]
                        rules.update(name.strip() for name in names.split(","))
                elif token.string.strip():
                    first_line = first_line or token.start[0]

    def cover(self, rule: str, line: int) -> bool:
        """Whether a comment turns a rule off on a line."""
        return not self._rules.get(line, set()).isdisjoint((rule, _EVERY_RULE))
