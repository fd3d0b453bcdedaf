"""The options of `profile`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Options, argument, flag


@dataclass(frozen=True, kw_only=True)
class ProfileOptions(Options):
    """`path` and `against` are each a torch.profiler trace, or a folder of them."""

    path: str = argument("A torch.profiler trace, gzipped or not, or a folder of them.", "TRACE")
    against: str | None = flag(
        None, "Fail if the steps are slower than in this trace.", "OTHER", is_path=True, is_judged=True
    )
