"""The two forms of `run` that print no report: a stream of findings, and a path for a restart script."""

import time
from typing import TextIO

from msgspec import structs

from tfdebug.analyzers.commands.run.analyze import analyse_run
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.watch import Watch, WatchUpdate
from tfdebug.cli.destination import open_destination
from tfdebug.cli.options import Gating, Output, Reading
from tfdebug.cli.reporters import json, table
from tfdebug.cli.reporters.terminal import Terminal
from tfdebug.cli.session import gate_of, pools
from tfdebug.cli.text import print_to_stderr


def print_last_good(folder: str, options: RunOptions, gating: Gating, output: Output, reading: Reading) -> int:
    with pools(reading, output) as new_pool, new_pool() as pool:
        report = analyse_run(folder, options, gate_of(gating, [folder]), pool)
    if (path := report.last_good_path) is None:
        print_to_stderr(f"{folder}: {report.summary.headline}")
        return 1
    if report.verdict != "pass" and not output.quiet:
        print_to_stderr(report.summary.headline)
    with open_destination(None) as stream:
        stream.write(f"{path}\n")
    return 0


def watch(
    folder: str,
    options: RunOptions,
    gating: Gating,
    output: Output,
    reading: Reading,
    interval: float,
    exit_on_fail: bool,
) -> int:
    """Ends only on a failure, on Ctrl-C, or when nobody reads any more."""
    watcher, has_failed = Watch(folder, options, gate_of(gating, [folder])), False
    if not output.quiet:
        print_to_stderr(f"watching {folder}; Ctrl-C ends it")
    with pools(reading, output) as new_pool, open_destination(None) as stream:
        while not (has_failed and exit_on_fail):
            # A pool keeps files open, and an open checkpoint would hold its disk space after it is rotated away.
            with new_pool() as pool:
                news = watcher.poll(pool)
            if news is not None:
                has_failed |= any(map(news.report.fails_gate, news.findings))
                _show(news, output, stream)
            time.sleep(0 if has_failed and exit_on_fail else interval)
    return int(has_failed)


def _show(news: WatchUpdate, output: Output, stream: TextIO) -> None:
    report, terminal = news.report, Terminal(stream)
    if not output.quiet:
        for checkpoint in news.checkpoints:
            print_to_stderr(f"{checkpoint.name}: {checkpoint.state}")
        for reason in news.unread:
            print_to_stderr(f"not checked: {reason}")
    findings = [finding for finding in news.findings if finding.severity != "info" or not output.quiet]
    for finding in findings:
        if output.format == "json":
            line = structs.asdict(finding) | {"last_good_checkpoint": report.last_good_checkpoint}
            stream.write(f"{json.encode(line)}\n")
        else:
            terminal.show([*table.finding_lines(report, structs.replace(finding, follows=None), terminal), []])
    if output.format != "json" and any(finding.severity != "info" for finding in findings):
        terminal.show([*terminal.prose(report.summary.headline, "bold"), []])
    stream.flush()
