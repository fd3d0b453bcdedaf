from typing import Annotated, Literal

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output

_ESTIMATE = "Estimate, for a checkpoint"


def memory(
    path: Annotated[str, Argument(metavar="PATH", help="A CUDA memory snapshot, a profiler trace or a checkpoint.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Option(
            "--dtype",
            metavar="DTYPE",
            help="Of weights and gradients: float32, bfloat16 or float16. By default, as stored.",
            rich_help_panel=_ESTIMATE,
        ),
    ] = None,
    optimizer: Annotated[
        Literal["adam", "adamw", "amsgrad", "sgd", "momentum", "rmsprop", "adafactor"],
        Option(
            metavar="NAME", help="adam, adamw, amsgrad, sgd, momentum, rmsprop or adafactor.", rich_help_panel=_ESTIMATE
        ),
    ] = "adamw",
    master_weights: Annotated[
        bool,
        Option("--master-weights", help="The optimizer works on a float32 copy.", rich_help_panel=_ESTIMATE),
    ] = False,
    shards: Annotated[
        int, Option(min=1, metavar="N", help="Devices that share the state.", rich_help_panel=_ESTIMATE)
    ] = 1,
    zero_stage: Annotated[
        int,
        Option(
            min=1,
            max=3,
            metavar="STAGE",
            help="What they share: 1 optimizer state, 2 gradients too, 3 weights too, as FSDP does.",
            rich_help_panel=_ESTIMATE,
        ),
    ] = 3,
    variant: Annotated[
        str | None, Option(metavar="NAME", help="Which of a folder's weights, such as fp16.", rich_help_panel=_ESTIMATE)
    ] = None,
    key: Annotated[
        str | None,
        Option("--key", metavar="KEY", help="The model within a nested checkpoint.", rich_help_panel=_ESTIMATE),
    ] = None,
) -> int:
    """What holds the memory, or what would training take?"""
    from tfdebug.analyzers.commands.memory.analyze import analyse_memory
    from tfdebug.analyzers.commands.memory.estimate import Recipe
    from tfdebug.analyzers.commands.memory.options import MemoryOptions
    from tfdebug.analyzers.commands.memory.report import MemoryReport
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.memory import SORT_KEYS
    from tfdebug.cli.views.ranking import check_sort_key

    check_sort_key(listing, SORT_KEYS)
    options = MemoryOptions(Recipe(dtype, optimizer, master_weights, shards, zero_stage), variant, key)
    return analyse_each(
        [[path]], lambda _, gate, pool: analyse_memory(path, options, gate, pool), MemoryReport, gating, output, listing
    )
