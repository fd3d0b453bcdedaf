"""Reads a tar, a zip or a gzip as the folder that it would unpack to. No member is written under its name."""


def is_tar(head: bytes) -> bool:
    """Whether these first bytes of a file have the mark of a POSIX or a GNU tar."""
    return head[257:263] in (b"ustar\0", b"ustar ")
