"""Works out the updates of Muon and Adafactor, which normalise a whole tensor and so have no element-wise formula.

No file holds the last gradient. So Adafactor without `beta1` is estimated as if gradients kept their size, which is too
high while they shrink, and Muon with Nesterov's momentum from its buffer alone.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.optimizer.formulas import depends_on_gradient, is_measurable
from tfdebug.analyzers.commands.optimizer.report import Algorithm
from tfdebug.analyzers.compute.matrix_tasks import attempt_all
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.checkpoints.optimizers.state import ParameterState
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_MAX_SIDE = 1024
"""How many of a matrix's rows or columns are decomposed. The time grows with its cube, so more are extrapolated."""
_BLOCK = 2**20
"""How many elements are multiplied at a time."""
_AT_ONCE = 8
"""How many tasks run together. Each may hold some 35 MiB."""
_MAX_ITERATIONS = 100
_TORCH_MUON = frozenset({"ns_coefficients", "ns_steps", "adjust_lr_fn", "nesterov"})
_NEVER_MOVED = 1e-28
"""A second moment under this has had no gradient. transformers adds 1e-30 to each square."""


class Muon(Struct, frozen=True):
    """A task that gives the RMS of torch's Muon update: the rate, times the orthogonalised buffer.

    Newton-Schulz applies a polynomial to each singular value, so those of the buffer are all that it takes.
    """

    buffer: Tensor
    norm: float
    rate: float
    coefficients: tuple[float, float, float]
    iterations: int
    is_exact: bool

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    def run(self, workspace: Workspace) -> float:
        side = min(self.buffer.shape)
        kept = np.linspace(0, side - 1, min(side, _MAX_SIDE)).round().astype(np.intp)
        gram = np.zeros((len(kept), len(kept)))
        for block in self._blocks(workspace.reader, kept):
            block /= self.norm
            gram += block.T @ block
        energy = self._energy(gram)
        if len(kept) < side and (of_half := self._energy(gram[::2, ::2])):
            energy *= (energy / of_half) ** math.log2(side / len(kept))  # each doubling adds as much as the last did
        return self.rate * math.sqrt(energy / self.buffer.count)

    def _blocks(self, reader: Reader, kept: Array) -> Iterator[Array]:
        """Yields the matrix in pieces along its long side, each with a column for each kept index of the short one."""
        rows, columns = self.buffer.shape
        if rows >= columns:
            step = max(_BLOCK // columns, 1) * columns
            for at in range(0, self.buffer.count, step):
                yield reader.values(self.buffer, at, min(at + step, self.buffer.count)).reshape(-1, columns)[:, kept]
            return
        step = _BLOCK // len(kept)
        for at in range(0, columns, step):
            stop = min(at + step, columns)
            block = np.empty((len(kept), stop - at))
            for place, start in enumerate((kept * columns).tolist()):
                block[place] = reader.values(self.buffer, start + at, start + stop)
            yield block.T

    def _energy(self, gram: Array) -> float:
        """Returns the sum of the squared singular values after the iterations."""
        a, b, c = self.coefficients
        squares = np.linalg.eigvalsh(gram).clip(0)
        with np.errstate(all="ignore"):
            for _ in range(self.iterations):
                squares = squares * (a + b * squares + c * squares**2) ** 2
            return float(squares.sum())


class Adafactor(Struct, frozen=True):
    """A task that gives the RMS of an Adafactor update without momentum.

    That divides the last gradient by its running RMS, and clips the result. So the elements that have gradients move by
    about the rate, and by less while gradients shrink.
    """

    rate: float
    second_moments: Sequence[Tensor]
    is_exact: bool = False

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.second_moments)

    def run(self, workspace: Workspace) -> float:
        shares = (
            sum(int((block > _NEVER_MOVED).sum()) for _, block in workspace.reader.value_blocks(each)) / each.count
            for each in self.second_moments
        )
        return self.rate * math.sqrt(math.prod(shares))


