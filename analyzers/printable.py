"""Keeps text from a file harmless, wherever it is shown."""


def printable(text: str) -> str:
    """Spells out control and invisible characters, and the mark that starts a CI runner's command."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
    return text.replace("##[", "#\\x23[").replace("##vso[", "#\\x23vso[")
