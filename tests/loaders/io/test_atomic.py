import os
from pathlib import Path

import pytest

from tfdebug.loaders.io.atomic import atomic_path, atomic_text_file


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    def write_half():
        with atomic_path(path) as draft:
            draft.write_bytes(b"ne")
            raise OSError("the disk is full")

    (tmp_path / "out").mkdir()
    path = tmp_path / "out/entry"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="full"):
        write_half()
    assert (os.listdir(path.parent), path.read_bytes()) == (["entry"], b"old")


def test_text_appears_at_the_end_with_the_old_mode():
    path = Path("report.txt")
    path.touch(0o600)
    with atomic_text_file("report.txt") as stream:
        stream.write("é")
        stream.flush()
        assert path.read_bytes() == b""
    assert (path.read_text("utf-8"), path.stat().st_mode & 0o777) == ("é", 0o600)
