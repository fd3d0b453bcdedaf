"""The rules of `dynamics`."""

RULES = ()
