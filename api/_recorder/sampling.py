"""Takes the summaries and dumps that the triggers ask for, and holds them until their step ends."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tfdebug._recorder.forward_hooks import ForwardHooks
from tfdebug._recorder.graph import graph_of
from tfdebug._recorder.guard import Guard
from tfdebug._recorder.names import tensors_of
from tfdebug._recorder.settings import Condition, NameFilter, Settings, Trigger
from tfdebug._recorder.stats import copy_to_cpu, summarise
from tfdebug._recorder.store import Store
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.recording_format import DumpKind, Graph, StepSummaries, SummaryKind, TensorSummary

_WHY_EMPTY: dict[DumpKind, str] = {
    "activations": "no module's output was seen; those within torch.compile are not",
    "attention": 'no module gave out attention maps; load the model with attn_implementation="eager"',
    "input-gradients": "no gradient reached an input embedding; if it is frozen, call enable_input_require_grads()",
}
"""Why a dump may be empty, for the kinds that the forward hooks collect."""


class Sampler:
    def __init__(
        self,
        settings: Settings,
        modules: dict[str, Any],
        names: NameFilter,
        forward: ForwardHooks,
        store: Store,
        guard: Guard,
    ) -> None:
        self._settings, self._modules, self._names = settings, modules, names
        self._forward, self._store, self._guard = forward, store, guard
        self._summaries: dict[SummaryKind, list[TensorSummary]] = {}
        self._dumps: dict[DumpKind, Mapping[str, Tensor] | Graph] = {}
        self._graph: Graph | None = None
        self._broken: list[Condition] = []
        self._fault_step: int | None = None

    def prepare(self, step: int) -> None:
        """Tells the forward hooks what to collect in this step.

        Whether a fault or a condition picks a step is known only afterwards, so their forward passes are always held.
        """
        kinds = [
            kind
            for kind, trigger in self._settings.dumps.items()
            if kind not in ("gradients", "weights")
            and (trigger.is_scheduled(step) or trigger.when or (trigger.non_finite and self._fault_step is None))
        ]
        self._forward.reset(kinds, summaries=self._settings.summaries.is_scheduled(step))

    def before_backward(self, roots: list[Tensor]) -> None:
        if "graph" in self._forward.captured:
            self._graph = graph_of(roots, self._forward.owners, tensors_of(self._modules))

    def after_backward(
        self, metrics: Mapping[str, float], gradients: Mapping[str, Tensor], scale: float, is_first_fault: bool
    ) -> None:
        """Takes the summaries and dumps whose triggers fire.

        A later pass of the step replaces what this one took, unless this one had the fault.
        """
        step = int(metrics["step"])
        if step != self._fault_step:
            self._summaries, self._dumps = {}, {}
            if self._fires(self._settings.summaries, metrics, is_first_fault):
                with self._guard:
                    self._summaries["activations"] = self._forward.summaries
                    self._summaries["gradients"] = [summarise(*each, scale) for each in self._chosen(gradients).items()]
            for kind, trigger in self._settings.dumps.items():
                if self._fires(trigger, metrics, is_first_fault):
                    with self._guard:
                        self._dumps[kind] = self._take(kind, gradients, scale)
        if is_first_fault:
            self._fault_step = step
            self.write(step)  # at once, for the loop may be about to crash on it
        self.prepare(step)

    def write(self, step: int) -> None:
        """Writes what was taken in this step, and frees it."""
        for name, tensors in self._summaries.items():
            with self._guard:
                if tensors:
                    self._store.add_summaries(StepSummaries(step, name, tensors))
        for kind, content in self._dumps.items():
            with self._guard:
                if content:
                    self._store.write_dump(kind, step, content)
        self._summaries, self._dumps = {}, {}
        self._graph = None

    def _take(self, kind: DumpKind, gradients: Mapping[str, Tensor], scale: float) -> Mapping[str, Tensor] | Graph:
        if kind == "graph":
            return self._graph or {}
        if kind in _WHY_EMPTY:
            held = self._forward.captured.get(kind)
            if held == {}:
                raise TfdebugError(_WHY_EMPTY[kind])
            if held and kind == "input-gradients" and "gradient" in held:
                held["gradient"] = copy_to_cpu(held["gradient"], scale)
            return held or {}
        tensors = self._chosen(gradients if kind == "gradients" else tensors_of(self._modules, buffers=True))
        self._store.require_room(kind, tensors)
        return {name: copy_to_cpu(tensor, scale if kind == "gradients" else 1) for name, tensor in tensors.items()}

    def _chosen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if name in self._names}

    def _fires(self, trigger: Trigger, metrics: Mapping[str, float], is_first_fault: bool) -> bool:
        if trigger.is_scheduled(int(metrics["step"])) or (trigger.non_finite and is_first_fault):
            return True
        if trigger.when is None or trigger.when in self._broken or metrics.get("overflow"):
            return False
        try:
            return bool(trigger.when(dict(metrics)))
        except Exception as error:
            self._broken.append(trigger.when)
            self._guard.report(f"a trigger's condition raised {error!r}, and is no longer called")
            return False
