"""The action's main step: runs one analysis, and shows its JSON report as annotations and as a job summary."""

import glob
import html
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

from tfdebug.analyzers.core.exit_codes import COULD_NOT_JUDGE
from tfdebug.cli.safe_text import printable

TFDEBUG = [sys.executable, "-P", "-m", "tfdebug"]  # with -P, no file of the repository can stand in for a module
VERDICTS = ["pass", "warn", "incomplete", "fail"]
"""From best to worst."""
MAX_SUMMARY_BYTES = 1_000_000
"""GitHub drops a step's whole summary if it is over 1 MiB."""


def main() -> int:
    report = Path(mkdtemp(prefix="tfdebug-report-", dir=os.environ["RUNNER_TEMP"]), "tfdebug.json")
    try:
        command = [*TFDEBUG, *arguments(report)]
    except ValueError as error:
        return stop(f"args: {error}")
    analysis = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    sys.stderr.write(analysis.stderr)
    if not report.exists():
        lines = analysis.stderr.strip().splitlines()
        return stop(lines[-1] if lines else f"tfdebug ended with status {analysis.returncode} and wrote no report")

    subprocess.run([*TFDEBUG, "report", report, "--format", "github"])
    add_summary(subprocess.run([*TFDEBUG, "report", report, "--format", "markdown"], stdout=subprocess.PIPE).stdout)
    with report.open() as documents:
        verdict = max((json.loads(document)["verdict"] for document in documents), key=VERDICTS.index)
    set_outputs(verdict, analysis.returncode, str(report))
    return analysis.returncode


def arguments(report: Path) -> list[str]:
    """Returns tfdebug's command line for the action's inputs."""
    fail_on = os.environ["INPUT_FAIL_ON"].strip()
    options = [*shlex.split(os.environ["INPUT_ARGS"]), *(["--fail-on", fail_on] if fail_on else [])]
    paths = [path for line in os.environ["INPUT_PATHS"].splitlines() if line.strip() for path in expand(line.strip())]
    return [os.environ["INPUT_COMMAND"].strip(), *options, "--format", "json", "--output", str(report), "--", *paths]


def expand(path: str) -> list[str]:
    """Expands a glob pattern. One that matches nothing is passed on, so that tfdebug reports it as missing."""
    return [path] if os.path.lexists(path) else sorted(glob.glob(path, recursive=True)) or [path]


def stop(reason: str) -> int:
    """Reports that nothing was judged."""
    reason = printable(reason.removeprefix("tfdebug: "))
    print(f"::error title=tfdebug::{reason.replace('%', '%25')}")
    add_summary(f"## INCOMPLETE: tfdebug could not run the check\n\n<pre>{html.escape(reason)}</pre>\n".encode())
    set_outputs("incomplete", COULD_NOT_JUDGE, "")
    return COULD_NOT_JUDGE


def add_summary(markdown: bytes) -> None:
    if len(markdown) > MAX_SUMMARY_BYTES:
        whole_lines = markdown[:MAX_SUMMARY_BYTES].rpartition(b"\n")[0]
        markdown = whole_lines + b"\n\nThe summary is cut here. The JSON report has all of it.\n"
    with open(os.environ["GITHUB_STEP_SUMMARY"], "ab") as summary:
        summary.write(markdown)


def set_outputs(verdict: str, exit_code: int, report: str) -> None:
    with open(os.environ["GITHUB_OUTPUT"], "a") as outputs:
        outputs.write(f"verdict={verdict}\nexit-code={exit_code}\nreport={report}\n")


if __name__ == "__main__":
    sys.exit(main())
