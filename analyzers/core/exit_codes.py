"""The exit codes, which scripts rely on."""

PASSED = 0
"""No finding reaches `--fail-on`."""
FAILED = 1
"""A finding reaches `--fail-on`."""
COULD_NOT_JUDGE = 2
"""The input or an option was bad, or some input went unread."""
INTERRUPTED = 130
