"""The element-wise formulas: which tensors and constants give the last update of Adam, RAdam, SGD, RMSprop and Lion."""

import math

from msgspec import Struct, structs

from tfdebug.analyzers.commands.optimizer.algorithms import MASTER_SLOTS, may_be_radam
from tfdebug.analyzers.commands.optimizer.report import Algorithm
from tfdebug.analyzers.compute.kernels.update import ADAPTIVE, LINEAR, SIGN
from tfdebug.analyzers.core.casts import float_range
from tfdebug.loaders.checkpoints.optimizers.state import ParameterState
from tfdebug.loaders.tensors.tensor import Tensor

_GRADIENT_SWITCHES = ("caution", "cautious", "clipping_threshold")
"""timm's settings that mask or clip an update by the last gradient, which no file holds."""
_RECTIFIED_FROM = 5
"""The length of RAdam's moving average up to which it steps like SGD with momentum."""
_NEARLY_RECTIFIED = 0.85
"""The share of Adam's update from which RAdam's is as near to it as the other estimates are to theirs."""
_BOUND_SLACK = 1.5
"""How far the first moment may exceed the bound that the second sets.

Healthy moments come within 3% of it; rounding in 16 bits and a schedule on β₁ need more room.
"""


class Recipe(Struct, frozen=True):
    """The tensors and constants from which the kernel computes one parameter's update."""

    first: Tensor | None
    """The first moment, or the momentum buffer."""
    second: Tensor | None
    """The second moment."""
    weight: Tensor | None = None
    form: int = ADAPTIVE
    rate: float | None = None
    """The learning rate with the first moment's bias correction; None if the state does not determine the update."""
    correction: float = 1.0
    """The second moment's bias correction, as a factor."""
    eps: float = 0.0
    bound: float = math.inf
    """The largest m² / v that moments of the same gradients can have, with slack."""
    tests_rounding: bool = False
    """Whether to count the updates that the weight's dtype rounds away."""
    is_exact: bool = True

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.first, self.second, self.weight

    @property
    def lead(self) -> Tensor:
        """The moment whose shape the other tensors must have."""
        lead = self.first or self.second
        assert lead is not None
        return lead

    def plan(self) -> tuple[float, ...]:
        """Returns the kernel's arguments, as a row of `UPDATE_PLAN`."""
        weight = float_range(self.weight.dtype) if self.weight and self.tests_rounding else None
        mantissa_bits, smallest_normal = (weight.mantissa_bits, weight.smallest_normal) if weight else (0, 0.0)
        underflow = 1e3 * float_range(self.second.dtype).smallest_normal if self.second else 1.0
        return (
            self.lead.count,
            self.form,
            mantissa_bits,
            self.rate or 0,
            self.correction,
            self.eps,
            smallest_normal,
            self.bound,
            underflow,
        )


def recipe_for(state: ParameterState, algorithm: Algorithm | None, weight: Tensor | None) -> Recipe | None:
    """Returns how to compute a parameter's update; None if the state gives neither an update nor a denominator."""
    if (recipe := _without_weight(state, algorithm)) is None:
        return None
    if depends_on_gradient(state):
        recipe = structs.replace(recipe, rate=None)
    lead = recipe.lead
    if not all(is_measurable(moment, lead.shape) for moment in recipe.tensors if moment):
        return None
    if weight is None or not is_measurable(weight, lead.shape):
        return recipe
    # Moments take their parameter's dtype. If they are wider than the saved weight, a master copy took the updates.
    tests_rounding = lead.dtype.bits <= weight.dtype.bits < 64 and MASTER_SLOTS.isdisjoint(state.slots)
    return structs.replace(recipe, weight=weight, tests_rounding=tests_rounding)


def depends_on_gradient(state: ParameterState) -> bool:
    return any(state.settings.get(key) for key in _GRADIENT_SWITCHES)


def is_measurable(tensor: Tensor, shape: tuple[int, ...] | None) -> bool:
    return tensor.shape == shape and tensor.count > 0 and tensor.dtype.kind == "float" and not tensor.unreadable


def _without_weight(state: ParameterState, algorithm: Algorithm | None) -> Recipe | None:
    slots, settings = state.slots, state.settings
    buffer = slots.get("momentum_buffer")
    buffer_rate = 1.0 if settings.get("buffer_holds_rate") or settings.get("lr_in_momentum") else state.setting("lr")
    match algorithm:
        case "adam":
            return _adam_or_radam(state) if may_be_radam(state) else _adam(state)
        case "radam":
            return _radam(state)
        case "rmsprop":
            # timm's RMSpropTF has epsilon under the root, where its recipes make it outweigh the gradient on purpose.
            eps = 0.0 if "lr_in_momentum" in settings else state.setting("eps") or 0.0
            return Recipe(buffer, slots["square_avg"], form=LINEAR, rate=buffer_rate if buffer else None, eps=eps)
        case "sgd":
            # Nesterov's step is the buffer one step ahead, with the last gradient for the next: about as large.
            return Recipe(buffer, None, form=LINEAR, rate=buffer_rate, is_exact=not settings.get("nesterov"))
        case "lion":
            return Recipe(slots["exp_avg"], None, form=SIGN, rate=state.setting("lr"))
        case "adafactor" if "exp_avg" in slots:  # it averages whole updates, with their rate
            return Recipe(slots["exp_avg"], None, form=LINEAR, rate=1.0)
    return None


def _adam(state: ParameterState) -> Recipe:
    beta1, beta2 = state.betas or (0, 0)
    step, settings = state.step or 0, state.settings
    is_corrected = settings.get("correct_bias", settings.get("bias_correction", True)) and step > 0
    corrections = (1 - beta1**step, 1 - beta2**step) if is_corrected else (1.0, 1.0)
    second = state.slots.get("max_exp_avg_sq", state.slots["exp_avg_sq"])
    bound = math.inf
    if beta1**2 < beta2 and not second.encoding and not settings.get("is_assumed"):
        # By Cauchy-Schwarz, over the gradients that both moments average.
        bound = (_BOUND_SLACK * (1 - beta1)) ** 2 / ((1 - beta2) * (1 - beta1**2 / beta2))
    lr, eps = state.setting("lr"), state.setting("eps") or 0.0
    if "correct_bias" in settings:  # transformers' AdamW adds epsilon before the bias correction
        eps /= math.sqrt(corrections[1])
    rate = None if lr is None or state.step is None else lr / corrections[0]
    return Recipe(state.slots["exp_avg"], second, rate=rate, correction=1 / corrections[1], eps=eps, bound=bound)


def _radam(state: ParameterState) -> Recipe:
    """Adam's update, times the factor that rectifies its variance (Liu et al., 2020), as torch computes it."""
    adam = _adam(state)
    (_, beta2), step = state.betas or (0, 0), state.step or 0
    if adam.rate is None or step <= 0:
        return structs.replace(adam, rate=None)
    longest = 2 / (1 - beta2) - 1
    length = longest - 2 * step * beta2**step * adam.correction
    if length <= _RECTIFIED_FROM:
        return structs.replace(adam, form=LINEAR, eps=0.0)
    factor = math.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
    return structs.replace(adam, rate=adam.rate * factor, eps=adam.eps * math.sqrt(adam.correction))


def _adam_or_radam(state: ParameterState) -> Recipe:
    """Adam's update, as an estimate, once RAdam's has come near it."""
    adam, radam = _adam(state), _radam(state)
    agrees = radam.form == ADAPTIVE and abs(radam.rate or 0) >= _NEARLY_RECTIFIED * abs(adam.rate or 0)
    return structs.replace(adam, rate=adam.rate if agrees else None, is_exact=False)