def estimate_for(
    state: ParameterState, algorithm: Algorithm | None, norms: dict[str, float], weight_rms: float | None
) -> Muon | Adafactor | None:
    """Returns the task that gives a parameter's update, if its state has one. `norms` are those of its slots."""
    if depends_on_gradient(state) or not all(is_measurable(slot, slot.shape) for slot in state.slots.values()):
        return None
    if algorithm == "muon":
        return _muon(state, norms["momentum_buffer"])
    if algorithm == "adafactor" and "exp_avg" not in state.slots and (state.step or 0) > 0:
        rate = _torch_adafactor_rate(state, weight_rms) if "d" in state.settings else _adafactor_rate(state, norms)
        return None if rate is None else Adafactor(rate, [slot for key, slot in state.slots.items() if key != "RMS"])
    return None


def run_estimates(tasks: Sequence[Muon | Adafactor], pool: Pool) -> list[float | None]:
    """Returns each task's RMS, or None if it is not finite or its data could not be read."""
    results = [each for at in range(0, len(tasks), _AT_ONCE) for each in attempt_all(tasks[at : at + _AT_ONCE], pool)]
    return [abs(each) if isinstance(each, float) and math.isfinite(each) else None for each in results]


def _muon(state: ParameterState, norm: float) -> Muon | None:
    buffer, settings, lr = state.slots["momentum_buffer"], state.settings, state.setting("lr")
    if not settings.keys() >= _TORCH_MUON or state.other_keys or len(buffer.shape) != 2 or lr is None:
        return None
    rows, columns = buffer.shape
    scales = {"original": math.sqrt(max(1, rows / columns)), "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns))}
    match settings["ns_coefficients"], settings["ns_steps"], settings["adjust_lr_fn"] or "original":
        case [int(a) | float(a), int(b) | float(b), int(c) | float(c)], int(steps), str(scale) if (
            scale in scales and 0 <= steps < _MAX_ITERATIONS and max(abs(a), abs(b), abs(c)) < 2**53
        ):
            # Nesterov's variant mixes in the last gradient, which moves the singular values a little.
            is_exact = not settings["nesterov"] and min(rows, columns) <= _MAX_SIDE
            norm = max(norm, state.setting("eps") or 0) or 1.0
            return Muon(buffer, norm, lr * scales[scale], (a, b, c), steps, is_exact)
    return None


def _floor_of_scale(state: ParameterState) -> float | None:
    """Returns Adafactor's second epsilon, under which a weight's RMS no longer shrinks its rate."""
    match state.settings.get("eps"):
        case [_, float(floor)]:
            return floor
    return state.setting("eps_scale")


def _torch_adafactor_rate(state: ParameterState, weight_rms: float | None) -> float | None:
    lr, floor, clip = state.setting("lr"), _floor_of_scale(state), state.setting("d")
    if lr is None or floor is None or clip is None or weight_rms is None:
        return None
    return min(lr, (state.step or 1) ** -0.5) * max(floor, weight_rms) * min(clip, 1)


def _adafactor_rate(state: ParameterState, norms: dict[str, float]) -> float | None:
    """Returns the rate of transformers' and timm's Adafactor, which save the weight's RMS as a slot."""
    settings, step = state.settings, state.step or 1
    rate, floor, clip = state.setting("lr"), _floor_of_scale(state), state.setting("clip_threshold")
    if settings.get("relative_step"):
        rate = min(1e-6 * step if settings.get("warmup_init") else 1e-2, step**-0.5)
    if rate is None or clip is None:
        return None
    ignores_scale = "eps_scale" in settings and not settings.get("relative_step")  # timm's, given a rate
    if settings.get("scale_parameter") and not ignores_scale:
        return None if floor is None or "RMS" not in norms else rate * max(floor, norms["RMS"]) * min(clip, 1)
    return rate * min(clip, 1)
