from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output


def dynamics(
    log: Annotated[
        str,
        Argument(
            metavar="LOG",
            help="trainer_state.json, TensorBoard events or their folder, CSV, JSON lines or a console log.",
        ),
    ],
    output: Output,
    gating: Gating,
    loss: Annotated[str | None, Option(metavar="NAME", help="The metric that is the training loss.")] = None,
    against: Annotated[str | None, Option(metavar="OTHER", help="Fail on a regression from this run's log.")] = None,
) -> int:
    """Did the loss converge, plateau, spike, diverge or overfit?"""
    from tfdebug.analyzers.commands.dynamics.analyze import judge_log
    from tfdebug.analyzers.commands.dynamics.report import DynamicsReport
    from tfdebug.analyzers.core.gate import Gate
    from tfdebug.cli.session import analyse_each
    from tfdebug.loaders.training.logs.load import load_log

    def analysis(paths: Sequence[str], gate: Gate, _: object) -> DynamicsReport:
        return judge_log(load_log(log, loss), paths, gate, None if against is None else load_log(against, loss))

    return analyse_each(
        [[log] if against is None else [log, against]], analysis, DynamicsReport, gating, output, Listing()
    )
