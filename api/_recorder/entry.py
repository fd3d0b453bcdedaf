"""The public ways to start recording."""

import os
from typing import TYPE_CHECKING, Any, Unpack

from tfdebug._recorder.settings import Options, Settings
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.extras import how_to_install
from tfdebug.loaders.types import checked_path

if TYPE_CHECKING:
    from tfdebug._recorder.recorder import Recorder


def record(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    optimizer: Any = None,
    first_step: int | None = None,
    **options: Unpack[Options],
) -> "Recorder":
    """Records the training of a PyTorch model within a `with` block. docs/record.md lists the options.

    Each `optimizer.step()` ends a step; without an optimizer, call the recorder's `step()`. Steps are numbered from
    `first_step`, or else go on from the optimizer's own count.
    """
    _require_torch()
    from tfdebug._recorder.recorder import Recorder

    return Recorder(
        model, checked_path(folder, "folder"), Settings(**options), optimizer=optimizer, first_step=first_step
    )


def trainer_callback(folder: str | os.PathLike[str], **options: Unpack[Options]) -> Any:
    """Returns a callback that records a Hugging Face `Trainer`. It takes the options of `record`."""
    _require_torch()
    from tfdebug._recorder.callbacks import for_trainer

    return for_trainer(checked_path(folder, "folder"), Settings(**options))


def lightning_callback(folder: str | os.PathLike[str], **options: Unpack[Options]) -> Any:
    """Returns a callback that records a Lightning `Trainer`. It takes the options of `record`."""
    _require_torch()
    from tfdebug._recorder.callbacks import for_lightning

    return for_lightning(checked_path(folder, "folder"), Settings(**options))


def _require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise TfdebugError(f"recording needs torch; {how_to_install('torch')}") from error
