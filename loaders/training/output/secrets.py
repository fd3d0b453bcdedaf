"""Keeps credentials out of an error that a report quotes."""

import re

_SECRET = re.compile(
    r"(?<=://)[^\s/@]{1,200}(?=@)"  # a URL's user and password
    r"|(?<=[\w/]\?)\w[\w.-]{0,60}=[^\s'\")]+"  # its query, which may be a signature
    r"|(?<![\w-])(?:hf_|sk-|gh[pousr]_|wandb_v1_|AKIA)[A-Za-z0-9-]{16}[\w-]*|(?<=Bearer )\S+"
)


def without_secrets(text: str) -> str:
    return _SECRET.sub("***", text)
