from typing import Annotated

from typer import Argument, BadParameter, Option

from tfdebug.cli.options import Gating, Listing, Output


def graph(
    path: Annotated[str, Argument(metavar="PATH", help="An ONNX model, or a recording that holds a graph.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    dim: Annotated[list[str] | None, Option(metavar="NAME=N", help="The size of a symbolic dimension.")] = None,
    draw: Annotated[str | None, Option(metavar="FILE", help="Also draw the graph, to a .svg or .dot file.")] = None,
) -> int:
    """What does a forward pass compute, and what does it cost?"""
    from tfdebug._diagrams.graph import draw_dot, draw_svg
    from tfdebug.analyzers.commands.graph.analyze import analyse_graph
    from tfdebug.analyzers.commands.graph.options import GraphOptions
    from tfdebug.analyzers.commands.graph.report import GraphReport
    from tfdebug.analyzers.compute.pool import Pool
    from tfdebug.analyzers.core.gate import Gate
    from tfdebug.cli.picture_file import PictureFile
    from tfdebug.cli.session import analyse_each

    picture = None if draw is None else PictureFile(draw, [path])
    options = GraphOptions(dict(map(_dimension, dim or ())))

    def analysis(_: object, gate: Gate, pool: Pool) -> GraphReport:
        report = analyse_graph(path, options, gate, pool)
        if picture and report.nodes:
            picture.write(draw_svg(report) if picture.format == "svg" else draw_dot(report))
        return report

    return analyse_each([[path]], analysis, GraphReport, gating, output, listing)


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal() or len(size) > 18:
        raise BadParameter(f"--dim {text}: expected NAME=N, such as batch_size=1")
    return name, int(size)
