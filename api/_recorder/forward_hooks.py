"""Watches forward passes through hooks on the model's modules."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tfdebug._recorder.backward_hooks import in_backward
from tfdebug._recorder.graph import nodes_behind
from tfdebug._recorder.guard import Guard
from tfdebug._recorder.non_finite import Probes
from tfdebug._recorder.settings import NameFilter
from tfdebug._recorder.stats import copy_to_cpu, is_measurable, summarise, tensors_in
from tfdebug.loaders.training.recording_format import DumpKind, TensorSummary

ROOT_NAME = "(model)"


class _Hook:
    """A hook that does nothing in compiled code, where it would change what is fused, or in a copy of the model.

    A pickle of the model counts as a copy.
    """

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self._call = call

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._call is not None:
            self._call(*arguments)

    def __reduce__(self) -> tuple[type["_Hook"], tuple[()]]:
        return _Hook, ()


class ForwardHooks:
    """Collects probes, summaries and dumps from the forward passes since the last `reset`."""

    def __init__(self, modules: Mapping[str, Any], names: NameFilter, guard: Guard, max_bytes: int) -> None:
        self._modules, self._guard, self._max_bytes = modules, guard, max_bytes
        self._chosen = {name or ROOT_NAME for name in modules if name in names}
        self._embedding = _input_embedding(modules)
        self.probes = Probes()
        self.is_probing = True
        self.reset((), summaries=False)

    def reset(self, kinds: Collection[DumpKind], *, summaries: bool) -> None:
        """Drops what was collected, and sets what to collect next."""
        self.probes.clear()
        self.has_begun = False
        self.summaries: list[TensorSummary] = []
        self.captured: dict[DumpKind, dict[str, Tensor]] = {kind: {} for kind in kinds}
        self.owners: dict[Any, str] = {}
        """The module that made each autograd node."""
        self._wants_summaries = summaries
        self._calls = Counter[str]()
        self._held_bytes = 0
        self._mask: Tensor | None = None

    def attach(self) -> list[Any]:
        """Registers the hooks, and returns their handles."""
        handles = [self._modules[""].register_forward_pre_hook(_Hook(self._on_call), with_kwargs=True)]
        for name, module in self._modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                hook = _Hook(partial(self._on_output, name or ROOT_NAME))
                handles.append(module.register_forward_hook(hook, with_kwargs=True))
        return handles

    def check_inputs(self, inputs: Any) -> None:
        """Probes the model's inputs for NaN and Inf, and keeps the attention mask."""
        for name, tensor in tensors_in(inputs):
            if name.endswith("attention_mask"):
                self._mask = tensor
            elif self.is_probing and is_measurable(tensor) and not tensor.is_inference():
                self.probes.take("input", name, tensor)

    def _is_training(self) -> bool:
        # Either may be off in training: a pretrained model loads in eval mode, and checkpointing runs without grad.
        may_be_training = torch.is_grad_enabled() or self._modules[""].training
        return may_be_training and not in_backward() and not torch.is_inference_mode_enabled()

    def _on_call(self, module: Any, args: Any, kwargs: Any) -> None:
        with self._guard:
            if self._is_training():
                self.check_inputs({"args": args, **kwargs})

    def _on_output(self, name: str, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        with self._guard:
            if not self._is_training():
                return
            self.has_begun = self.has_begun or torch.is_grad_enabled()
            outputs = [(key, tensor) for key, tensor in tensors_in(output) if is_measurable(tensor)]
            if self.is_probing:
                for _, tensor in outputs:
                    self.probes.take("output", name, tensor, _inputs_as_given(module, args, kwargs, tensor))
            if self._wants_summaries or self.captured:
                self._capture(name, module, [tensor for _, tensor in tensors_in([*args, *kwargs.values()])], outputs)

    def _capture(self, name: str, module: Any, inputs: list[Tensor], outputs: list[tuple[str, Tensor]]) -> None:
        self._calls[name] += 1
        call = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        if "graph" in self.captured and name != ROOT_NAME:
            nodes = nodes_behind((tensor for _, tensor in outputs), self.owners, {each.grad_fn for each in inputs})
            self.owners.update(dict.fromkeys(nodes, name))
        if self.captured.get("input-gradients") == {} and _is_input_embedding(module, self._embedding):
            self._follow_embeddings(inputs[0], outputs[0][1])
        if name not in self._chosen:
            return
        for index, (key, tensor) in enumerate(outputs):
            label = f"{call}:{key}" if index else call
            if self._wants_summaries:
                self.summaries.append(summarise(label, tensor))
            self._hold("activations", label, tensor)
        if "attention" in self.captured and type(module).__name__.endswith("Attention"):
            self._hold_attention(name, call, [tensor for key, tensor in outputs if key in ("1", "2")])

    def _hold_attention(self, name: str, call: str, outputs: list[Tensor]) -> None:
        if any(held.startswith(f"{name}.") for held in self.captured["attention"]):
            return  # it hands on the maps of a module within it
        # T5 gives a position bias before its maps, which in cross-attention is all zeros.
        maps = next((each for each in outputs if each.dim() in (3, 4) and each.any() and not (each < 0).any()), None)
        if maps is not None:
            if self._mask is not None:
                self._hold("attention", "attention_mask", self._mask)
            self._hold("attention", call, maps)

    def _follow_embeddings(self, ids: Tensor, embeddings: Tensor) -> None:
        def on_gradient(gradient: Tensor) -> None:
            with self._guard:
                self._hold("input-gradients", "gradient", gradient)

        if embeddings.requires_grad:
            embeddings.register_hook(on_gradient)
            for name, tensor in (("input_ids", ids), ("attention_mask", self._mask), ("embeddings", embeddings)):
                if tensor is not None:
                    self._hold("input-gradients", name, tensor)

    def _hold(self, kind: DumpKind, name: str, tensor: Tensor) -> None:
        """Keeps a copy of a tensor for a dump. A dump that would pass the size cap is dropped whole."""
        if kind in self.captured:
            self._held_bytes += tensor.numel() * tensor.element_size()
            if self._held_bytes <= self._max_bytes:
                self.captured[kind][name] = copy_to_cpu(tensor)
            else:
                self._held_bytes -= sum(held.nbytes for held in (tensor, *self.captured.pop(kind).values()))
                self._guard.report(f"dumps of {kind} that would pass max_bytes ({self._max_bytes:,}) are left out")


def _inputs_as_given(module: Any, args: Any, kwargs: Any, output: Tensor) -> Iterator[Tensor]:
    """Yields a module's floating inputs, but none that it may have spoilt itself, by working in place.

    PyTorch's own modules that do so, which have the attribute `inplace`, make no NaN of finite values.
    """
    for _, tensor in tensors_in([*args, *kwargs.values()]):
        may_be_changed = tensor is output and tensor._version > 0 and not hasattr(module, "inplace")
        if is_measurable(tensor) and not (may_be_changed or tensor.is_inference()):
            yield tensor


def _is_input_embedding(module: Any, embedding: Any) -> bool:
    """Whether a module is the input embedding, or shares its weight.

    An encoder and a decoder call their own copies of the embedding that their model names.
    """
    is_copy = isinstance(module, torch.nn.Embedding) and module.weight is getattr(embedding, "weight", None)
    return is_copy or module is embedding


def _input_embedding(modules: Mapping[str, Any]) -> Any:
    """Returns the input embedding that a Hugging Face model names, or else the first embedding."""
    for module in modules.values():
        try:
            return module.get_input_embeddings()
        except (AttributeError, NotImplementedError):
            if isinstance(module, torch.nn.Embedding):
                return module
    return None
