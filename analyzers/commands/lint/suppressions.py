"""The comment that turns a finding off: `# tfdebug: ignore`, or `# tfdebug: ignore[rule, rule]`."""

import io
import re
import tokenize
from contextlib import suppress

_COMMENT = re.compile(r"#\s*tfdebug:\s*ignore(?:\s*\[([^\]]*)\]|(?![\w\[-]))")
_EVERY_RULE = "*"


class Suppressions:
    """A formatter moves a comment about, so it counts for every line of its statement."""

    def __init__(self, text: str) -> None:
        self._rules: dict[int, set[str]] = {}
        first, rules = 0, set[str]()
        with suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(io.StringIO(text if _COMMENT.search(text) else "").readline):
                if token.type == tokenize.NEWLINE:
                    self._rules |= dict.fromkeys(range(first, token.end[0] + 1), rules)
                    first, rules = 0, set()
                elif token.type == tokenize.COMMENT:
                    if first and (found := _COMMENT.search(token.string)):
                        rules.update(map(str.strip, (_EVERY_RULE if found[1] is None else found[1]).split(",")))
                elif token.string.strip():
                    first = first or token.start[0]

    def cover(self, rule: str, line: int) -> bool:
        return not self._rules.get(line, set()).isdisjoint((rule, _EVERY_RULE))
