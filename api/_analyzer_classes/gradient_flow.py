"""`GradientFlowVisualizer`: the flow of named gradients through a model's blocks, after tenflowers."""

from typing import Self, get_args

from msgspec import Struct, structs

from tfdebug._arguments import checked_arguments
from tfdebug._calls import with_plain_rows
from tfdebug._diagrams.gradients import FlowFormat, draw_flow
from tfdebug.analyzers.commands.gradients import COMMAND
from tfdebug.analyzers.commands.gradients import analyze as gradients_command
from tfdebug.analyzers.commands.gradients.options import GradientsOptions
from tfdebug.analyzers.commands.gradients.report import FlowEdge, FlowNode, GradientsReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import TensorSource


class VisualizationSettings(Struct, frozen=True):
    """What `render` draws. None of it changes the analysis."""

    output_format: FlowFormat = "svg"
    max_nodes: int = 100
    """How many blocks are drawn. Beyond that, the blocks with a fault are kept first."""
    min_gradient_threshold: float = 0.0
    """The RMS below which a healthy block is left out."""


class GradientFlowVisualizer:
    """Analyses gradients with `tfdebug.gradients`, and draws their flow through the blocks."""

    def __init__(self, settings: VisualizationSettings | None = None) -> None:
        self._settings = settings or VisualizationSettings()
        self._report: GradientsReport | None = None

    @classmethod
    def with_settings(cls, settings: VisualizationSettings) -> Self:
        return cls(settings)

    def settings(self) -> VisualizationSettings:
        return self._settings

    def set_settings(self, settings: VisualizationSettings) -> None:
        self._settings = settings

    def analyze_flow(self, gradients: TensorSource, weights: TensorSource | None = None) -> GradientsReport:
        """Analyses named gradients, or a module's, and keeps the report for the other methods.

        A gradient of None, as torch leaves where none arrived, is reported only if `weights` are given.
        """
        values = checked_arguments(COMMAND, {"dumps": [gradients], "weights": weights})
        with Pool() as pool:
            report = gradients_command.analyze(GradientsOptions(**values), Gate(), pool)
        self._report = with_plain_rows(report)
        return self._report

    def flow_analysis(self) -> GradientsReport | None:
        """Returns the report of the last `analyze_flow`, if there was one."""
        return self._report

    def nodes(self) -> dict[str, FlowNode]:
        """Returns the blocks by name, in depth order."""
        return {node.name: node for node in self._report.summary.nodes} if self._report else {}

    def edges(self) -> list[FlowEdge]:
        """Returns the edges between the blocks."""
        return list(self._report.summary.edges) if self._report else []

    def get_health_summary(self) -> str:
        """Returns the verdict and each finding, a line each."""
        report = self._last_report()
        findings = [f"{finding.severity} {finding.rule}: {finding.message}" for finding in report.findings]
        return "\n".join([f"{report.verdict}: {report.summary.headline}", *findings])

    def render(self) -> str:
        """Draws the flow as SVG or DOT text, as the settings say."""
        summary, settings = self._last_report().summary, self._settings
        if settings.output_format not in get_args(FlowFormat):
            raise TfdebugError(f"output_format is {settings.output_format!r}, and must be svg or dot")
        shown = [n for n in summary.nodes if n.state != "flowing" or (n.rms or 0) >= settings.min_gradient_threshold]
        kept = {node.name for node in sorted(shown, key=lambda node: node.state == "flowing")[: settings.max_nodes]}
        nodes = [node for node in shown if node.name in kept]
        edges = [edge for edge in summary.edges if edge.source in kept and edge.target in kept]
        return draw_flow(structs.replace(summary, nodes=nodes, edges=edges), settings.output_format)

    def clear(self) -> None:
        """Forgets the last analysis."""
        self._report = None

    def _last_report(self) -> GradientsReport:
        if self._report is None:
            raise TfdebugError("no gradients have been analysed; call analyze_flow first")
        return self._report
