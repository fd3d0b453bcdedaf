"""The progress bar."""

import io
import threading

import pytest
from servers import serve_web

from tfdebug.analyzers.compute.pool import Pool
from tfdebug.cli import progress
from tfdebug.cli.error_boundary import run

from support import FIXTURES


class Screen(io.StringIO):
    def __init__(self):
        super().__init__()
        self.shows_bar = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "Reading" in text:
            self.shows_bar.set()
        return super().write(text)


@pytest.fixture(autouse=True)
def no_delay(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)


def test_a_long_scan_shows_a_bar_with_throughput_on_a_terminal(monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen())
    with progress.Progress(quiet=False) as bar:
        assert screen.shows_bar.wait(60)
        for done in (1, 2, 3):
            bar.update(done * 10**9, 4 * 10**9)
    assert "3.0/4.0 GB" in screen.getvalue()
    assert "B/s" in screen.getvalue()


def test_the_bar_appears_before_the_first_byte(monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen())
    with serve_web(FIXTURES, fault=lambda _: None if screen.shows_bar.wait(20) else 403) as web:
        assert run(["inspect", f"{web.url}/demo", "--fail-on", "never"]) == 0


def test_the_total_is_told_before_anything_is_read():
    told = []
    with Pool(1, lambda *step: told.append(step)) as pool:
        pool.expect(5)
    assert told == [(0, 5)]


def test_a_timer_that_fires_after_the_end_shows_nothing(monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen())
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 600)
    with progress.Progress(quiet=False) as bar:
        bar.update(1, 2)
    bar._timer.function()
    assert screen.getvalue() == ""
