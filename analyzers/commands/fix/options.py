"""The options of `fix`."""

from dataclasses import dataclass

from tfdebug.analyzers.common.export.options import WriteOptions
from tfdebug.analyzers.core.options import flag
from tfdebug.loaders.types import Weights


@dataclass(frozen=True, kw_only=True)
class FixOptions(WriteOptions):
    """`source` is anything that `inspect` reads, and `target` a folder that does not exist yet. `donor` is `--from`.

    The report's `written` says whether it was made, `changes` what was mended, and `findings` what remains.
    """

    donor: Weights | None = flag(
        None, "Restore missing, empty or damaged tensors from this checkpoint.", "DONOR", long="--from", is_judged=True
    )
    load: bool = flag(False, "Ask transformers, diffusers or PEFT whether the copy loads. Needs the extra `load`.")
    base: Weights | None = flag(None, "For an adapter: the model that the copy must fit.", "MODEL", is_judged=True)
