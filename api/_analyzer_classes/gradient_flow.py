"""`GradientFlowVisualizer`: the flow of named gradients through a model's blocks, after tenflowers."""

from collections.abc import Mapping
from typing import Any, Self, get_args

from msgspec import Struct, structs

from tfdebug._analysis import with_plain_rows
from tfdebug._diagrams.gradients import FlowFormat, draw_flow
from tfdebug.analyzers.commands.gradients import analyze as gradients_command
from tfdebug.analyzers.commands.gradients.options import GradientsOptions
from tfdebug.analyzers.commands.gradients.report import FlowEdge, FlowNode, GradientsReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.loaders.errors import TfdebugError


class VisualizationSettings(Struct, frozen=True):
    """What `render` draws. None of it changes the analysis."""

    output_format: FlowFormat = "svg"
    max_nodes: int = 100
    """Beyond this, the blocks with a fault are kept first."""
    min_gradient_threshold: float = 0.0
    """Sound blocks with a smaller RMS are left out."""


class GradientFlowVisualizer:
    """A front on `tfdebug.gradients`."""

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

    def analyze_flow(self, gradients: Mapping[str, Any], weights: Mapping[str, Any] | None = None) -> GradientsReport:
        """A gradient of None, as torch leaves where none arrived, is reported only if `weights` are given."""
        with Pool() as pool:
            report = gradients_command.analyze(GradientsOptions(dumps=[gradients], weights=weights), Gate(), pool)
        self._report = with_plain_rows(report)
        return self._report

    def flow_analysis(self) -> GradientsReport | None:
        return self._report

    def nodes(self) -> dict[str, FlowNode]:
        """The blocks by name, in depth order."""
        return {node.name: node for node in self._report.summary.nodes} if self._report else {}

    def edges(self) -> list[FlowEdge]:
        return list(self._report.summary.edges) if self._report else []

    def get_health_summary(self) -> str:
        report = self._analysed()
        findings = [f"{finding.severity} {finding.rule}: {finding.message}" for finding in report.findings]
        return "\n".join([f"{report.verdict}: {report.summary.headline}", *findings])

    def render(self) -> str:
        summary, settings = self._analysed().summary, self._settings
        if settings.output_format not in get_args(FlowFormat):
            raise TfdebugError(f"output_format is {settings.output_format!r}, and must be svg or dot")
        shown = [n for n in summary.nodes if n.state != "flowing" or (n.rms or 0) >= settings.min_gradient_threshold]
        kept = {node.name for node in sorted(shown, key=lambda node: node.state == "flowing")[: settings.max_nodes]}
        nodes, edges = [n for n in shown if n.name in kept], [e for e in summary.edges if {e.source, e.target} <= kept]
        return draw_flow(structs.replace(summary, nodes=nodes, edges=edges), settings.output_format)

    def clear(self) -> None:
        self._report = None

    def _analysed(self) -> GradientsReport:
        if self._report is None:
            raise TfdebugError("no gradients have been analysed; call analyze_flow first")
        return self._report
