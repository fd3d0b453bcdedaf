"""Runs `gradients` or `graph`, and writes the diagram that `--draw` names."""

from typing import Literal

from tfdebug.analyzers.core.command import Command
from tfdebug.analyzers.core.report import Report
from tfdebug.cli.commands import analysis
from tfdebug.cli.destination import open_destination
from tfdebug.cli.options import Drawing
from tfdebug.cli.overwrite import reject_overwriting_inputs
from tfdebug.cli.typer_parameters import Values


def execute(command: Command, values: Values) -> int:
    path = Drawing.from_values(values).draw
    if path is None:
        return analysis.execute(command, values)
    reject_overwriting_inputs(path, command.options.from_values(values).labels)

    def write_diagram(report: Report) -> None:
        if text := _diagram(report, "svg" if path.lower().endswith(".svg") else "dot"):
            with open_destination(path) as stream:
                stream.write(text)

    return analysis.execute(command, values, write_diagram)


def _diagram(report: Report, format: Literal["svg", "dot"]) -> str | None:
    from tfdebug._diagrams.gradients import draw_flow
    from tfdebug._diagrams.graph import draw_dot, draw_svg
    from tfdebug.analyzers.commands.gradients.report import GradientsReport
    from tfdebug.analyzers.commands.graph.report import GraphReport

    if isinstance(report, GradientsReport):
        return draw_flow(report.summary, format)
    if isinstance(report, GraphReport) and report.nodes:
        return draw_svg(report) if format == "svg" else draw_dot(report)
    return None
