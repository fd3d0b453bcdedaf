from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output, Reading, only_key


def gradients(
    dumps: Annotated[list[str], Argument(metavar="DUMP...", help="Named gradients. Several dumps form a series.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Reading,
    weights: Annotated[str | None, Option(metavar="CKPT", help="The weights, for gradient-to-weight ratios.")] = None,
    loss_scale: Annotated[float | None, Option(metavar="X", help="The loss scaler's factor, to take out.")] = None,
    threshold: Annotated[float | None, Option(metavar="X", help="Also fail if a tensor's norm is above this.")] = None,
    draw: Annotated[str | None, Option(metavar="FILE", help="Also draw the flow, to a .svg or .dot file.")] = None,
) -> int:
    """Do gradients explode, vanish or stop, and where?"""
    from tfdebug.analyzers.commands.gradients.analyze import analyse_gradients
    from tfdebug.analyzers.commands.gradients.options import GradientOptions
    from tfdebug.analyzers.commands.gradients.report import GradientsReport
    from tfdebug.analyzers.compute.pool import Pool
    from tfdebug.analyzers.core.gate import Gate
    from tfdebug.cli.picture_file import PictureFile
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.gradients import SORT_KEYS
    from tfdebug.cli.views.ranking import check_sort_key

    check_sort_key(listing, SORT_KEYS)
    picture = None if draw is None else PictureFile(draw, dumps)
    chosen = (reading.include or (), reading.exclude or (), reading.variant, only_key(reading))
    options = GradientOptions(*chosen, weights, loss_scale, threshold)

    def analysis(_: object, gate: Gate, pool: Pool) -> GradientsReport:
        report = analyse_gradients(dumps, options, gate, pool)
        if picture:
            from tfdebug._diagrams.gradients import draw_flow

            picture.write(draw_flow(report.summary, picture.format))
        return report

    return analyse_each([dumps], analysis, GradientsReport, gating, output, listing, reading)
