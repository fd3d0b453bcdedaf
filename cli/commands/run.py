"""`tfdebug run`: prints a report, or else a stream of findings, or a path for a restart script."""

import time
from typing import TextIO

from msgspec import structs
from typer import BadParameter

from tfdebug._analysis import Analysis
from tfdebug.analyzers.commands.run.analyze import analyze_without_energy
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.watch import Watch, WatchUpdate
from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.command import Command
from tfdebug.cli.commands import analysis as plain_report
from tfdebug.cli.destination import open_destination
from tfdebug.cli.options import Output, RunModes
from tfdebug.cli.progress import Progress
from tfdebug.cli.reporters import json, table
from tfdebug.cli.reporters.terminal import Terminal
from tfdebug.cli.safe_text import print_to_stderr
from tfdebug.cli.typer_parameters import Values


def execute(command: Command, values: Values) -> int:
    """Runs the command in the mode that its flags ask for, and returns the exit code."""
    modes = RunModes.from_values(values)
    output = Output.from_values(values)
    if modes.exit_on_fail and not modes.watch:
        raise BadParameter("--exit-on-fail needs --watch")
    if not (modes.watch or modes.print_last_good):
        return plain_report.execute(command, values)
    if modes.watch and (modes.print_last_good or output.output or output.format not in (None, "table", "json")):
        raise BadParameter("--watch prints findings as a table or as JSON lines, and takes no -o or --print-last-good")
    if modes.print_last_good and (output.output or output.format):
        raise BadParameter("--print-last-good prints only a path, and takes no -o or --format")
    options = RunOptions.from_values(values)
    if options.asks_for_energy:
        raise BadParameter("--watch and --print-last-good do not report energy, so they take no energy options")
    with Analysis(command, [values]) as analysis:
        return _watch(analysis, options, modes, output) if modes.watch else _print_last_good(analysis, options, output)


def _print_last_good(analysis: Analysis, options: RunOptions, output: Output) -> int:
    """Prints the path to resume from, and returns 1 if there is none."""
    with Progress(output.quiet) as progress, analysis.new_pool(progress.update) as pool:
        report = analyze_without_energy(options, analysis.gate, pool)
    for reason in report.unread:
        print_to_stderr(f"unread: {reason}")
    if (path := report.last_good_path) is None:
        print_to_stderr(f"{options.path}: {report.summary.headline}")
        return exit_codes.FAILED
    if report.verdict != "pass" and not output.quiet:
        print_to_stderr(report.summary.headline)
    with open_destination(None) as stream:
        stream.write(f"{path}\n")
    return exit_codes.PASSED


def _watch(analysis: Analysis, options: RunOptions, modes: RunModes, output: Output) -> int:
    """Prints each new finding. It ends only on a failure, on Ctrl-C, or when nobody reads any more."""
    watcher = Watch(options, analysis.gate)
    has_failed = False
    if not output.quiet:
        print_to_stderr(f"watching {options.path}; press Ctrl-C to stop")
    with open_destination(None) as stream:
        while not (has_failed and modes.exit_on_fail):
            # A pool keeps files open, and an open checkpoint would hold its disk space after it is rotated away.
            with Progress(output.quiet) as progress, analysis.new_pool(progress.update) as pool:
                update = watcher.poll(pool)
            if update is not None:
                has_failed |= any(map(update.report.fails_gate, update.findings))
                _show(update, output, stream)
            time.sleep(0 if has_failed and modes.exit_on_fail else modes.interval)
    return exit_codes.FAILED if has_failed else exit_codes.PASSED


def _show(update: WatchUpdate, output: Output, stream: TextIO) -> None:
    report = update.report
    terminal = Terminal(stream)
    if not output.quiet:
        for checkpoint in update.checkpoints:
            print_to_stderr(f"{checkpoint.name}: {checkpoint.state}")
    for reason in update.unread:
        print_to_stderr(f"unread: {reason}")
    findings = [finding for finding in update.findings if finding.severity != "info" or not output.quiet]
    for finding in findings:
        if output.format == "json":
            line = structs.asdict(finding) | {"last_good_checkpoint": report.last_good_checkpoint}
            stream.write(f"{json.encode(line)}\n")
        else:
            terminal.show([*table.finding_lines(report, structs.replace(finding, follows=None), terminal), []])
    if output.format != "json" and any(finding.severity != "info" for finding in findings):
        terminal.show([*terminal.prose(report.summary.headline, "bold"), []])
    stream.flush()
