"""Keeps credentials out of text that a report quotes, such as an error or a setting."""

import re

_SECRET = re.compile(
    r"(?<=://)[^\s/@]{0,200}(?::[^\s@]{0,200})?(?=@)"  # a URL's user and password
    r"|(?<=[\w/]\?)\w[\w.-]{0,60}=[^\s'\")]+"  # its query, which may be a signature
    r"|(?<![\w-])(?:hf_|sk-|gh[pousr]_|wandb_v1_|AKIA)[A-Za-z0-9-]{16}[\w.-]*"
    r"|(?<![\w-])(?:github_pat_|xox[a-z]-|glpat-|eyJ)[\w.-]{16,}"
    r"|(?<=Bearer )\S+"
)


def without_secrets(text: str) -> str:
    return _SECRET.sub("***", text)
